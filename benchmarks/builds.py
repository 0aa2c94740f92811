"""Runs another build of deformkit under this checkout's benchmark."""

import shutil
import sys
from pathlib import Path

_COMMANDS = Path(__file__).resolve().parents[1] / "python/deformkit/_cli"


def save(folder: Path) -> None:
    """Copies the installed package, whose sources and libraries may lie in different folders."""
    import deformkit

    for part in deformkit.__path__:
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(part, folder / "deformkit", ignore=skipped, dirs_exist_ok=True)


def adopt(folder: str) -> None:
    """Makes this process import `folder`/deformkit. Call it before any import of deformkit."""
    # An editable installation would be imported ahead of it.
    sys.meta_path[:] = [hook for hook in sys.meta_path if "deformkit" not in type(hook).__module__]
    sys.path.insert(0, folder)
    import deformkit._cli

    if not Path(deformkit.__file__).is_relative_to(folder):
        raise ImportError(f"Python imports {deformkit.__file__}, and not the build in {folder}")
    # Both builds get the same layers and the same timer.
    deformkit._cli.__path__ = [str(_COMMANDS)]
