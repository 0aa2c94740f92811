"""Builds the wheel and unpacks it into SITE. A later run compiles only what has changed."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_MIRROR = CHECKOUT / "build/gpu-check"
# As deep below the sources as the Makefile's build folder, so that ccache has the objects already.
BUILD = _MIRROR / "build/wheel"
SITE = _MIRROR / "build/site"
# An editable installation would be imported ahead of this build.
_SITECUSTOMIZE = """import sys

sys.meta_path[:] = [hook for hook in sys.meta_path if "deformkit" not in type(hook).__module__]
"""


def sources() -> list[Path]:
    """What the sdist holds: every file that .gitignore leaves. It needs no git."""
    from scikit_build_core.build import build_sdist

    os.chdir(CHECKOUT)
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(Path(folder, build_sdist(folder))) as sdist,
    ):
        names = (Path(*Path(entry.name).parts[1:]) for entry in sdist if entry.isfile())
        return [name for name in names if name != Path("PKG-INFO")]


def mirror(files: Sequence[Path], source: Path, target: Path) -> None:
    """Copies the files whose contents differ, and removes those that are gone, outside build/.

    ninja goes by the files' times, which mean nothing in a tree that was sent from another machine.
    """
    present = {path.relative_to(target) for path in target.rglob("*") if path.is_file()}
    for file in present - set(files):
        if file.parts[0] != "build":
            (target / file).unlink()
    for file in files:
        if file not in present or (source / file).read_bytes() != (target / file).read_bytes():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, target / file)


def main() -> None:
    from scikit_build_core.build import build_wheel

    mirror(sources(), CHECKOUT, _MIRROR)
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
