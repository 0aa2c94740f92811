"""Switch every project that deformkit knows, in all later Python processes of this environment.

It is `deformkit.patch()` with no edit to any script. It adds one file to site-packages, and loads
neither PyTorch nor deformkit until a known module is imported. `disable` takes it back.
"""

import argparse
import site
import sys
import sysconfig
from pathlib import Path

from deformkit.compat._patches import start_up

_HOOK = Path(start_up.__file__).resolve()
# Python runs a line of a .pth file if it begins with "import". This one loads the hook's folder as
# a package of its own, so as not to import deformkit. It does nothing after an uninstall.
_LINE = (
    "import os, sys; package = type(sys)('_deformkit'); "
    f"package.__path__ = [{str(_HOOK.parent)!a}]; "
    f"os.path.isfile({str(_HOOK)!a}) and sys.modules.setdefault('_deformkit', package) and "
    "__import__('_deformkit.start_up').start_up.start()\n"
)


def start_up_file() -> Path:
    """In the user's own site-packages if deformkit was installed there."""
    user_site = Path(site.getusersitepackages()).resolve()
    is_users = site.ENABLE_USER_SITE and _HOOK.is_relative_to(user_site)
    is_virtual = sys.prefix != sys.base_prefix
    folder = user_site if is_users and not is_virtual else Path(sysconfig.get_path("purelib"))
    return folder / "deformkit-enabled.pth"


def is_current(path: Path) -> bool:
    """Whether the file names this installation."""
    return path.read_bytes() == _LINE.encode()


def run(arguments: argparse.Namespace) -> int:
    path = start_up_file()
    try:
        path.write_bytes(_LINE.encode())
    except OSError as error:
        print(
            f"Cannot write {path}: {error.strerror}. Use a virtual environment of your own, or "
            "call deformkit.patch() in your script.",
            file=sys.stderr,
        )
        return 1
    print(f"Enabled for Python processes that start from now on, by {path}")
    print("To take it back: python -m deformkit disable")
    return 0
