import subprocess
import sys

import torch

from deformkit._cli.main import main
from deformkit._runtime import library
from deformkit._runtime.operator import Operator


def test_a_sound_installation_passes_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "deformkit", "doctor"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for fact in (
        torch.__version__,
        torch.ops.deformkit._cpu_isa(),
        "libdeformkit_cpu.",
        "passed",
    ):
        assert fact in run.stdout


def problem_report(capsys):
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("PROBLEM") == printed.count("Fix:") > 0
    return printed


def test_an_unknown_instruction_set_is_a_problem(monkeypatch, capsys):
    monkeypatch.setenv("DEFORMKIT_CPU_ISA", "avx3")
    assert "Unset DEFORMKIT_CPU_ISA" in problem_report(capsys)


def test_a_missing_library_is_a_problem(monkeypatch, capsys):
    monkeypatch.setitem(library._load_failures, "cpu", "the file is gone")
    assert "the file is gone" in problem_report(capsys)


def test_a_wrong_kernel_is_a_problem(monkeypatch, capsys):
    sound = Operator.forward_op.fget

    def wrong_in_float32(operator):
        def op(input, *arguments):
            is_wrong = (operator.name, input.dtype) == ("deform_conv2d", torch.float32)
            return sound(operator)(input, *arguments) * (1.01 if is_wrong else 1)

        return op

    monkeypatch.setattr(Operator, "forward_op", property(wrong_in_float32))
    report = problem_report(capsys)
    assert "deform_conv2d in torch.float32" in report
    assert "the output is off by 0.01" in report
