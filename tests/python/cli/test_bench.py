"""The benchmark's machinery and its command line. No test here depends on the kernels' speed."""

import contextlib
import importlib.util
import json
import runpy
import sys
from dataclasses import replace

import pytest
import torch

from bench_fakes import SCRATCH_MIB, Doubling
from deformkit._cli.bench import cli, report, variants
from deformkit._cli.bench.case import FORWARD, OURS, PASSES, TRAINING, Settings, is_installed
from deformkit._cli.bench.catalogue import CASES
from deformkit._cli.bench.conv import ConvCase
from deformkit._cli.bench.measure import Bench, Effort, Variant
from deformkit._cli.bench.results import MIB
from deformkit._cli.bench.runner import Job, make_step
from deformkit._cli.main import main
from support import ROOT

LEAST_EFFORT = Effort(turns=1, seconds=0)
DOUBLING = Doubling("doubling", "fake", 4)


@pytest.fixture(autouse=True)
def brief(monkeypatch, set_threads):
    monkeypatch.setattr(cli, "_QUICK", LEAST_EFFORT)


def measure(case, *runs):
    with contextlib.closing(Bench(Settings(), LEAST_EFFORT, lambda activity: None)) as bench:
        return bench.measure(case, runs)


def measure_fakes(*names, case=DOUBLING, **options):
    return measure(case, Variant("", case, Settings(), (OURS, *names), **options))


def test_a_time_is_that_of_one_call():
    result = measure_fakes("sleepy")
    assert result.seconds(FORWARD, "sleepy") >= 0.004 > result.find(FORWARD).best_seconds
    assert result.find(TRAINING, "sleepy").difference == 0


def test_wrong_results_are_named():
    result = measure_fakes("wrong", "nan")
    assert result.find(FORWARD, "wrong").disagreement is None
    assert "input gradient differs from ours by 0.5" in result.find(TRAINING, "wrong").disagreement
    assert "output differs" in result.find(FORWARD, "nan").disagreement


def test_a_failing_peer_does_not_end_the_run():
    result = measure_fakes("sleepy", "fragile")
    assert result.find(FORWARD, "fragile").failure == "crashed (Killed)"
    assert result.find(TRAINING, "fragile").failure == "NotImplementedError: no backward"
    assert all(result.seconds(timed_pass) > 0 for timed_pass in PASSES)
    assert [table.rows[0][-1] for table in report.tables([result], [])] == ["failed", "failed"]
    assert "fragile: crashed (Killed) [doubling]" in report.notes([result])


def test_only_installed_peers_take_part():
    names = variants.plain(DOUBLING, Settings(), peers=True, weighed=False).contestants
    assert "fragile" in names and "absent" not in names
    assert (
        "fragile"
        not in variants.plain(DOUBLING, Settings(), peers=False, weighed=False).contestants
    )


@pytest.mark.skipif(sys.platform != "linux", reason="resident size is read from /proc")
def test_memory_counts_scratch_and_not_arguments_or_results():
    large = replace(DOUBLING, batch=16 * 1024)  # 16 MiB a tensor
    result = measure_fakes("hungry", case=large, timed=False, weighed=True)
    assert result.find(FORWARD, "hungry").extra_bytes / MIB == pytest.approx(SCRATCH_MIB, abs=3)
    assert all(result.find(timed_pass).extra_bytes < 3 * MIB for timed_pass in PASSES)


def test_the_real_peers_compute_the_same_layer():
    pytest.importorskip("torchvision")
    layer = ConvCase("odd", "odd", 3, 12, 6, (9, 14), stride=2, groups=2, offset_groups=3)
    result = measure(layer, variants.plain(layer, Settings(), peers=True, weighed=False))
    peers = [m for m in result.measurements if m.role == "peer" and m.contestant != "mmcv"]
    assert (TRAINING, "torchvision") in {(m.timed_pass, m.contestant) for m in peers}
    for peer in peers:
        assert peer.failure is None and peer.difference < 1e-5, peer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_named_case_runs_in_miniature(case):
    small = case.miniature()
    for contestant in small.contestants()[:2]:
        job = Job(small, contestant.name, Settings(), TRAINING)
        results = make_step(job, small.tensors(job.settings))()
        assert len(results) > 2 and all(tensor.isfinite().all() for tensor in results.values())


def test_settings_reach_the_tensors():
    layer = ConvCase("layer", "layer", 3, 4, 4, (6, 6))
    tensors = layer.tensors(Settings(dtype="bfloat16", channels_last=True))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert tensors["input"].stride(1) == tensors["offset"].stride(1) == 1


def test_kinds_of_offsets():
    def offset(kind):
        return ConvCase("", "", 1, 1, 1, (64, 64), offsets=kind).tensors(Settings())["offset"]

    assert not offset("zero").any()
    assert offset("random").std() == pytest.approx(2, rel=0.05)
    assert offset("huge").std() == pytest.approx(16, rel=0.05)
    assert offset("smooth").diff().std() < 0.2 * offset("smooth").std()


def test_command_prints_tables_and_writes_json_that_the_report_tool_reads(
    tmp_path, capsys, monkeypatch
):
    file, chart = tmp_path / "run.json", tmp_path / "chart.png"
    assert main(["bench", "tiny", "--quick", "--threads", "2", "--json", str(file)]) == 0
    printed = capsys.readouterr()
    assert "1x16x16x16->16" in printed.out and "(at most 1.5)" in printed.out
    assert "[1/1" in printed.err
    run = json.loads(file.read_text())
    assert [verdict["where"] for verdict in run["targets"]] == ["tiny", "tiny"]

    if importlib.util.find_spec("matplotlib"):
        monkeypatch.setattr(sys, "argv", ["", str(file), "--chart", str(chart)])
        runpy.run_path(ROOT / "tools/bench_report.py", run_name="__main__")
        assert "| tiny | 1x16x16x16->16 |" in capsys.readouterr().out
        assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("shape", ["2x4x30", "2x4x7x9", "2x4x4x5x6"])
def test_command_times_a_layer_given_by_flags(shape, capsys):
    flags = "--out-channels 6 --kernel 2 --stride 2 --groups 2 --offset-groups 4 --dtype bfloat16"
    assert main(["bench", "--input", shape, *flags.split(), "--quick", "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    (case,) = run["cases"]
    assert case["description"] == f"{shape}->6 k2 s2 g2 og4"
    assert [m["contestant"] for m in case["measurements"]] == [OURS, "dense"] * 2
    assert all(m["seconds"] > 0 for m in case["measurements"])
    assert run["targets"] == []


def test_command_fails_if_results_disagree(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_cases", lambda arguments: [DOUBLING])
    assert main(["bench", "--quick"]) == 1
    assert "wrong: its input gradient differs" in capsys.readouterr().out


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
        ("--targets --dtype float16", "--targets fixes the settings"),
        ("--json tiny", "put NAME before it"),
        ("--json no/such/folder.json", "a folder that exists"),
    ],
)
def test_command_refuses_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *flags.split()])
    assert exit.value.code == 2
    assert message in capsys.readouterr().err


def test_a_peer_without_its_kernels_is_not_installed_and_never_imported(tmp_path, monkeypatch):
    (tmp_path / "lite").mkdir()
    for module in ("__init__", "ops"):
        (tmp_path / f"lite/{module}.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    names = "lite", "lite.ops", "lite._ext", "absent.ops"
    assert list(map(is_installed, names)) == [True, True, False, False]
