"""The benchmark's machinery and its command line. No test here depends on the kernels' speed."""

import contextlib
import importlib.util
import json
import os
import runpy
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from bench_fakes import SCRATCH_MIB, Doubling, triples_unless_in_float64
from deformkit._cli.bench import cli, report, runner, variants
from deformkit._cli.bench.case import (
    FORWARD,
    OURS,
    PASSES,
    TRAINING,
    Contestant,
    Settings,
    is_installed,
)
from deformkit._cli.bench.catalogue import CASES
from deformkit._cli.bench.conv import ConvCase
from deformkit._cli.bench.measure import Bench, Effort, Variant
from deformkit._cli.bench.results import MIB
from deformkit._cli.bench.runner import Job, Runner, make_step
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
    wrong = result.find(TRAINING, "wrong").disagreement
    assert wrong == "its input gradient differs from the float64 reference by 0.5"
    assert "output differs" in result.find(FORWARD, "nan").disagreement


def test_the_reference_blames_torchvision_for_its_float16_coordinates(monkeypatch):
    monkeypatch.setattr(Contestant, "is_peer", False)  # It saves starting a process.
    layer, settings = ConvCase("wide", "wide", 1, 4, 4, (3, 320)), Settings(dtype="bfloat16")
    result = measure(layer, Variant("", layer, settings, (OURS, "torchvision")))
    assert "offset gradient differs" in result.find(TRAINING, "torchvision").disagreement
    assert not any(m.is_our_fault for m in result.measurements)


@pytest.mark.parametrize("name", ["r50-c3", "conv3d", "intern-7", "decoder"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_reference_is_given_what_we_are(name, dtype):
    (case,) = (case.miniature() for case in CASES if case.name == name)
    job, local = Job(case, OURS, Settings(dtype=dtype), TRAINING), Runner()
    ours, exact = local.start(job).excerpts, local.reference(job)
    assert torch.equal(ours.pop("incoming gradient"), exact["incoming gradient"])
    for tensor, values in ours.items():
        error = (values - exact[tensor]).norm() / exact[tensor].norm()
        assert error < 2 * torch.finfo(getattr(torch, dtype)).eps, tensor
    assert not torch.equal(ours["output"], exact["output"])


def test_tensors_are_drawn_once_for_both_passes_and_all_contestants(monkeypatch):
    draw = mock.create_autospec(Doubling.draw, side_effect=Doubling.draw)
    monkeypatch.setattr(Doubling, "draw", draw)
    measure_fakes("sleepy")
    assert draw.call_count == 1


@pytest.fixture
def mock_gpu(monkeypatch):
    """Stands in for what the runner asks of torch.cuda, with the real signatures."""
    names = ("CUDAGraph", "Stream", "graph", "stream", "synchronize")
    mocks = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    for name, stand_in in mocks.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(runner, "_capture_stream", runner._capture_stream.__wrapped__)
    monkeypatch.setattr(Doubling, "tensors", lambda case, settings: case.draw(settings, None))
    monkeypatch.setattr(torch.backends, "cudnn", mock.create_autospec(torch.backends.cudnn.m))
    monkeypatch.setattr(torch.backends.cuda, "matmul", mock.Mock())
    return mocks


def test_a_gpus_jobs_keep_their_own_switches_turn_after_turn(mock_gpu, monkeypatch):
    def notes_switches(case, tensors, settings):
        def call():
            switches = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
            seen.add((settings.route, os.environ["DEFORMKIT_CUDA_ROUTE"], *switches))
            return tensors["input"]

        return call

    seen, local, case = set(), Runner(), replace(DOUBLING, ours=notes_switches)
    monkeypatch.setenv("DEFORMKIT_CUDA_ROUTE", "direct")
    settings = [Settings("cuda", route="fused", tf32=True), Settings("cuda")]
    for method in (local.start, local.take_turn):
        for each in settings:
            method(Job(case, OURS, each, FORWARD))
    assert seen == {("fused", "fused", True, True), ("", "direct", False, False)}


def test_a_gpus_turn_makes_few_calls_if_they_are_slow(mock_gpu, monkeypatch):
    sleep = mock.Mock(wraps=time.sleep)
    monkeypatch.setattr(time, "sleep", sleep)
    job, local = Job(DOUBLING, "sleepy", Settings("cuda"), FORWARD), Runner()
    local.start(job)
    sleep.reset_mock()
    assert local.take_turn(job) >= 0.004
    assert sleep.call_count == 2


def test_a_graph_is_captured_once_and_then_replayed(mock_gpu):
    call = mock.Mock(side_effect=lambda: torch.ones(3))
    case = replace(DOUBLING, ours=lambda *_: call)
    job, local = Job(case, OURS, Settings("cuda", graph=True), FORWARD), Runner()
    assert local.start(job).excerpts["output"].eq(1).all()
    local.take_turn(job)
    assert (call.call_count, mock_gpu["graph"].call_count) == (2, 1)
    assert mock_gpu["CUDAGraph"].return_value.replay.call_count >= 4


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
        page = tmp_path / "page.md"
        page.write_text((ROOT / "docs/reference/performance.md").read_text())
        arguments = [file, "--chart", chart, "--page", page]
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
        runpy.run_path(ROOT / "tools/bench_report.py", run_name="__main__")
        assert "| tiny | 1x16x16x16->16 |" in capsys.readouterr().out
        ours, dense = (m["seconds"] for m in run["cases"][0]["measurements"][:2])
        cell = page.read_text().partition("| A tiny call | 1 | ")[2].partition("×")[0]
        assert float(cell) == pytest.approx(ours / dense, rel=0.01, abs=0.01)
        assert "| One offset group |" not in page.read_text()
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


@pytest.mark.parametrize("we_are_wrong", [False, True])
def test_command_fails_only_if_our_own_results_are_wrong(we_are_wrong, monkeypatch, capsys):
    case = replace(DOUBLING, ours=triples_unless_in_float64) if we_are_wrong else DOUBLING
    monkeypatch.setattr(cli, "_cases", lambda arguments: [case])
    assert main(["bench", "--quick"]) == we_are_wrong
    printed = capsys.readouterr().out
    assert "wrong: its input gradient differs" in printed and "sleepy: its" not in printed
    assert ("deformkit: its output differs" in printed) == we_are_wrong


def test_a_run_that_stops_leaves_what_it_had_measured(tmp_path, monkeypatch, capsys):
    broken = replace(DOUBLING, ours=mock.Mock(side_effect=RuntimeError("no memory")))
    monkeypatch.setattr(cli, "_cases", lambda arguments: [DOUBLING, broken])
    with pytest.raises(SystemExit, match="stopped: no memory"):
        main(["bench", "--quick", "--json", str(tmp_path / "run.json")])
    assert len(json.loads((tmp_path / "run.json").read_text())["cases"]) == 1
    assert "ms, sleepy " in capsys.readouterr().err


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
        ("--tf32", "--tf32 needs float32 on a GPU, got float32 on cpu"),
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
