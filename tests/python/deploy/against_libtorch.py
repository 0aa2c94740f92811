"""C++ programs run our operators with no Python. `make test-deploy` runs this file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from conv_cases import layer_input
from deploy_cases import check_network, network
from support import ROOT, jit

EXAMPLE = ROOT / "examples/libtorch"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_example_runs_an_aotinductor_package(tmp_path):
    build, program = tmp_path / "build", tmp_path / "build/run_package"
    run(sys.executable, EXAMPLE / "make_package.py", tmp_path)
    run("cmake", "-S", EXAMPLE, "-B", build, f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--build", build)

    names = [line.split()[0] for line in run("ldd", program).splitlines()]
    assert any("deformkit_cpu" in name for name in names)
    assert not any("python" in Path(name).name for name in names)
    assert "shape [3, 5, 16]" in run(program, tmp_path, env={})

    # The comparison can fail.
    eager = tmp_path / "eager.bin"
    (np.fromfile(eager, np.float32) + np.float32(1e-3)).tofile(eager)
    assert subprocess.run([program, tmp_path]).returncode == 1


TRACED_PROGRAM = """
#include <torch/csrc/jit/serialization/import.h>
#include <cstdio>

int main() {
  const at::Tensor input = at::from_file("input.bin", false, 3 * 4 * 9 * 7).view({3, 4, 9, 7});
  const at::Tensor output = torch::jit::load("model.pt").forward({input}).toTensor().contiguous();
  for (int64_t i = 0; i < output.numel(); ++i) std::printf("%.9g ", output.data_ptr<float>()[i]);
}
"""


def test_a_traced_file_runs_in_a_program_linked_by_hand(tmp_path):
    model, input = network().requires_grad_(False), layer_input(2)
    jit.save(jit.trace(model, input), tmp_path / "model.pt")
    input.numpy().tofile(tmp_path / "input.bin")
    (tmp_path / "main.cpp").write_text(TRACED_PROGRAM)

    root = torch.__path__[0]
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    flags += ["-ltorch", "-ltorch_cpu", "-lc10"]
    ours = run(sys.executable, "-m", "deformkit", "libraries").splitlines()
    run("g++", "-std=c++20", "main.cpp", "-Wl,--no-as-needed", *flags, *ours, cwd=tmp_path)
    printed = run(tmp_path / "a.out", cwd=tmp_path, env={})
    output = torch.tensor([float(word) for word in printed.split()])
    check_network(model, input, output.view(3, 5, 5, 8))
