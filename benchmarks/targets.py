"""The project's targets for speed and memory, on 2 threads of a CPU."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks import variants as v
from benchmarks.contestants import DENSE, GRID_SAMPLE, ONNX_RUNTIME, OURS, PROJECTIONS, TORCHVISION
from benchmarks.layers import CASES
from benchmarks.results import MIB, CaseResult, Verdict
from deformkit._cli.bench.cases import ConvCase
from deformkit._cli.bench.catalogue import DEFAULT_GROUPS
from deformkit._cli.bench.timer import PASSES

# A figure of one case in one pass, or None if the run lacks what it needs.
Figure = Callable[[CaseResult, str], float | None]

# The mean of our time over the dense layer's in the same dtype and layout: (forward, training).
_OVER_DENSE = {
    "": {"one": (1.05, 1.05), "many": (1.3, 1.4), "grouped": (1.5, 1.9)},
    v.CHANNELS_LAST: {"one": (1.15, 1.15), "many": (1.5, 1.6), "grouped": (1.7, 2.2)},
    v.BFLOAT16: {"one": (1.2, 1.2), "many": (1.7, 1.8), "grouped": (1.7, 2.4)},
}


@dataclass(frozen=True)
class Target:
    what: str
    where: Sequence[str]  # Names of classes or of cases.
    figure: Figure
    # The limits for the forward pass and for forward plus backward. math.inf only reports.
    limits: tuple[float | None, float | None]
    at_most: bool = True
    # Whether the limit is on every case, and not on the geometric mean.
    each: bool = False
    unit: str = "x"


def _divide(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def slowdown(other: str, variant: str = "") -> Figure:
    """Our time over another contestant's."""
    return lambda r, p: _divide(r.seconds(p, OURS, variant), r.seconds(p, other, variant))


def speedup(other: str) -> Figure:
    """Another contestant's time over ours."""
    return lambda r, p: _divide(r.seconds(p, other), r.seconds(p))


def _time_as(variant: str, contestant: str = OURS) -> Figure:
    """The time of a variant over that of the plain run."""
    return lambda r, p: _divide(r.seconds(p, contestant, variant), r.seconds(p, contestant))


def _over_fastest_peer(result: CaseResult, timed_pass: str) -> float | None:
    peers = (m for m in result.measurements if m.role == "peer" and m.timed_pass == timed_pass)
    fastest = min((m.seconds for m in peers if m.seconds and not m.disagreement), default=None)
    return _divide(fastest, result.seconds(timed_pass))


def _share_of_thread_gain(result: CaseResult, timed_pass: str) -> float | None:
    return _divide(*(_time_as(v.ONE_THREAD, who)(result, timed_pass) for who in (OURS, DENSE)))


def _extra_mib(variant: str) -> Figure:
    def figure(result: CaseResult, timed_pass: str) -> float | None:
        measurement = result.find(timed_pass, OURS, variant)
        return _divide(measurement.extra_bytes, MIB) if measurement else None

    return figure


def _scratch_bound_mib(name: str, threads: int) -> float:
    """Three padded images, twice the weights and 2 MiB a thread."""
    (case,) = (c for c in CASES if c.name == name and isinstance(c, ConvCase))
    image = case.in_channels * math.prod(n + 2 * case.padding for n in case.size)
    weights = case.out_channels * case.in_channels // case.groups * case.kernel**case.rank
    return round(4 * (3 * image + 2 * weights) / MIB + 2 * threads)


def _against_dense() -> Iterator[Target]:
    for variant, classes in _OVER_DENSE.items():
        what = f"{variant}: time / dense" if variant else "time / dense"
        for group, limits in classes.items():
            yield Target(what, [group], slowdown(DENSE, variant), limits)


def _per_class(what: str, figure: Figure, limit: float, *, at_most: bool = True) -> list[Target]:
    return [Target(what, [group], figure, (limit, limit), at_most) for group in v.REAL_GROUPS]


def _bfloat16_targets() -> list[Target]:
    """Without the instruction there is no dense layer to compare with, only our own float32."""
    if v.has_bfloat16_dot_product():
        return []
    return _per_class("bf16: time / fp32", _time_as(v.BFLOAT16), 1.15)


def _targets() -> list[Target]:
    dense, over_dense = "time / dense", slowdown(DENSE)
    peer = "speed-up over fastest peer"
    scaled, bound = v.SCALED_LAYERS, _scratch_bound_mib("restore-23", 64)
    return [
        *_against_dense(),
        Target(dense, ["tiny"], over_dense, (1.5, 1.5)),
        Target(dense, ["conv1d"], over_dense, (1.3, math.inf)),
        Target(dense, ["conv3d"], over_dense, (1.7, 1.8)),
        Target(dense, ["gray-3d", "depthwise-3d"], over_dense, (4, 4), each=True),
        Target(dense, ["depthwise-k7"], over_dense, (4, math.inf)),
        Target(dense, ["thin"], over_dense, (3, 3), each=True),
        Target(dense, ["small-maps"], over_dense, (1.5, 1.5), each=True),
        Target(dense, ["4x4"], over_dense, (1.4, None)),
        Target(peer, ["small-maps"], _over_fastest_peer, (1, 1), False, True),
        Target(peer, ["per-channel"], _over_fastest_peer, (6, None), False, True),
        Target(
            "speed-up over torchvision",
            ["per-channel"],
            speedup(TORCHVISION),
            (None, 33),
            False,
            True,
        ),
        Target("bf16: time / fp32", ["one-query"], _time_as(v.BFLOAT16), (2, 2)),
        *(
            Target("speed-up over grid_sample", [where], speedup(GRID_SAMPLE), (15, 8), False, True)
            for where in ("encoder", "aggregation")
        ),
        Target("time / projections", ["encoder-layer"], slowdown(PROJECTIONS), (1.3, None)),
        Target(
            "time / projections", ["mmcv-encoder-layer"], slowdown(PROJECTIONS), (math.inf, None)
        ),
        Target(
            "extra memory", ["encoder-layer"], _extra_mib(""), (math.inf, math.inf), unit=" MiB"
        ),
        Target("speed-up over ONNX Runtime", ["grouped"], speedup(ONNX_RUNTIME), (5, None), False),
        Target(peer, DEFAULT_GROUPS, _over_fastest_peer, (1, None), False, True),
        Target(
            "speed-up over torchvision",
            ["grouped", "tiny"],
            speedup(TORCHVISION),
            (None, 10),
            False,
            True,
        ),
        *_per_class("2nd thread: gain / dense's", _share_of_thread_gain, 0.9, at_most=False),
        *_per_class("AVX-512: speed-up over AVX2", _time_as(v.AVX2), 1, at_most=False),
        *_bfloat16_targets(),
        Target("10x batch: time", scaled, _time_as(v.MORE_IMAGES), (11, 11), each=True),
        Target("10x pixels: time", scaled, _time_as(v.MORE_PIXELS), (11, 11), each=True),
        Target("extra memory", ["restore-23"], _extra_mib(""), (96, 160), unit=" MiB"),
        Target(
            "extra memory, 64 threads",
            ["restore-23"],
            _extra_mib(v.MANY_THREADS),
            (bound, bound),
            unit=" MiB",
        ),
    ]


def judge(results: Sequence[CaseResult]) -> Iterator[Verdict]:
    """The verdict on every target that the results say something about."""
    for target in _targets():
        names = [case.name for case in CASES if {case.name, case.group} & set(target.where)]
        where = ", ".join(target.where)
        if len(names) > 1:
            where = f"{'worst' if target.each else 'mean'} of {where}"
        for timed_pass, limit in zip(PASSES, target.limits, strict=True):
            figures = (target.figure(r, timed_pass) for r in results if r.name in names)
            values = [figure for figure in figures if figure is not None]
            if limit is None or not values:
                continue
            if target.each or len(values) == 1:
                value = max(values) if target.at_most else min(values)
            else:
                value = statistics.geometric_mean(values)
            yield Verdict(
                what=target.what,
                where=where,
                timed_pass=timed_pass,
                value=value,
                unit=target.unit,
                limit=limit if math.isfinite(limit) else None,
                at_most=target.at_most,
                holds=value <= limit if target.at_most else value >= limit,
                cases_measured=len(values),
                cases_in_target=len(names),
            )
