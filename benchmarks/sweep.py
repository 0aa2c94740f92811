"""Random plausible layers, to find the slow ones that a list of named layers would miss."""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks import report, targets
from benchmarks.contestants import DENSE
from benchmarks.results import CaseResult
from benchmarks.runner import Setup
from benchmarks.table import Table
from deformkit._cli.bench.cases import ConvCase
from deformkit._cli.bench.timer import PASSES

_CHANNELS = (1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 512)
_SIDES = (1, 2, 3, 4, 5, 7, 8, 10, 13, 14, 16, 20, 25, 28, 32, 40, 56, 64, 80, 112, 128)
_DTYPES = ("float32",) * 7 + ("bfloat16", "float16", "float64")
# These keep the slowest peer's backward pass to about a second.
_MOST_SAMPLES = 2_500_000
_MOST_MULTIPLY_ADDS = 300_000_000
_WORST = 10


def _divisor(rng: random.Random, of: int, choices: Sequence[int]) -> int:
    return rng.choice([choice for choice in choices if choice and of % choice == 0])


def _layer(rng: random.Random, name: str) -> ConvCase:
    channels = rng.choice(_CHANNELS)
    outputs = channels if rng.random() < 0.5 else rng.choice(_CHANNELS)
    side = rng.choice(_SIDES)
    return ConvCase(
        name,
        "sweep",
        batch=rng.choice((1, 1, 1, 2, 2, 4, 8, 32)),
        in_channels=channels,
        out_channels=outputs,
        size=(side, rng.choice((side, side, side * 3 // 2))),
        kernel=rng.choice((1, 3, 3, 3, 3, 3, 5, 7)),
        stride=rng.choice((1, 1, 1, 2)),
        dilation=rng.choice((1, 1, 1, 1, 2, 3)),
        groups=_divisor(rng, math.gcd(channels, outputs), (1, 1, 1, 1, 1, 2, 4, 32, channels)),
        offset_groups=_divisor(rng, channels, (1, 1, 1, 1, 2, 4, 8, 16, channels // 4, channels)),
    )


def _is_affordable(layer: ConvCase) -> bool:
    multiply_adds = layer.samples * layer.out_channels // layer.groups
    return layer.samples <= _MOST_SAMPLES and multiply_adds <= _MOST_MULTIPLY_ADDS


def layers(count: int, seed: int, setup: Setup) -> Iterator[tuple[ConvCase, Setup]]:
    """Each comes with a dtype and a memory format of its own."""
    rng = random.Random(seed)
    for number in range(1, count + 1):
        while not _is_affordable(layer := _layer(rng, f"#{number}")):
            pass
        yield layer, replace(setup, dtype=rng.choice(_DTYPES), channels_last=rng.random() < 0.25)


def _slowdown_from_fastest_peer(result: CaseResult, timed_pass: str) -> float | None:
    """Also over one whose 16-bit results are too coarse to agree with the reference."""
    peers = (m for m in result.measurements if m.role == "peer" and m.timed_pass == timed_pass)
    fastest, ours = (
        min((m.seconds for m in peers if m.seconds), default=None),
        result.seconds(timed_pass),
    )
    return ours / fastest if ours and fastest else None


_FIGURES: dict[str, Callable[[CaseResult, str], float | None]] = {
    "dense": targets.slowdown(DENSE),
    "fastest peer": _slowdown_from_fastest_peer,
}


def tables(results: Sequence[CaseResult]) -> Iterator[Table]:
    """How our time over each yardstick's is distributed, and then the worst layers."""
    summary, worst = [], []
    for timed_pass in PASSES:
        for yardstick, figure in _FIGURES.items():
            found = [(ratio, r) for r in results if (ratio := figure(r, timed_pass))]
            if not found:
                continue
            found.sort(key=lambda pair: -pair[0])
            ratios = [ratio for ratio, _ in found]
            shown = [statistics.geometric_mean(ratios)]
            shown += [ratios[int(share * len(ratios))] for share in (0.9, 0.5, 0.1, 0)]
            counts = [sum(ratio > limit for ratio in ratios) for limit in (0, 1.1, 4)]
            summary.append([timed_pass, yardstick, *map(report.ratio, shown), *map(str, counts)])
            rows = [
                [
                    r.name,
                    r.description,
                    report.figure(1e3 * (r.seconds(timed_pass) or 0)),
                    report.ratio(ratio),
                ]
                for ratio, r in found[:_WORST]
            ]
            title = f"{timed_pass.capitalize()}: the worst against the {yardstick}"
            worst.append(
                Table(title, ["layer", "size", "ms", "ours / theirs"], rows, text_columns=2)
            )
    header = [
        "pass",
        "theirs",
        "mean",
        "10%",
        "median",
        "90%",
        "worst",
        "layers",
        "over 1.1x",
        "over 4x",
    ]
    yield Table("Our time over theirs (means are geometric)", header, summary, text_columns=2)
    yield from worst
