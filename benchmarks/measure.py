"""Times the contestants of a case in turns, checks their results and weighs them."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from benchmarks import memory
from benchmarks.contestants import OURS, Contestant
from benchmarks.results import CaseResult, Measurement
from benchmarks.runner import Job, Runner, Setup
from benchmarks.worker import Worker, WorkerFailure
from deformkit._cli.bench.cases import Case, Tensors
from deformkit._cli.bench.timer import PASSES, SLOW_CALL_SECONDS, Effort, take_turns

Result = TypeVar("Result")

# Relative to a tensor's norm: some ten times what rounding costs. TF32 has float16's digits.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
_AVX2_ONLY = {
    "DEFORMKIT_CPU_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


@dataclass(frozen=True)
class Variant:
    """One way to run a case, and who takes part."""

    name: str
    case: Case
    setup: Setup
    contestants: tuple[Contestant, ...]
    timed: bool = True
    weighed: bool = False


@dataclass
class _Entry:
    job: Job
    variant: Variant
    measurement: Measurement
    times: list[float] = field(default_factory=list)
    excerpts: Tensors = field(default_factory=dict)


class Bench:
    """Ours and the yardstick run in this process; whatever needs another gets a worker."""

    def __init__(self, setup: Setup, effort: Effort) -> None:
        self._setup = setup
        self._effort = effort
        self._runner = Runner()
        self._local_threads_spin = False
        self._workers: dict[tuple[object, ...], Worker] = {}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def measure(self, case: Case, variants: Sequence[Variant]) -> CaseResult:
        result = CaseResult(case.name, case.group, case.describe())
        for timed_pass in PASSES:
            entries = _entries(variants, timed_pass)
            result.measurements += [entry.measurement for entry in entries]
            self._time([entry for entry in entries if entry.variant.timed])
            self._compare(entries)
            for entry in entries:
                if entry.variant.weighed and not entry.measurement.failure:
                    self._weigh(entry)
        self._runner.release()
        for worker in self._workers.values():
            if worker.is_running:
                with contextlib.suppress(WorkerFailure):
                    worker.call(Runner.release)
        return result

    def _time(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if first := self._call(entry, Runner.start):
                seconds, entry.excerpts = first
                if seconds > SLOW_CALL_SECONDS and entry.job.contestant.name != OURS:
                    entry.times.append(seconds)
        playing = [entry for entry in entries if not entry.times]
        players = [functools.partial(self._take_turn, entry) for entry in playing]
        for entry, times in zip(playing, take_turns(players, self._effort), strict=True):
            entry.times = times
        for entry in entries:
            if entry.excerpts:
                self._call(entry, Runner.finish)
            if entry.times and not entry.measurement.failure:
                entry.measurement.seconds = statistics.median(entry.times)
                entry.measurement.best_seconds = min(entry.times)
                entry.measurement.turns = len(entry.times)

    def _take_turn(self, entry: _Entry) -> float | None:
        return None if entry.measurement.failure else self._call(entry, Runner.take_turn)

    def _worker(self, job: Job) -> Worker | None:
        peer, setup = job.contestant.name if job.contestant.is_peer else "", job.setup
        key = peer, setup.threads, setup.avx2_only, setup.build
        if key == ("", self._setup.threads, False, ""):
            return None
        environment = _AVX2_ONLY if setup.avx2_only else {}
        return self._workers.setdefault(key, Worker(environment, setup.build))

    def _call(self, entry: _Entry, method: Callable[[Runner, Job], Result]) -> Result | None:
        worker = self._worker(entry.job)
        if worker is None:
            self._local_threads_spin = True
            return method(self._runner, entry.job)
        if self._local_threads_spin:
            self._runner.settle()
            self._local_threads_spin = False
        try:
            return worker.call(method, entry.job)
        except WorkerFailure as failure:
            entry.measurement.failure = entry.measurement.failure or str(failure)
            return None

    def _compare(self, entries: list[_Entry]) -> None:
        """Checks everyone who computed the same thing as the first entry, which is ours.

        If any of them differs from it, the slow float64 reference says who is wrong.
        """
        ours = entries[0]
        setup = ours.job.setup
        if not ours.excerpts:
            return
        tolerance = _TOLERANCES["float16" if setup.tf32 else setup.dtype]
        alike = [
            entry
            for entry in entries
            if (entry.job.case, entry.job.setup.dtype) == (ours.job.case, setup.dtype)
            and entry.job.contestant.same_results
            and entry.excerpts
        ]
        differences = [_worst_difference(entry.excerpts, ours.excerpts)[0] for entry in alike]
        for entry, difference in zip(alike, differences, strict=True):
            if entry is not ours and math.isfinite(difference):
                entry.measurement.difference = difference
        if max(differences, default=0) <= tolerance:
            return
        reference = self._runner.reference(ours.job)
        for entry in alike:
            error, name = _worst_difference(entry.excerpts, reference)
            if error > tolerance:
                entry.measurement.disagreement = (
                    f"its {name} differs from the float64 reference by {error:.1g}"
                )

    def _weigh(self, entry: _Entry) -> None:
        if not memory.can_measure(entry.job.setup):
            return
        build = entry.job.setup.build
        scale = self._workers.setdefault(("scale", build), Worker(memory.ENVIRONMENT, build))
        try:
            entry.measurement.extra_bytes = scale.call(memory.extra_bytes, entry.job)
        except WorkerFailure as failure:
            entry.measurement.failure = str(failure)


def _entries(variants: Sequence[Variant], timed_pass: str) -> list[_Entry]:
    entries = []
    for variant in variants:
        for who in variant.contestants:
            if timed_pass in who.passes:
                job = Job(variant.case, who, variant.setup, timed_pass)
                role = "ours" if who.name == OURS else "peer" if who.is_peer else "yardstick"
                measurement = Measurement(who.name, role, variant.name, timed_pass)
                entries.append(_Entry(job, variant, measurement))
    return entries


def _worst_difference(found: Tensors, expected: Tensors) -> tuple[float, str]:
    """The largest relative difference, and the name of its tensor."""
    return max((_difference(found.get(name), values), name) for name, values in expected.items())


def _difference(found: Tensor | None, expected: Tensor) -> float:
    if found is None:
        return math.inf
    relative = float((found - expected).norm() / expected.norm().clamp(min=1e-300))
    return math.inf if math.isnan(relative) else relative
