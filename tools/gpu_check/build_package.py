"""Builds the wheel and unpacks it into SITE. A later run compiles only what has changed."""

import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_MIRROR = CHECKOUT / "build/gpu-check"
# As deep below the sources as the Makefile's build folder, so that ccache has the objects already.
BUILD = _MIRROR / "build/wheel"
SITE = _MIRROR / "build/site"
_METADATA = ("pyproject.toml", "LICENSE", "README.md", "THIRD-PARTY-NOTICES.txt")
SOURCES = (*_METADATA, "CMakeLists.txt", "cmake", "include", "python", "src")
# An editable installation would be imported ahead of this build.
_SITECUSTOMIZE = """import sys

sys.meta_path[:] = [hook for hook in sys.meta_path if "deformkit" not in type(hook).__module__]
"""


def mirror(names: Sequence[str], source: Path, target: Path) -> None:
    """Copies the files whose contents differ, and removes those that are gone.

    ninja goes by the files' times, which mean nothing in a tree that was sent from another machine.
    """

    def files(root: Path) -> set[Path]:
        paths = (path for name in names for path in (root / name, *(root / name).rglob("*")))
        return {p.relative_to(root) for p in paths if p.is_file() and "__pycache__" not in p.parts}

    wanted, present = files(source), files(target)
    for file in present - wanted:
        (target / file).unlink()
    for file in wanted:
        if file not in present or (source / file).read_bytes() != (target / file).read_bytes():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, target / file)


def main() -> None:
    from scikit_build_core.build import build_wheel

    mirror(SOURCES, CHECKOUT, _MIRROR)
    os.chdir(_MIRROR)
    wheel = BUILD / build_wheel(str(BUILD), {"build-dir": str(BUILD)})
    shutil.rmtree(SITE, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(SITE)
    (SITE / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    find = "import importlib.util; print(importlib.util.find_spec('deformkit').origin)"
    found = subprocess.check_output([sys.executable, "-c", find], text=True).strip()
    if not Path(found).is_relative_to(SITE):
        sys.exit(f"Python would import {found}, and not the package in {SITE}.")


if __name__ == "__main__":
    main()
