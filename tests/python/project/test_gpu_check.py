"""The parts of tools/gpu_check.sh that its rehearsal cannot show: failures, and a GPU's answers."""

import importlib
import io
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import deformkit
from deformkit._cli.bench.case import FORWARD, OURS, PASSES, Settings
from deformkit._cli.bench.conv import ConvCase
from deformkit._cli.bench.results import CaseResult, Measurement
from deformkit._cli.bench.runner import CaptureFailure
from support import ROOT


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/gpu_check")
    return importlib.import_module


def run_stages(steps, time_limit, *stages):
    file = io.StringIO()
    passed = steps.run_stages(stages, time_limit, steps.Report(file, time.monotonic()))
    return passed, file.getvalue()


def test_a_late_step_leaves_its_results_and_the_next_one_runs(tool):
    steps = tool("steps")
    late = steps.Step("late", ["sh", "-c", "echo '=> early result'; sleep 60"])
    missing = steps.Step("missing", ["a-program-that-nobody-has"])
    last = steps.Step("last", ["sh", "-c", "echo $WORD"], {"WORD": "ran"})
    stages = steps.Stage([late, missing], share=0.01), steps.Stage([last], share=0)
    passed, text = run_stages(steps, 100, *stages)
    log, summary = text.split("==== Summary")
    assert not passed and "late| => early result" in log and "\nran\n" in log
    assert "=> early result" in summary and "a-program-that-nobody-has" in summary
    verdicts = [line.split(" s  ")[1] for line in summary.splitlines()[-3:]]
    assert verdicts == ["FAILED: out of time", "FAILED with status 127", "passed"]


@pytest.mark.parametrize(("program", "verdict"), [("true", "passed"), ("false", "NOT RUN")])
def test_nothing_follows_a_failed_build(tool, program, verdict):
    steps = tool("steps")
    build = steps.Stage([steps.Step("build", [program])], 1, is_required=True)
    passed, text = run_stages(steps, 100, build, steps.Stage([steps.Step("next", ["true"])], 1))
    assert passed == (verdict == "passed") and text.endswith(f"{verdict}\n")


def test_the_build_sees_a_new_time_on_changed_files_alone(tool, tmp_path):
    mirror, source, target = tool("build_package").mirror, tmp_path / "a", tmp_path / "b"
    (source / "src").mkdir(parents=True)
    for name in ("same", "changed", "gone"):
        (source / "src" / name).write_text("old")
    mirror(["src"], source, target)
    (source / "src/changed").write_text("new")
    (source / "src/gone").unlink()
    for file in (source / "src/changed", *target.glob("src/*")):
        os.utime(file, (0, 0))
    mirror(["src"], source, target)
    is_newer = {file.name: file.stat().st_mtime > 0 for file in target.glob("src/*")}
    assert is_newer == {"same": False, "changed": True}
    assert (target / "src/changed").read_text() == "new"


def test_the_build_gets_every_file_that_the_packages_metadata_names(tool, tmp_path, monkeypatch):
    from scikit_build_core.build import prepare_metadata_for_build_wheel

    build_package = tool("build_package")
    build_package.mirror(build_package.SOURCES, ROOT, tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = prepare_metadata_for_build_wheel(str(tmp_path))
    assert folder == f"deformkit-{deformkit.__version__}.dist-info"


def test_a_cuda_error_fails_one_test_and_is_named_at_once(tmp_path):
    fake_torch = """
        class cuda:
            is_spoilt = False
            is_initialized = lambda: True

            def synchronize():
                if cuda.is_spoilt:
                    raise RuntimeError("CUDA error: an illegal memory access")
    """
    tests = """
        import pytest, torch

        @pytest.mark.parametrize("device", range(3))
        def test_kernel(device):
            torch.cuda.is_spoilt |= device == 0
            torch.cuda.synchronize()

        def test_without_a_device():
            assert False
    """
    (tmp_path / "torch.py").write_text(textwrap.dedent(fake_torch))
    (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
    command = [sys.executable, "-m", "pytest", "-p", "gpu_selection", "-p", "xdist", "-q", "-n1"]
    environment = {
        "PYTHONPATH": ROOT / "tests/python/helpers",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    output = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True
    ).stdout
    assert "=> FAILED test_it.py::test_kernel[0]: RuntimeError: CUDA error" in output
    assert "2 passed" in output and "test_without_a_device" not in output


def plan(forward, backward="columns"):
    return (
        f"forward: {forward} route, 0 bytes of scratch\n"
        f"backward: {backward} route, 64 bytes of scratch"
    )


@pytest.mark.parametrize(
    ("forced", "raced"),
    [
        ({"fused": plan("fused")}, ["", "columns", "fused"]),
        ({"direct": plan("direct", "direct")}, ["", "columns", "direct"]),
        ({}, [""]),
    ],
)
def test_the_routes_that_serve_a_layer_race(tool, monkeypatch, forced, raced):
    def explain(*arguments):
        return forced.get(os.environ.get("DEFORMKIT_CUDA_ROUTE"), plan("columns"))

    sweeps = tool("sweeps")
    applied, tensors = sweeps.applied, ConvCase.tensors
    monkeypatch.setattr(
        sweeps, "applied", lambda settings: applied(replace(settings, device="cpu"))
    )
    monkeypatch.setattr(ConvCase, "tensors", lambda case, settings: tensors(case, Settings()))
    monkeypatch.setattr(deformkit, "explain", explain)
    layer = ConvCase("layer", "one", 1, 2, 2, (4, 4))
    assert list(sweeps.plans(layer, Settings("cuda", threads=torch.get_num_threads()))) == raced


def test_each_sweep_has_cases_that_can_be_drawn(tool):
    sweeps = tool("sweeps")
    for case in {case for sweep in (*sweeps.FIRST, *sweeps.MORE) for case in sweep.cases}:
        with torch.device("meta"):
            tensors = case.draw(Settings(), torch.Generator())
        assert case.contestants()[0].prepare(case, tensors, Settings())().shape[0] == case.batch


def test_timing_goes_on_after_a_failure_and_gives_up_graphs_that_fail(
    tool, monkeypatch, tmp_path, capsys
):
    def measure(case, settings, graphs):
        if case.name == "r50-c3":
            raise CaptureFailure("not permitted")
        assert graphs == [False]
        times = [Measurement(OURS, "ours", "", timed_pass, 1e-4) for timed_pass in PASSES]
        times[1].disagreement = "its output differs" if case.name == "edvr" else None
        return time_routes.Timed(CaseResult(case.name, case.group, "", times), {"": plan("fused")})

    time_routes, file = tool("time_routes"), tmp_path / "timings.jsonl"
    pool = mock.Mock(side_effect=lambda workers, context: ThreadPoolExecutor(workers))
    monkeypatch.setattr(time_routes, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(time_routes, "_measure", measure)
    sweep = tool("sweeps").layers("bf16", 8)
    assert not time_routes.run_sweep(sweep, time_routes.Stopwatch(), file)
    printed = capsys.readouterr().out
    assert "=> FAILED: batch 8, bf16, r50-c3: 'not permitted'" in printed
    assert "=> WRONG: batch 8, bf16, edvr (planned): its output differs" in printed
    assert "r50-c4 training fused+columns 100" in " ".join(printed.split())
    assert (pool.call_count, len(file.read_text().splitlines())) == (2, len(sweep.cases))


def test_means_and_findings_from_made_up_times(tool):
    def timed(name, group, seconds, routes=()):
        measurements = [
            Measurement(who, "", variant, timed_pass, time if timed_pass == FORWARD else 1)
            for (who, variant), time in seconds.items()
            for timed_pass in PASSES
        ]
        plans = {"": plan("columns"), **{route: plan(route) for route in routes}}
        return time_routes.Timed(CaseResult(name, group, "", measurements), plans)

    time_routes = tool("time_routes")
    ours = {"": 2, "graph": 1, "columns": 2, "columns graph": 1, "fused": 1, "fused graph": 3}
    narrow = {(OURS, variant): seconds for variant, seconds in ours.items()}
    others = {("torchvision", ""): 16, ("dense", ""): 1}
    timings = [
        timed("narrow", "one", narrow | others, ["columns", "fused"]),
        timed("wide", "many", {(OURS, ""): 8} | others),
        timed("depthwise", "grouped", {(OURS, ""): 32} | others),
    ]
    assert list(time_routes.means(tool("sweeps").layers("TF32", 8), timings)) == [
        "4.00x / 1.00x as fast as torchvision (goals 2 / 2.5)",
        "worst depthwise 0.50x / narrow 1.00x",
        "4.00x / 1.00x cuDNN's time",
    ]
    assert list(time_routes.route_findings(timings)) == [
        "wins, eager/graph: columns 1/2, fused 1/0",
        "FASTER THAN PLANNED: narrow forward: fused 2.00x",
    ]
