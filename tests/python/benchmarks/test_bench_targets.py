"""The verdicts on the targets, from made-up times."""

import pytest

from benchmarks import contestants, targets, variants
from benchmarks.contestants import OURS
from benchmarks.layers import CASES
from benchmarks.results import MIB, CaseResult, Measurement
from benchmarks.runner import Setup
from deformkit._cli.bench.timer import FORWARD


def made_up(name, seconds):
    """`seconds` maps (contestant, variant) to the forward pass's time."""
    (case,) = (case for case in CASES if case.name == name)
    roles = {OURS: "ours", "dense": "yardstick"}
    measurements = [
        Measurement(who, roles.get(who, "peer"), variant, FORWARD, seconds=time)
        for (who, variant), time in seconds.items()
    ]
    return CaseResult(name, case.group, "", measurements)


def verdicts(*results):
    return {(v.what, v.where.split(",")[0], v.limit): v for v in targets.judge(results)}


def test_means_are_geometric_and_the_worst_layer_is_judged_alone():
    found = verdicts(
        made_up("r50-c3", {(OURS, ""): 2, ("dense", ""): 1}),
        made_up("r50-c4", {(OURS, ""): 2, ("dense", ""): 4}),
        made_up("rgb", {(OURS, ""): 4, ("dense", ""): 1}),
        made_up("gray", {(OURS, ""): 1, ("dense", ""): 1}),
    )
    mean, worst = (
        found["time / dense", "mean of one", 1.05],
        found["time / dense", "worst of thin", 3],
    )
    assert (mean.value, mean.holds) == (pytest.approx(1), True)
    assert (worst.value, worst.holds) == (4, False)
    assert (mean.cases_measured, mean.cases_in_target) == (2, 7)
    assert all(verdict.what == "time / dense" for verdict in found.values())


@pytest.mark.parametrize(
    ("dot_product", "what", "limit", "value", "holds"),
    [
        (False, "bf16: time / fp32", 1.15, 0.8, True),
        (True, "2nd thread: gain / dense's", 0.9, 0.75, False),
        (True, "channels-last: time / dense", 1.5, 5.5, False),
        (True, "bf16: time / dense", 1.7, 1.6, True),
        (True, "AVX-512: speed-up over AVX2", 1, 3, True),
        (True, "speed-up over fastest peer", 1, 0.9, False),
        (True, "10x batch: time", 11, 10.5, True),
        (True, "10x pixels: time", 11, 12, False),
    ],
)
def test_each_figure_divides_the_right_way(dot_product, what, limit, value, holds, monkeypatch):
    monkeypatch.setattr(variants, "has_bfloat16_dot_product", lambda: dot_product)
    seconds = {
        (OURS, ""): 10,
        ("dense", ""): 4,
        ("torchvision", ""): 50,
        ("onnxruntime", ""): 9,
        (OURS, variants.BFLOAT16): 8,
        (OURS, variants.CHANNELS_LAST): 11,
        ("dense", variants.BFLOAT16): 5,
        ("dense", variants.CHANNELS_LAST): 2,
        (OURS, variants.ONE_THREAD): 15,
        ("dense", variants.ONE_THREAD): 8,
        (OURS, variants.AVX2): 30,
        ("dense", variants.AVX2): 20,
        (OURS, variants.MORE_IMAGES): 105,
        (OURS, variants.MORE_PIXELS): 120,
    }
    (verdict,) = (v for v in targets.judge([made_up("edvr", seconds)]) if v.what == what)
    assert (verdict.limit, verdict.value, verdict.holds) == (limit, pytest.approx(value), holds)


def test_the_planned_runs_cover_every_target(monkeypatch):
    monkeypatch.setattr(contestants, "is_installed", lambda module: True)
    monkeypatch.setattr(variants, "has_avx512", lambda: True)
    monkeypatch.setattr(variants, "has_bfloat16_dot_product", lambda: True)
    results = [
        CaseResult(
            case.name,
            case.group,
            "",
            [
                Measurement(
                    who.name,
                    "peer" if who.is_peer else "",
                    run.name,
                    timed_pass,
                    seconds=1 if run.timed else None,
                    extra_bytes=MIB if run.weighed else None,
                )
                for run in variants.for_targets(case, Setup(), quick=False)
                for who in run.contestants
                for timed_pass in who.passes
            ],
        )
        for case in CASES
    ]
    found = list(targets.judge(results))
    limits = [limit for target in targets._targets() for limit in target.limits if limit]
    assert len(found) == len(limits)
    assert all(verdict.cases_measured == verdict.cases_in_target for verdict in found)
