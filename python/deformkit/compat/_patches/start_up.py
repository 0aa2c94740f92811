"""What an enabled environment runs as Python starts, outside the package.

The line that `enable` has stored names this file and `start`, so both must stay where they are.
"""

import os
import sys

from .hook import Finder
from .table import PROJECTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .hook import Execute

# Set for the benchmark and its workers, which measure other projects as they are.
SUSPENDED = "_DEFORMKIT_ENABLE_SUSPENDED"


class _FirstImportFinder(Finder):
    """Loads deformkit for the first known module, and leaves the others to the patch."""

    _has_tried = False

    def watched_rule(self, module: str) -> str | None:
        return None if self._has_tried or SUSPENDED in os.environ else super().watched_rule(module)

    def prepare(self) -> "Execute | None":
        if not self._has_tried:
            try:
                # Only this waits for another thread that is halfway through importing deformkit.
                import deformkit  # noqa: F401
                from deformkit.compat._patches.handle import execute, patch_for_good
            except (ImportError, OSError) as error:
                import warnings

                message = f"deformkit is enabled but switches nothing, as it does not load: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            else:
                self._execute = execute
                patch_for_good(*PROJECTS)
            finally:
                self._has_tried = True
        return self._execute


def start() -> None:
    """Python may read the line that calls this twice."""
    if not any(isinstance(finder, _FirstImportFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _FirstImportFinder(PROJECTS, None))
