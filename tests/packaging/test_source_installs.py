"""Installs from source in the ways that users do. `make dist-check` runs this."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CONDA_PYTHON = ROOT / "build/wheel-tests/cpu-oldest/bin/python"
# The oldest for which the binding is built. The one from conda-forge gets only the C API.
FIRST_STABLE_TORCH = "torch==2.10.*"
# The depth of the Makefile's build folders, so that ccache has the objects already.
BUILD_FOLDER = "-Cbuild-dir=build/release"
PIP_INSTALL = "-m", "pip", "install", "--no-cache-dir", "--no-build-isolation", BUILD_FOLDER
MAIN_JOB = """
import sys, warnings
import torch, deformkit

assert deformkit.__file__.startswith(sys.prefix), deformkit.__file__
warnings.simplefilter("error", deformkit.FallbackWarning)
conv, images = torch.nn.Conv2d(8, 8, 3, padding=1), torch.randn(2, 8, 16, 16)
layer = deformkit.PackedDeformConv2d.from_conv(conv)
output = layer(images)
torch.testing.assert_close(output, conv(images), atol=1e-5, rtol=1e-5)
output.square().sum().backward()
assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
"""


def run(*command, **environment):
    subprocess.run(command, env=os.environ | environment, check=True)


def uv_install(python, *arguments):
    """uv links one copy of PyTorch into all the environments."""
    run("uv", "pip", "install", "--quiet", "--python", python, *arguments)


def run_main_job(python):
    run(python, "-c", MAIN_JOB)
    run(python, "-m", "deformkit", "doctor")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Every build happens below one folder, where ccache can ignore its place."""
    monkeypatch.chdir(tmp_path)
    for name in ("TMPDIR", "CCACHE_BASEDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    # Each start would compile PyTorch anew.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def python(tmp_path):
    run("uv", "venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    yield tmp_path / "venv/bin/python"
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture
def sdist():
    (archive,) = ROOT.glob("dist/*.tar.gz")
    return archive


def test_uv_builds_the_sdist_in_isolation(python, sdist, tmp_path):
    shutil.unpack_archive(sdist, "unpacked")  # uv would unpack it out of ccache's reach.
    uv_install(python, BUILD_FOLDER, *(tmp_path / "unpacked").iterdir())
    run_main_job(python)


def test_pip_builds_the_sdist_against_the_oldest_pytorch_of_conda_forge(sdist):
    run(CONDA_PYTHON, "-m", "pip", "uninstall", "--yes", "deformkit")
    run(CONDA_PYTHON, *PIP_INSTALL, "--no-index", sdist)
    run_main_job(CONDA_PYTHON)


def test_pip_builds_a_git_url_with_clang_and_the_whole_suite_passes_on_pytorch_2_10(python):
    run("git", "clone", "--quiet", ROOT, "clone")
    uv_install(python, FIRST_STABLE_TORCH, "pip", "--group", "clone/pyproject.toml:test")
    uv_install(python, "--no-deps", "--group", "clone/pyproject.toml:mmcv-lite")
    run(python, *PIP_INSTALL, f"git+{ROOT.as_uri()}", CXX="clang++", DEFORMKIT_CUDA="OFF")
    run_main_job(python)
    run(python, "-m", "pytest", "--quiet", "clone/tests/python")
