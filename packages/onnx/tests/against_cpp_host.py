"""A C++ program loads a copy of the library by its path. `make check-onnx-abi` runs this."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx

import deformkit_onnx
import reference
from graphs import Graph, assert_close, normal


def test_it_runs_a_layer_that_the_runtime_has_no_kernel_for(tmp_path):
    input = np.arange(24, dtype=np.float32).reshape(1, 2, 12)
    weight, offset = normal(3, 2, 3), normal(1, 3, 10, scale=2)
    g = Graph(19)
    model = g.model(g.DeformConv(g.input("input", input.shape), weight, offset))
    onnx.save(model, tmp_path / "model.onnx")

    root, program = Path(os.environ["ONNXRUNTIME_ROOT"]), tmp_path / "host"
    headers, libraries = root / "include/onnxruntime/core/session", root / "lib"
    source = Path(__file__).with_name("cpp_host.cpp")
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
    subprocess.run(
        ["c++", "-std=c++20", "-I", headers, source, "-o", program, *linking], check=True
    )
    library = shutil.copy(deformkit_onnx.library_path(), tmp_path)
    printed = subprocess.check_output([program, library, tmp_path / "model.onnx"])
    found = np.array(printed.split(), np.float32).reshape(1, 3, 10)
    assert_close(found, reference.deform_conv(input, weight, offset, None, None, pads=0))
