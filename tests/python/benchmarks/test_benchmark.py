"""The benchmark's machinery and its command line. No test here depends on the kernels' speed."""

import contextlib
import json
import os
import runpy
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from bench_fakes import RIVALS, SCRATCH_MIB, Doubling, triples_unless_in_float64
from benchmarks import __main__ as cli
from benchmarks import compare, contestants, report, runner, variants
from benchmarks.__main__ import main
from benchmarks.contestants import OURS, Contestant, is_installed
from benchmarks.layers import CASES, miniature
from benchmarks.measure import Bench, Variant
from benchmarks.results import MIB
from benchmarks.runner import Job, Runner, Setup, make_step
from deformkit._cli.bench import timer
from deformkit._cli.bench.cases import ConvCase
from deformkit._cli.bench.timer import FORWARD, PASSES, TRAINING, Effort
from support import ROOT

LEAST_EFFORT = Effort(turns=1, seconds=0)
DOUBLING = Doubling("doubling", "fake", 4)


@pytest.fixture(autouse=True)
def brief(monkeypatch, set_threads):
    monkeypatch.setenv(cli.SUSPENDED, "1")  # So that it is undone.
    monkeypatch.setattr(timer, "QUICK", LEAST_EFFORT)


def measure(case, *runs):
    with contextlib.closing(Bench(Setup(), LEAST_EFFORT)) as bench:
        return bench.measure(case, runs)


def measure_fakes(*names, case=DOUBLING, **options):
    return measure(
        case,
        Variant("", case, Setup(), (contestants.ours(case), *map(RIVALS.get, names)), **options),
    )


def test_wrong_results_are_named():
    result = measure_fakes("wrong", "nan")
    assert result.find(FORWARD, "wrong").disagreement is None
    wrong = result.find(TRAINING, "wrong").disagreement
    assert wrong == "its input gradient differs from the float64 reference by 0.5"
    assert "output differs" in result.find(FORWARD, "nan").disagreement


def test_the_reference_blames_torchvision_for_its_float16_coordinates(monkeypatch):
    monkeypatch.setattr(Contestant, "is_peer", False)  # It saves starting a process.
    layer, settings = ConvCase("wide", "wide", 1, 4, 4, (3, 320)), Setup(dtype="bfloat16")
    result = measure(layer, variants.plain(layer, settings, peers=True, weighed=False))
    assert "offset gradient differs" in result.find(TRAINING, "torchvision").disagreement
    assert not any(m.is_our_fault for m in result.measurements)


@pytest.mark.parametrize("name", ["r50-c3", "conv3d", "intern-7", "decoder"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_reference_is_given_what_we_are(name, dtype):
    (case,) = (miniature(case) for case in CASES if case.name == name)
    job, local = Job(case, contestants.ours(case), Setup(dtype=dtype), TRAINING), Runner()
    ours, exact = local.start(job)[1], local.reference(job)
    assert torch.equal(ours.pop("incoming gradient"), exact["incoming gradient"])
    for tensor, values in ours.items():
        error = (values - exact[tensor]).norm() / exact[tensor].norm()
        assert error < 2 * torch.finfo(getattr(torch, dtype)).eps, tensor
    assert not torch.equal(ours["output"], exact["output"])


def test_tensors_are_drawn_once_for_both_passes_and_all_contestants(monkeypatch):
    draw = mock.create_autospec(Doubling.draw, side_effect=Doubling.draw)
    monkeypatch.setattr(Doubling, "draw", draw)
    measure_fakes("right")
    assert draw.call_count == 1


@pytest.fixture
def mock_gpu(monkeypatch):
    """Stands in for what the runner asks of torch.cuda, with the real signatures."""
    names = ("CUDAGraph", "Stream", "graph", "stream", "synchronize")
    mocks = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in names}
    for name, stand_in in mocks.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(runner, "_capture_stream", runner._capture_stream.__wrapped__)
    monkeypatch.setattr(Doubling, "tensors", lambda case, settings: case.draw(settings))
    monkeypatch.setattr(torch.backends, "cudnn", mock.create_autospec(torch.backends.cudnn.m))
    monkeypatch.setattr(torch.backends.cuda, "matmul", mock.Mock())
    return mocks


def test_a_gpus_jobs_keep_their_own_switches_turn_after_turn(mock_gpu, monkeypatch):
    def notes_switches(case, tensors):
        def call():
            switches = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
            seen.add((os.environ["DEFORMKIT_CUDA_ROUTE"], *switches))
            return tensors["input"]

        return call

    seen, local, case = set(), Runner(), replace(DOUBLING, prepare=notes_switches)
    monkeypatch.setenv("DEFORMKIT_CUDA_ROUTE", "direct")
    settings = [Setup("cuda", route="fused", tf32=True), Setup("cuda")]
    for method in (local.start, local.take_turn):
        for each in settings:
            method(Job(case, contestants.ours(case), each, FORWARD))
    assert seen == {("fused", True, True), ("direct", False, False)}


def test_a_graph_is_captured_once_and_then_replayed(mock_gpu):
    call = mock.Mock(side_effect=lambda: torch.ones(3))
    case = replace(DOUBLING, prepare=lambda *_: call)
    job, local = Job(case, contestants.ours(case), Setup("cuda", graph=True), FORWARD), Runner()
    assert local.start(job)[1]["output"].eq(1).all()
    local.take_turn(job)
    assert (call.call_count, mock_gpu["graph"].call_count) == (2, 1)
    assert mock_gpu["CUDAGraph"].return_value.replay.call_count >= 4


def test_a_failing_peer_does_not_end_the_run():
    result = measure_fakes("right", "fragile")
    assert result.find(FORWARD, "fragile").failure == "crashed (Killed)"
    assert result.find(TRAINING, "fragile").failure == "NotImplementedError: no backward"
    assert all(result.seconds(timed_pass) > 0 for timed_pass in PASSES)
    assert [table.rows[0][-1] for table in report.tables([result], [])] == ["failed", "failed"]
    assert "fragile: crashed (Killed) [doubling]" in report.notes([result])


def test_only_installed_peers_take_part(monkeypatch):
    monkeypatch.setattr(contestants, "is_installed", lambda module: module == "openvino")
    for peers, names in ((True, ["dense", "openvino"]), (False, ["dense"])):
        plain = variants.plain(CASES[0], Setup(), peers=peers, weighed=False)
        assert [contestant.name for contestant in plain.contestants] == [OURS, *names]


@pytest.mark.skipif(sys.platform != "linux", reason="resident size is read from /proc")
def test_memory_counts_scratch_and_not_arguments_or_results():
    large = replace(DOUBLING, batch=16 * 1024)  # 16 MiB a tensor
    result = measure_fakes("hungry", case=large, timed=False, weighed=True)
    assert result.find(FORWARD, "hungry").extra_bytes / MIB == pytest.approx(SCRATCH_MIB, abs=3)
    assert all(result.find(timed_pass).extra_bytes < 3 * MIB for timed_pass in PASSES)


def test_the_real_peers_compute_the_same_layer():
    layer = ConvCase("odd", "odd", 3, 12, 6, (9, 14), stride=2, groups=2, offset_groups=3)
    result = measure(layer, variants.plain(layer, Setup(), peers=True, weighed=False))
    peers = [m for m in result.measurements if m.role == "peer" and m.contestant != "mmcv"]
    assert (TRAINING, "torchvision") in {(m.timed_pass, m.contestant) for m in peers}
    for peer in peers:
        assert peer.failure is None and peer.difference < 1e-5, peer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_named_case_runs_in_miniature(case):
    small = miniature(case)
    for contestant in (contestants.ours(small), contestants.yardstick(small)):
        job = Job(small, contestant, Setup(), TRAINING)
        results = make_step(job, small.tensors(job.setup))()
        assert len(results) > 2 and all(tensor.isfinite().all() for tensor in results.values())


def test_settings_reach_the_tensors():
    layer = ConvCase("layer", "layer", 3, 4, 4, (6, 6))
    tensors = layer.tensors(Setup(dtype="bfloat16", channels_last=True))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert tensors["input"].stride(1) == tensors["offset"].stride(1) == 1


def test_kinds_of_offsets():
    def offset(kind):
        return ConvCase("", "", 1, 1, 1, (64, 64), offsets=kind).tensors(Setup())["offset"]

    assert not offset("zero").any()
    assert offset("random").std() == pytest.approx(2, rel=0.05)
    assert offset("huge").std() == pytest.approx(16, rel=0.05)
    assert offset("smooth").diff().std() < 0.2 * offset("smooth").std()


def test_command_prints_tables_and_writes_json_that_the_report_tool_reads(
    tmp_path, capsys, monkeypatch
):
    file, chart = tmp_path / "run.json", tmp_path / "chart.png"
    assert main(["tiny", "--quick", "--threads", "2", "--json", str(file)]) == 0
    printed = capsys.readouterr()
    assert "1x16x16x16->16" in printed.out and "(at most 1.5)" in printed.out
    assert "[1/1" in printed.err
    run = json.loads(file.read_text())
    assert [verdict["where"] for verdict in run["targets"]] == ["tiny", "tiny"]

    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/reference/performance.md").read_text())
    assert "| One offset group | 7 |" in page.read_text()
    arguments = [file, "--chart", chart, "--page", page]
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    runpy.run_path(ROOT / "benchmarks/write_docs.py", run_name="__main__")
    assert "| tiny | 1x16x16x16->16 |" in capsys.readouterr().out
    ours, dense = (m["seconds"] for m in run["cases"][0]["measurements"][:2])
    cell = page.read_text().partition("| A tiny call | 1 | ")[2].partition("×")[0]
    assert float(cell) == pytest.approx(ours / dense, rel=0.01, abs=0.01)
    assert "| One offset group | 7 |" not in page.read_text()
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def run_fakes(monkeypatch):
    def run(*cases, arguments=()):
        runs = [
            [Variant("", case, Setup(), (contestants.ours(case), RIVALS["right"], RIVALS["wrong"]))]
            for case in cases
        ]
        monkeypatch.setattr(cli, "_runs", lambda *_: runs)
        return main(["--quick", "--threads", "2", *arguments])

    return run


@pytest.mark.parametrize("we_are_wrong", [False, True])
def test_command_fails_only_if_our_own_results_are_wrong(we_are_wrong, run_fakes, capsys):
    case = replace(DOUBLING, prepare=triples_unless_in_float64) if we_are_wrong else DOUBLING
    assert run_fakes(case) == we_are_wrong
    printed = capsys.readouterr().out
    assert "wrong: its input gradient differs" in printed and "right: its" not in printed
    assert ("deformkit: its output differs" in printed) == we_are_wrong


def test_a_run_that_stops_leaves_what_it_had_measured(tmp_path, run_fakes, capsys):
    broken = replace(DOUBLING, prepare=mock.Mock(side_effect=RuntimeError("no memory")))
    with pytest.raises(SystemExit, match="stopped: no memory"):
        run_fakes(DOUBLING, broken, arguments=["--json", str(tmp_path / "run.json")])
    assert len(json.loads((tmp_path / "run.json").read_text())["cases"]) == 1
    assert "ms, right " in capsys.readouterr().err


def test_targets_refuse_other_settings(capsys):
    with pytest.raises(SystemExit):
        main(["--targets", "--dtype", "float16"])
    assert "--targets fixes the settings" in capsys.readouterr().err


def test_a_comparison_runs_the_saved_build_and_finds_what_it_gets_wrong(tmp_path, capsys):
    assert compare.main([str(tmp_path), "--save"]) == 0
    with (tmp_path / "deformkit/__init__.py").open("a") as saved:
        saved.write("_right = deform_conv1d\ndeform_conv1d = lambda *given: 2 * _right(*given)\n")
    assert compare.main([str(tmp_path), "tiny", "--input", "1x2x9", "--quick"]) == 1
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if line.startswith(("tiny", "custom"))]
    assert [row[-1] for row in rows] == ["0", "1"] * 2
    assert "deformkit (before): its output differs" in printed and "deformkit: its" not in printed


def test_a_peer_without_its_kernels_is_not_installed_and_never_imported(tmp_path, monkeypatch):
    (tmp_path / "lite").mkdir()
    for module in ("__init__", "ops"):
        (tmp_path / f"lite/{module}.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    names = "lite", "lite.ops", "lite._ext", "absent.ops"
    assert list(map(is_installed, names)) == [True, True, False, False]
