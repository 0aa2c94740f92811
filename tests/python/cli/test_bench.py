"""`python -m deformkit bench` and its timer, which runs on a made-up clock."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import deformkit
from deformkit._cli.bench import timer
from deformkit._cli.main import SUSPENDED, main


@pytest.fixture(autouse=True)
def brief(monkeypatch, set_threads):
    monkeypatch.setenv(SUSPENDED, "1")  # So that it is undone.
    for effort in ("QUICK", "FULL"):
        monkeypatch.setattr(timer, effort, timer.Effort(turns=1, seconds=0))


@pytest.mark.parametrize(
    ("device", "seconds", "calls"),
    [("cpu", 0.003, 7), ("cpu", 1, 1), ("cuda", 0.0015, 2 + 3), ("cuda", 1, 2 + 1)],
)
def test_a_turn_gives_the_time_of_one_call(device, seconds, calls, monkeypatch):
    step = mock.Mock()
    clock = SimpleNamespace(perf_counter=lambda: seconds * step.call_count)
    monkeypatch.setattr(timer, "time", clock)
    monkeypatch.setattr(torch.cuda, "synchronize", mock.create_autospec(torch.cuda.synchronize))
    assert timer.one_turn(step, device) == pytest.approx(seconds)
    assert step.call_count == calls


def test_turns_go_back_and_forth_and_the_slow_get_fewer():
    order = []
    quick, slow = (lambda: order.append("q") or 0.01), (lambda: order.append("s") or 5)
    times = timer.take_turns([quick, slow, lambda: None], timer.Effort(turns=5, seconds=1))
    assert times == [[0.01] * 5, [5] * 3, []] and "".join(order) == "qssqqsqq"


@pytest.mark.parametrize("shape", ["2x4x30", "2x4x7x9", "2x4x4x5x6"])
def test_it_times_a_layer_given_by_flags(shape, capsys):
    flags = "--out-channels 6 --kernel 2 --stride 2 --groups 2 --offset-groups 4 --dtype bfloat16"
    assert main(["bench", "--input", shape, *flags.split(), "--channels-last", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert case["description"] == f"{shape}->6 k2 s2 g2 og4"
    names = ["deformkit", "dense", *["torchvision"] * (shape.count("x") == 3)]
    assert [m["contestant"] for m in case["measurements"]] == names * 2


def test_the_table_has_the_ratios_of_the_times_in_the_file(tmp_path, capsys):
    file = tmp_path / "run.json"
    assert main(["bench", "tiny", "intern-7", "--batch", "1", "--json", str(file)]) == 0
    tiny, aggregation = json.loads(file.read_text())["cases"]
    ours, dense, torchvision = (m["seconds"] for m in tiny["measurements"][:3])
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("tiny"))
    assert row.split()[5::2] == [f"{ours / dense:.2f}x", f"{torchvision / ours:.2f}x"]
    assert aggregation["description"] == "1x7x7x512 g32"


def test_a_wrong_output_stops_it(monkeypatch):
    right = deformkit.deform_conv2d
    monkeypatch.setattr(deformkit, "deform_conv2d", lambda *given: 1.01 * right(*given))
    with pytest.raises(SystemExit, match="our output for tiny is not torchvision's"):
        main(["bench", "tiny"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("resnet", "no layer or class is named 'resnet'"),
        ("--input 64x80", "such as 2x64x80x80"),
        ("--input 1x0x8x8", "a whole number above 0"),
        ("--input 1x8x8x8 --groups 3", "must divide both the 8 input channels"),
        ("--input 1x8x8x8 --offset-groups 3", "must divide the 8 channels"),
        ("--kernel 5", "--kernel needs --input"),
        ("--device tpu", "must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "PyTorch sees"),
        ("--tf32", "--tf32 needs float32 on a GPU, got float32 on cpu"),
        ("--json tiny", "put NAME before it"),
        ("--json no/such/folder.json", "a folder that exists"),
    ],
)
def test_it_refuses_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *flags.split()])
    assert exit.value.code == 2
    assert message in capsys.readouterr().err
