"""How a build from source reads its surroundings, and what it says when they fall short."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.cpp_extension import _get_cuda_arch_flags

from support import ROOT

ALL_GPUS = "35 37 50 52 53 60 61 70 72 75 80 86 87 89 90 100 103 107 110 120 121"
CUDA_12_8 = "50 52 53 60 61 70 72 75 80 86 87 89 90 100 101 120"
NAMES = ["Kepler", "Kepler+Tesla", "Maxwell", "Maxwell+Tegra", "Pascal", "Volta", "Volta+Tegra"]
NAMES += ["Turing", "Ampere", "Ampere+Tegra", "Ada", "Hopper", "Blackwell", "Blackwell+Tegra"]
NAMES += ["Rubin"] if torch.__version__ >= "2.16" else []


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def run(*command, **environment):
    """The exit status, and all output with its lines joined, as CMake wraps its messages."""
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def read_arch_list(folder, text, nvcc_knows=ALL_GPUS, gpus=""):
    write(folder / "nvcc", f"#!/bin/sh\nprintf 'compute_%s\\n' {nvcc_knows}").chmod(0o755)
    write(folder / "nvidia-smi", f"#!/bin/sh\nprintf '%s\\n' {gpus}").chmod(0o755)
    script = f"""
        cmake_minimum_required(VERSION 3.24)
        include({ROOT}/cmake/cuda_architectures.cmake)
        set(CMAKE_CUDA_COMPILER {folder}/nvcc)
        deformkit_read_arch_list("{text}" found)
        message("<${{found}}>")
    """
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    status, output = run("cmake", "-P", write(folder / "read.cmake", script), PATH=path)
    assert status == 0, output
    return set(re.search("<(.*)>", output)[1].split(";"))


def as_pytorch_reads(text, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    codes = re.findall(r"code=(sm|compute)_(\d+)", " ".join(_get_cuda_arch_flags()))
    return {f"{number}-{'real' if kind == 'sm' else 'virtual'}" for kind, number in codes}


@pytest.mark.parametrize("text", [*NAMES, "7.5;8.6 9.0a+PTX", "Ampere+Tegra+PTX;Ampere 8.0"])
def test_an_architecture_list_is_read_as_pytorch_reads_it(text, tmp_path, monkeypatch):
    assert read_arch_list(tmp_path, text) == as_pytorch_reads(text, monkeypatch)


def test_native_stands_for_the_gpus_of_the_machine(tmp_path, monkeypatch):
    gpus = [(9, 0), (8, 6), (8, 6)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_120"])
    expected = as_pytorch_reads("native", monkeypatch)
    assert read_arch_list(tmp_path, "native", gpus="9.0 8.6 8.6") == expected
    assert read_arch_list(tmp_path, "native", gpus="'No devices were found'") == {"all-major"}


def test_what_nvcc_does_not_know_is_left_out_or_served_by_older_ptx(tmp_path):
    assert read_arch_list(tmp_path, "3.0 Kepler 8.0", CUDA_12_8) == {"80-real"}
    found = read_arch_list(tmp_path, "native", CUDA_12_8, gpus="12.1 8.9")
    assert found == {"89-real", "120-virtual"}


@pytest.mark.parametrize("version", ["2.1.0a0+32f93b1", "2.10.0a0+b4e4ee81d3.nv25.12"])
def test_pip_keeps_the_pre_release_in_nvidias_containers(tmp_path, version):
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    write(tmp_path / f"torch-{version}.dist-info/METADATA", metadata)
    requirements = re.findall(r'"(torch[<>=].*?)"', (ROOT / "pyproject.toml").read_text())
    pip = sys.executable, "-m", "pip", "install", "--dry-run", "--no-index"
    status, output = run(*pip, *requirements, PYTHONPATH=str(tmp_path))
    assert status == 0 and "already satisfied" in output and version in output, output


def configure(folder, *options, **environment):
    command = "cmake", "-S", ROOT, "-B", folder / "build", "-DDEFORMKIT_CUDA=OFF"
    return run(*command, *options, **environment)


def test_pytorch_is_found_in_conda_and_gets_the_binding_if_it_has_the_stable_abi(tmp_path):
    package = tmp_path / "lib/python3.11/site-packages/torch"
    options = "-DDEFORMKIT_BUILD_TORCH=ON", f"-DDEFORMKIT_TORCH_ROOT={package}"
    write(tmp_path / "lib/libtorch_cpu.so")
    for version, has_headers in (("2.10.0a0", False), ("2.9.1", True), ("2.10.0a0", True)):
        write(package / "version.py", f"__version__ = '{version}'\n")
        if has_headers:
            write(tmp_path / "include/torch/csrc/stable/device.h")
        status, output = configure(tmp_path, *options)
        assert status == 0, output
        has_binding = has_headers and version != "2.9.1"
        assert (tmp_path / "build/src/torch").exists() == has_binding
        assert ("Python will call the C API" in output) != has_binding
        assert (tmp_path / "build/src/c").exists()


def test_a_compiler_that_falls_short_is_named_before_anything_is_built(tmp_path):
    status, output = configure(tmp_path, CXXFLAGS="-nostdinc++")
    assert status == 1 and "deformkit needs C++20" in output, output
