"""The sweep of random layers. No test here depends on the kernels' speed."""

import pytest

from benchmarks import __main__ as cli
from benchmarks import contestants, sweep
from benchmarks.__main__ import main
from benchmarks.contestants import OURS, Contestant
from benchmarks.results import CaseResult, Measurement
from benchmarks.runner import Setup
from deformkit._cli.bench.timer import FORWARD, Effort


@pytest.fixture(autouse=True)
def environment_is_restored(monkeypatch):
    monkeypatch.setenv(cli.SUSPENDED, "1")


def test_a_seed_fixes_the_layers_and_they_vary_in_everything():
    drawn = list(sweep.layers(200, 1, Setup()))
    assert drawn == list(sweep.layers(200, 1, Setup())) != list(sweep.layers(200, 2, Setup()))
    for field in (
        "batch",
        "in_channels",
        "kernel",
        "stride",
        "dilation",
        "groups",
        "offset_groups",
    ):
        assert len({getattr(layer, field) for layer, _ in drawn}) > 1, field
    assert len({(settings.dtype, settings.channels_last) for _, settings in drawn}) == 8


def test_the_tables_rank_our_time_over_the_fastest_peers():
    def result(name, ours):
        times = [
            (OURS, "ours", ours),
            ("dense", "yardstick", 1),
            ("a", "peer", 9),
            ("b", "peer", 4),
        ]
        found = [Measurement(who, role, "", FORWARD, seconds=time) for who, role, time in times]
        return CaseResult(name, "sweep", "", found)

    summary, _, against_peers = sweep.tables([result("quick", 2), result("slow", 8)])
    assert [row[2] for row in summary.rows] == ["4.00x", "1.00x"]
    assert [row[-3:] for row in summary.rows] == [["2", "2", "1"], ["2", "1", "0"]]
    assert [(row[0], row[-1]) for row in against_peers.rows] == [
        ("slow", "2.00x"),
        ("quick", "0.50x"),
    ]


def test_the_command_runs_dilated_layers_and_agrees_with_torchvision(
    monkeypatch, capsys, set_threads
):
    monkeypatch.setattr(cli, "_SWEEP", Effort(turns=1, seconds=0))
    monkeypatch.setattr(sweep, "_MOST_SAMPLES", 5000)
    monkeypatch.setattr(sweep, "_DTYPES", ("float32",))
    monkeypatch.setattr(Contestant, "is_peer", False)  # It saves starting processes.
    monkeypatch.setattr(
        contestants, "is_installed", lambda name: name.startswith(("onnx", "torch"))
    )
    assert main(["--sweep", "24"]) == 0
    printed = capsys.readouterr().out
    assert any(own.dilation > 1 and own.kernel > 1 for own, _ in sweep.layers(24, 0, Setup()))
    assert "Results agree with those of torchvision, onnxruntime" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tiny --sweep 3", "--sweep draws its own layers"),
        ("--sweep 3 --kernel 5", "--kernel needs --input"),
        ("--seed 3", "--seed needs --sweep"),
    ],
)
def test_it_refuses_flags_that_it_would_ignore(flags, message, capsys):
    with pytest.raises(SystemExit):
        main([*flags.split()])
    assert message in capsys.readouterr().err
