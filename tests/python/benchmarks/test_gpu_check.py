"""The parts of tools/gpu_check.sh that its rehearsal cannot show: failures, and a GPU's answers."""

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
from benchmarks.contestants import OURS
from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import build_package, steps, sweeps, time_routes
from benchmarks.results import CaseResult, Measurement
from benchmarks.runner import CaptureFailure, Setup
from deformkit._cli.bench.cases import ConvCase
from deformkit._cli.bench.timer import FORWARD, PASSES
from support import ROOT


def run_stages(time_limit, *stages):
    file = io.StringIO()
    passed = steps.run_stages(stages, time_limit, steps.Report(file, time.monotonic()))
    return passed, file.getvalue()


def test_a_late_step_leaves_its_results_and_the_next_one_runs():
    late = steps.Step("late", ["sh", "-c", "echo '=> early result'; sleep 60"])
    missing = steps.Step("missing", ["a-program-that-nobody-has"])
    last = steps.Step("last", ["sh", "-c", "echo $WORD"], {"WORD": "ran"})
    stages = steps.Stage([late, missing], share=0.01), steps.Stage([last])
    passed, text = run_stages(100, *stages)
    log, summary = text.split("==== Summary")
    assert not passed and "late| => early result" in log and "\nran\n" in log
    assert "=> early result" in summary and "a-program-that-nobody-has" in summary
    verdicts = [line.split(" s  ")[1] for line in summary.splitlines()[-3:]]
    assert verdicts == ["FAILED: out of time", "FAILED with status 127", "passed"]


@pytest.mark.parametrize(("program", "verdict"), [("true", "passed"), ("false", "NOT RUN")])
def test_nothing_follows_a_failed_build(program, verdict):
    build = steps.Stage([steps.Step("build", [program])], 1, is_required=True)
    passed, text = run_stages(100, build, steps.Stage([steps.Step("next", ["true"])], 1))
    assert passed == (verdict == "passed") and text.endswith(f"{verdict}\n")


@pytest.mark.parametrize("build_seconds", [20, 200, 400])
@pytest.mark.parametrize("line", ["", "=> WRONG: a layer"])
def test_the_first_run_has_time_for_the_tests_and_the_main_timings(
    build_seconds, line, monkeypatch, tmp_path
):
    def use_all_the_time(stage, deadline, outcomes, report):
        seconds = build_seconds if stage.is_required else deadline - report.seconds
        report.seconds += seconds - (not stage.is_extra)
        for step in stage.steps:
            given[step.name] = seconds
            outcomes[step.name].verdict = "FAILED: out of time" if stage.is_extra else "passed"
            outcomes[step.name].lines = [line]

    given, report = {}, mock.Mock(seconds=0)
    monkeypatch.setenv("DEFORMKIT_CUDA", "ON")
    monkeypatch.setattr(steps, "_run_stage", use_all_the_time)
    assert steps.run_stages(check.stages(tmp_path, "cuda"), 570, report) == (not line)
    assert report.seconds <= 570
    assert min(given["tests"], given["memcheck"], given["routes"]) > (550 - build_seconds) * 0.4


def test_the_build_sees_a_new_time_on_changed_files_alone(tmp_path):
    source, target = tmp_path / "a", tmp_path / "b"
    (source / "src").mkdir(parents=True)
    for name in ("same", "changed", "gone"):
        (source / "src" / name).write_text("old")
    build_package.mirror([p.relative_to(source) for p in source.glob("*/*")], source, target)
    (source / "src/changed").write_text("new")
    (source / "src/gone").unlink()
    (target / "build").mkdir()
    (target / "build/kept.o").touch()
    for file in (source / "src/changed", *target.glob("src/*")):
        os.utime(file, (0, 0))
    build_package.mirror([p.relative_to(source) for p in source.glob("*/*")], source, target)
    is_newer = {file.name: file.stat().st_mtime > 0 for file in target.glob("src/*")}
    assert is_newer == {"same": False, "changed": True}
    assert (target / "src/changed").read_text() == "new" and (target / "build/kept.o").exists()


def test_the_build_gets_every_file_that_the_packages_metadata_names(tmp_path, monkeypatch):
    from scikit_build_core.build import prepare_metadata_for_build_wheel

    monkeypatch.chdir(ROOT)
    sources = build_package.sources()
    assert {path.relative_to(ROOT) for path in ROOT.glob("src/**/*.cpp")} < set(sources)
    assert not {path.parts[0] for path in sources} & {"build", ".venv", ".git"}
    build_package.mirror(sources, ROOT, tmp_path)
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
def test_the_routes_that_serve_a_layer_race(monkeypatch, forced, raced):
    def explain(*arguments):
        return forced.get(os.environ.get("DEFORMKIT_CUDA_ROUTE"), plan("columns"))

    applied, tensors = sweeps.applied, ConvCase.tensors
    monkeypatch.setattr(
        sweeps, "applied", lambda settings: applied(replace(settings, device="cpu"))
    )
    monkeypatch.setattr(ConvCase, "tensors", lambda case, settings: tensors(case, Setup()))
    monkeypatch.setattr(deformkit, "explain", explain)
    layer = ConvCase("layer", "one", 1, 2, 2, (4, 4))
    assert list(sweeps.plans(layer, Setup("cuda", threads=torch.get_num_threads()))) == raced


def test_each_sweep_has_cases_that_can_be_drawn():
    for case in {case for sweep in (*sweeps.FIRST, *sweeps.MORE) for case in sweep.cases}:
        with torch.device("meta"):
            tensors = case.draw(Setup())
        assert case.ours(tensors)().shape[0] == case.batch


def test_timing_goes_on_after_a_failure_and_gives_up_graphs_that_fail(
    monkeypatch, tmp_path, capsys
):
    def measure(case, settings, graphs):
        if case.name == "r50-c3":
            raise CaptureFailure("not permitted")
        assert graphs == [False]
        times = [Measurement(OURS, "ours", "", timed_pass, 1e-4) for timed_pass in PASSES]
        times[1].disagreement = "its output differs" if case.name == "edvr" else None
        return time_routes.Timed(CaseResult(case.name, case.group, "", times), {"": plan("fused")})

    file = tmp_path / "timings.jsonl"
    pool = mock.Mock(side_effect=lambda workers, context: ThreadPoolExecutor(workers))
    monkeypatch.setattr(time_routes, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(time_routes, "_measure", measure)
    sweep = sweeps.layers("bf16", 8)
    assert not time_routes.run_sweep(sweep, time_routes.Stopwatch(), file)
    printed = capsys.readouterr().out
    assert "=> FAILED: batch 8, bf16, r50-c3: 'not permitted'" in printed
    assert "=> WRONG: batch 8, bf16, edvr (planned): its output differs" in printed
    assert "r50-c4 training fused+columns 100" in " ".join(printed.split())
    assert (pool.call_count, len(file.read_text().splitlines())) == (2, len(sweep.cases))


def test_means_and_findings_from_made_up_times():
    def timed(name, group, seconds, routes=()):
        measurements = [
            Measurement(who, "", variant, timed_pass, time if timed_pass == FORWARD else 1)
            for (who, variant), time in seconds.items()
            for timed_pass in PASSES
        ]
        plans = {"": plan("columns"), **{route: plan(route) for route in routes}}
        return time_routes.Timed(CaseResult(name, group, "", measurements), plans)

    ours = {"": 2, "graph": 1, "columns": 2, "columns graph": 1, "fused": 1, "fused graph": 3}
    narrow = {(OURS, variant): seconds for variant, seconds in ours.items()}
    others = {("torchvision", ""): 16, ("dense", ""): 1}
    timings = [
        timed("narrow", "one", narrow | others, ["columns", "fused"]),
        timed("wide", "many", {(OURS, ""): 8} | others),
        timed("depthwise", "grouped", {(OURS, ""): 32} | others),
    ]
    assert list(time_routes.means(sweeps.layers("TF32", 8), timings)) == [
        "4.00x / 1.00x as fast as torchvision (goals 2 / 2.5)",
        "worst depthwise 0.50x / narrow 1.00x",
        "4.00x / 1.00x cuDNN's time",
    ]
    assert list(time_routes.route_findings(timings)) == [
        "wins, eager/graph: columns 1/2, fused 1/0",
        "FASTER THAN PLANNED: narrow forward: fused 2.00x",
    ]
