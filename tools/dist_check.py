"""Installs a wheel, an sdist and a git URL into clean environments, and tests each from elsewhere.

All three hold what is committed. The one wheel then runs the tests on the oldest and on the newest
PyTorch; this script's arguments go to pytest. uv makes the environments, because it links one copy
of PyTorch into them all.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
OLDEST_TORCH = "torch==2.10.*"
# The depth of the Makefile's build folder, so that ccache has the objects already.
BUILD_FOLDER = "-Cbuild-dir=build/release"
MAIN_JOB = """
import sys, warnings
import torch, deformkit

assert deformkit.__file__.startswith(sys.prefix), deformkit.__file__
warnings.simplefilter("error", RuntimeWarning)  # The portable path would warn.
conv, images = torch.nn.Conv2d(8, 8, 3, padding=1), torch.randn(2, 8, 16, 16)
layer = deformkit.PackedDeformConv2d.from_conv(conv)
output = layer(images)
torch.testing.assert_close(output, conv(images), atol=1e-5, rtol=1e-5)
output.square().sum().backward()
assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
"""
START = time.monotonic()


def announce(step: str) -> None:
    print(f"\n== {step} (at {time.monotonic() - START:.0f} s)", flush=True)


def run(*command: str | Path, **environment: str) -> None:
    if subprocess.run(command, env=os.environ | environment, check=False).returncode != 0:
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def uv(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "uv", "--quiet", *arguments, UV_PYTHON=sys.executable)


def install(python: Path, *arguments: str | Path) -> None:
    uv("pip", "install", "--python", python, *arguments)


def new_environment(name: str) -> Path:
    uv("venv", name)
    return Path(name, "bin", "python").absolute()


def run_main_job(python: Path) -> None:
    run(python, "-c", MAIN_JOB)
    run(python, "-m", "deformkit", "doctor")


def check_contents(wheel: Path, sdist: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (metadata,) = (archive.read(n).decode() for n in names if n.endswith("/METADATA"))
    with tarfile.open(sdist) as source:
        source_names = source.getnames()
    needs = [n for n in metadata.splitlines() if n.startswith("Requires-Dist") and "extra" not in n]
    rules = {
        "the wheel serves every Python": "-py3-none-" in wheel.name,
        "the wheel has py.typed": "deformkit/py.typed" in names,
        "the wheel has the CPU library": "deformkit/libdeformkit_cpu.so" in names,
        "the wheel holds only the package": all(name.startswith("deformkit") for name in names),
        "the wheel depends on PyTorch alone": needs == ["Requires-Dist: torch>=2.10"],
        "the sdist holds nothing built": not any(n.endswith((".so", ".o")) for n in source_names),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        sys.exit(f"It is not true that {', nor that '.join(broken)}.")


def check_all(clone: Path, pytest_arguments: list[str]) -> None:
    announce("Building the sdist and the wheel in isolation")
    uv("build", "--sdist", "--wheel", "--out-dir", "dist", BUILD_FOLDER, clone)
    (wheel,), (sdist,) = Path("dist").glob("*.whl"), Path("dist").glob("*.tar.gz")
    check_contents(wheel, sdist)

    announce("Installing the sdist, built in isolation")
    python = new_environment("from-sdist")
    shutil.unpack_archive(sdist, "unpacked")  # uv would unpack it out of ccache's reach.
    install(python, BUILD_FOLDER, *Path("unpacked").absolute().iterdir())
    run_main_job(python)

    announce("Installing the git URL with pip, built by clang against the oldest PyTorch")
    python = new_environment("from-git")
    install(python, OLDEST_TORCH, "numpy", "pip", "scikit-build-core")
    pip = python, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-build-isolation"
    run(*pip, BUILD_FOLDER, f"git+{clone.as_uri()}", CXX="clang++", DEFORMKIT_CUDA="OFF")
    run_main_job(python)

    for name, torch in (("oldest", OLDEST_TORCH), ("newest", "torch")):
        announce(f"Testing the wheel on the {name} PyTorch")
        python = new_environment(name)
        install(python, torch, wheel)
        run_main_job(python)
        install(python, torch, "--group", f"{clone}/pyproject.toml:test")
        install(python, "--no-deps", "--group", f"{clone}/pyproject.toml:mmcv-lite")
        run(python, "-m", "pytest", "--quiet", clone / "tests/python", *pytest_arguments)
    shutil.copytree("dist", CHECKOUT / "dist", dirs_exist_ok=True)
    announce("Passed; the wheel and the sdist are in dist/")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="deformkit-dist-") as folder:
        os.chdir(folder)
        # Every build happens below the folder, where ccache can ignore its place.
        os.environ.update(TMPDIR=folder, CCACHE_BASEDIR=folder, UV_SYSTEM_CERTS="1")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each start would compile PyTorch anew.
        run("git", "clone", "--quiet", CHECKOUT, "clone")
        check_all(Path("clone").absolute(), sys.argv[1:])


if __name__ == "__main__":
    main()
