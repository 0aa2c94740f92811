"""Times and checks every route that can serve a layer, beside torchvision and cuDNN."""

import collections
import functools
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks import contestants, report
from benchmarks.contestants import DENSE, GRID_SAMPLE, OURS, TORCHVISION
from benchmarks.gpu_check import records
from benchmarks.gpu_check.sweeps import BORDERS, FIRST, MORE, ROUTES, Sweep, plans, routes_in
from benchmarks.measure import Bench, Variant
from benchmarks.results import CaseResult
from benchmarks.runner import CaptureFailure, Setup
from deformkit._cli.bench.cases import Case
from deformkit._cli.bench.timer import FORWARD, PASSES, Effort

# The speed-ups over torchvision that an H100 should reach at batch 8, forward and in training.
_GOALS = {"bf16": (3, 2.5), "fp16": (3, 2.5), "TF32": (2, 2.5), "fp32": (1.3, 2.5)}
# torchvision loops over weight groups, so that grouped layers would flatter a mean.
_GROUPS_IN_MEANS = ("one", "many")
# A route must beat the planner's choice by this factor to be named. Less may be noise.
_CLEAR_WIN = 1.08
_ROW = "{:<16} {:<8} {:<14}" + " {:>13}" * 5 + " {:>8} {:>8}"
_HEADER = _ROW.format("layer", "pass", "planned", "ours", *ROUTES, "cuDNN", "peer", "speed-up")
_PASS_NAMES = dict(zip(PASSES, ("forward", "training"), strict=True))


@dataclass
class Timed:
    result: CaseResult
    plans: dict[str, str]

    def seconds(self, timed_pass: str, who: str = OURS, route: str = "") -> list[float]:
        """Of eager calls and of a graph's replays, or nothing."""
        found = (self.result.seconds(timed_pass, who, _name(route, g)) for g in (False, True))
        return [seconds for seconds in found if seconds]

    def over_ours(self, timed_pass: str, who: str) -> float | None:
        theirs = self.seconds(timed_pass, who)
        return theirs[0] / self.seconds(timed_pass)[0] if theirs else None

    def planned(self, timed_pass: str) -> str:
        routes = routes_in(self.plans[""])
        return "+".join(dict.fromkeys(routes[: 1 if timed_pass == FORWARD else 2]))


def _name(route: str, graph: bool) -> str:
    return " ".join(filter(None, [route, "graph" * graph]))


@functools.cache
def _bench(device: str) -> Bench:
    effort = Effort(turns=1 if device == "cpu" else 5, seconds=0.05)
    return Bench(Setup(device, threads=1), effort)


def _measure(case: Case, setup: Setup, graphs: Sequence[bool]) -> Timed:
    found = plans(case, setup)
    everyone = (contestants.yardstick(case), *contestants.installed_peers(case, setup))
    rivals = () if case.group == BORDERS else everyone
    # torchvision launches on the default stream, which a graph cannot capture.
    others = {False: (DENSE, TORCHVISION, GRID_SAMPLE), True: (DENSE,)}
    variants = [
        Variant(
            _name(route, graph),
            case,
            replace(setup, route=route, graph=graph),
            (contestants.ours(case), *(r for r in rivals if r.name in others[graph] and not route)),
        )
        for route in found
        for graph in graphs
    ]
    return Timed(_bench(setup.device).measure(case, variants), found)


class Stopwatch:
    """Measures in another process, and replaces it after a failure: a CUDA error is for ever."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._graphs = [False, True]

    def measure(self, case: Case, setup: Setup) -> Timed:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_measure, case, setup, self._graphs).result()
        except Exception as error:
            if isinstance(error, CaptureFailure):
                self._graphs = [False]  # It would cost every later layer its eager times too.
            self._pool.shutdown()
            self._pool = None
            raise


def _microseconds(seconds: Sequence[float]) -> str:
    return "/".join(report.figure(1e6 * value) for value in seconds)


def _row(timed: Timed, timed_pass: str) -> str:
    peer = GRID_SAMPLE if timed.result.find(timed_pass, GRID_SAMPLE) else TORCHVISION
    speedup = timed.over_ours(timed_pass, peer)
    return _ROW.format(
        timed.result.name,
        _PASS_NAMES[timed_pass],
        timed.planned(timed_pass),
        *(_microseconds(timed.seconds(timed_pass, OURS, route)) for route in ("", *ROUTES)),
        *(_microseconds(timed.seconds(timed_pass, who)) for who in (DENSE, peer)),
        f"{speedup:.2f}x" if speedup else "",
    ).rstrip()


def _ratios(timings: Sequence[Timed], timed_pass: str, who: str) -> dict[str, float]:
    found = {timed.result.name: timed.over_ours(timed_pass, who) for timed in timings}
    return {name: ratio for name, ratio in found.items() if ratio}


def means(sweep: Sweep, timings: Sequence[Timed]) -> Iterator[str]:
    """Geometric means of eager calls. Each pair of figures is for forward / training."""

    def mean(among: Sequence[Timed], who: str, power: int = 1) -> str:
        both = [_ratios(among, timed_pass, who).values() for timed_pass in PASSES]
        if not all(both):
            return ""
        return " / ".join(f"{statistics.geometric_mean(ratios) ** power:.2f}x" for ratios in both)

    judged = [timed for timed in timings if timed.result.group in _GROUPS_IN_MEANS]
    if speedups := mean(judged, TORCHVISION):
        goals = " / ".join(map(str, _GOALS[sweep.precision]))
        yield f"{speedups} as fast as torchvision (goals {goals})"
        both = (_ratios(timings, timed_pass, TORCHVISION) for timed_pass in PASSES)
        worst = (min(ratios.items(), key=lambda item: item[1]) for ratios in both)
        yield "worst " + " / ".join(f"{name} {ratio:.2f}x" for name, ratio in worst)
    if slowdowns := mean(judged or timings, DENSE, power=-1):
        yield f"{slowdowns} cuDNN's time"
    if speedups := mean(timings, GRID_SAMPLE):
        yield f"{speedups} as fast as grid_sample"


def route_findings(timings: Sequence[Timed]) -> Iterator[str]:
    """Counts each route's wins, and names the layers on which the planner clearly lost."""
    wins: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
    losses = []
    for timed in timings:
        for timed_pass in PASSES:
            rivals = {route: timed.seconds(timed_pass, OURS, route) for route in timed.plans}
            planned = rivals.pop("")
            for graph in range(len(planned)) if rivals else ():
                fastest = min(rivals, key=lambda route: rivals[route][graph])
                for route in rivals:
                    wins[route][graph] += route == fastest
                gain = planned[graph] / rivals[fastest][graph]
                is_other = routes_in(timed.plans[fastest]) != routes_in(timed.plans[""])
                if is_other and gain > _CLEAR_WIN:
                    how = f"{_PASS_NAMES[timed_pass]}{' graph' * graph}"
                    losses.append(f"{timed.result.name} {how}: {fastest} {gain:.2f}x")
    if wins:
        counts = (f"{route} {eager}/{graph}" for route, (eager, graph) in wins.items())
        yield f"wins, eager/graph: {', '.join(counts)}"
    if losses:
        yield f"FASTER THAN PLANNED: {', '.join(losses)}"


def run_sweep(sweep: Sweep, stopwatch: Stopwatch, file: Path) -> bool:
    """Says whether deformkit ran everything, and rightly."""
    print(f"\n{sweep.title}: microseconds of an eager call/of a graph's replay\n{_HEADER}")
    timings, is_right = [], True
    try:
        for case in sweep.cases:
            where = {"sweep": sweep.title, "settings": asdict(sweep.setup)}
            try:
                timed = stopwatch.measure(case, sweep.setup)
            except Exception as error:
                traceback.print_exc()
                print(f"=> FAILED: {sweep.title}, {case.name}: {str(error)[:200]!r}")
                records.save(file, **where, name=case.name, failure=str(error))
                is_right = False
                continue
            timings.append(timed)
            records.save(file, **where, plans=timed.plans, **asdict(timed.result))
            print(*(_row(timed, timed_pass) for timed_pass in PASSES), sep="\n")
            if wrong := [m for m in timed.result.measurements if m.is_our_fault]:
                variants = ", ".join(dict.fromkeys(m.variant or "planned" for m in wrong))
                print(f"=> WRONG: {sweep.title}, {case.name} ({variants}): {wrong[0].disagreement}")
                is_right = False
    finally:  # A sweep that runs out of time still says what it found.
        for note in report.notes([timed.result for timed in timings]):
            print(note)
        part = f" ({len(timings)} of {len(sweep.cases)})" * (len(timings) < len(sweep.cases))
        print(
            f"=> {sweep.title}{part}:",
            "; ".join([*means(sweep, timings), *route_findings(timings)]),
        )
    return is_right


def main() -> int:
    parser = records.parser(__doc__)
    parser.add_argument("--more", action="store_true", help="the sweeps that matter less")
    arguments = parser.parse_args()
    sweeps = [
        s.rehearsal() if arguments.rehearse else s for s in (MORE if arguments.more else FIRST)
    ]
    stopwatch = Stopwatch()
    print("=> Geometric means and the worst layers, each for forward / training:")
    verdicts = [run_sweep(sweep, stopwatch, arguments.timings) for sweep in sweeps]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
