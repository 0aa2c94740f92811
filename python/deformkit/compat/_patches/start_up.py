"""What an enabled environment runs as Python starts, outside the package.

The line that `enable` has stored names this file and `start`, so both must stay where they are.
"""

from .hook import SUSPENDED, installed_finder

__all__ = ["SUSPENDED", "start"]


def start() -> None:
    installed_finder().is_pending = True
