import copy
import subprocess
import sys
from types import SimpleNamespace

import torch

from deformkit._cli.main import main
from deformkit._runtime import cuda, library
from deformkit._runtime.operator import OPERATORS


def test_a_sound_installation_passes_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "deformkit", "doctor"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for fact in (
        torch.__version__,
        torch.ops.deformkit._cpu_isa(),
        "libdeformkit_c",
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


def test_a_gpu_on_windows_gets_advice_and_is_no_problem(monkeypatch, capsys):
    gpu = SimpleNamespace(name="A card", major=8, minor=9, total_memory=2**33)
    monkeypatch.setattr(cuda, "CAN_BE_BUILT", False)
    monkeypatch.setattr(cuda, "obstacle", cuda.obstacle.__wrapped__)
    monkeypatch.setattr("deformkit._cli.doctor._cpu", lambda: ())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert main(["doctor"]) == 0
    assert "WSL 2" in capsys.readouterr().out


def test_a_wrong_kernel_is_a_problem(monkeypatch, capsys):
    operator = OPERATORS["deform_conv2d"]
    sound = operator.forward_op

    def wrong_in_float32(input, *arguments):
        return sound(input, *arguments) * (1.01 if input.dtype == torch.float32 else 1)

    monkeypatch.setitem(OPERATORS, operator.name, copy.copy(operator))
    OPERATORS[operator.name].forward_op = wrong_in_float32
    report = problem_report(capsys)
    assert "deform_conv2d in torch.float32" in report
    assert "the output is off by 0.01" in report
