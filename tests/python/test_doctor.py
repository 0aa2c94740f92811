import subprocess
import sys

import torch

import deformkit
from deformkit import _library
from deformkit.__main__ import _main


def test_a_sound_installation_passes_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "deformkit", "doctor"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for fact in (
        torch.__version__,
        torch.ops.deformkit._cpu_isa(),
        "libdeformkit_cpu.so",
        "passed",
    ):
        assert fact in run.stdout


def problem_report(capsys):
    assert _main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("PROBLEM") == printed.count("Cure:") > 0
    return printed


def test_an_unknown_instruction_set_is_a_problem(monkeypatch, capsys):
    monkeypatch.setenv("DEFORMKIT_CPU_ISA", "avx3")
    assert "Unset DEFORMKIT_CPU_ISA" in problem_report(capsys)


def test_a_missing_library_is_a_problem(monkeypatch, capsys):
    monkeypatch.setitem(_library._load_failures, "cpu", "the file is gone")
    assert "the file is gone" in problem_report(capsys)


def test_a_wrong_kernel_is_a_problem(monkeypatch, capsys):
    sound = deformkit.deform_conv2d

    def wrong_in_float32(input, *arguments, **options):
        return sound(input, *arguments, **options) * (1.01 if input.dtype == torch.float32 else 1)

    monkeypatch.setattr(deformkit, "deform_conv2d", wrong_in_float32)
    assert "deform_conv2d in torch.float32 is off by 0.01" in problem_report(capsys)
