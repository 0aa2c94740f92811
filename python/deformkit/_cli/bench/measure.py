"""Times the contestants of a case in turns, checks their results and weighs them."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from deformkit._cli.bench import memory
from deformkit._cli.bench.case import OURS, PASSES, Case, Settings, Tensors
from deformkit._cli.bench.results import CaseResult, Measurement
from deformkit._cli.bench.runner import Job, Runner
from deformkit._cli.bench.worker import Worker, WorkerFailure

Result = TypeVar("Result")

# Relative to a tensor's norm: some ten times what rounding costs. TF32 has float16's digits.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
# A first call this long hides its own warming up, so it is the measurement.
_SLOW_CALL_SECONDS = 2.0
_FEWEST_TURNS = 3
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
    settings: Settings
    contestants: tuple[str, ...]
    timed: bool = True
    weighed: bool = False


@dataclass(frozen=True)
class Effort:
    """A job stops at `turns`, or once it has had `seconds` and the fewest turns."""

    turns: int
    seconds: float


@dataclass
class _Entry:
    job: Job
    variant: Variant
    measurement: Measurement
    times: list[float] = field(default_factory=list)
    excerpts: Tensors = field(default_factory=dict)


class Bench:
    """Ours and the yardstick run in this process; whatever needs another gets a worker."""

    def __init__(self, settings: Settings, effort: Effort, progress: Callable[[str], None]) -> None:
        self._settings = settings
        self._effort = effort
        self._progress = progress
        self._runner = Runner()
        self._local_threads_spin = False
        self._workers: dict[tuple[str, int, bool], Worker] = {}
        self._scale = Worker(memory.ENVIRONMENT)

    def close(self) -> None:
        for worker in (*self._workers.values(), self._scale):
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
        for worker in (*self._workers.values(), self._scale):
            if worker.is_running:
                with contextlib.suppress(WorkerFailure):
                    worker.call(Runner.release)
        return result

    def _time(self, entries: list[_Entry]) -> None:
        for entry in entries:
            self._progress(f"{entry.job.timed_pass}, warming up {entry.job.contestant_name}")
            if first := self._call(entry, Runner.start):
                entry.excerpts = first.excerpts
                entry.measurement.planned_scratch_bytes = first.planned_scratch
                if first.seconds > _SLOW_CALL_SECONDS and entry.job.contestant_name != OURS:
                    entry.times.append(first.seconds)
        playing = [entry for entry in entries if not entry.times]
        for turn in range(self._effort.turns):
            playing = [entry for entry in playing if self._wants_turn(entry)]
            # Back and forth, so that nobody always inherits the same contestant's caches.
            for entry in playing[:: -1 if turn % 2 else 1]:
                self._progress(f"{entry.job.timed_pass}, turn {turn + 1}")
                if seconds := self._call(entry, Runner.take_turn):
                    entry.times.append(seconds)
        for entry in entries:
            self._call(entry, Runner.finish)
            if entry.times and not entry.measurement.failure:
                entry.measurement.seconds = statistics.median(entry.times)
                entry.measurement.best_seconds = min(entry.times)
                entry.measurement.turns = len(entry.times)

    def _wants_turn(self, entry: _Entry) -> bool:
        has_time = len(entry.times) < _FEWEST_TURNS or sum(entry.times) < self._effort.seconds
        return has_time and not entry.measurement.failure

    def _worker(self, job: Job) -> Worker | None:
        peer = job.contestant_name if job.contestant.is_peer else ""
        key = peer, job.settings.threads, job.settings.avx2_only
        if key == ("", self._settings.threads, False):
            return None
        return self._workers.setdefault(key, Worker(_AVX2_ONLY if job.settings.avx2_only else {}))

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
        settings = ours.job.settings
        tolerance = _TOLERANCES["float16" if settings.tf32 else settings.dtype]
        alike = [
            entry
            for entry in entries
            if (entry.job.case, entry.job.settings.dtype) == (ours.job.case, settings.dtype)
            and entry.job.contestant.same_results
            and entry.excerpts
        ]
        differences = [_worst_difference(entry.excerpts, ours.excerpts)[0] for entry in alike]
        for entry, difference in zip(alike, differences, strict=True):
            if entry is not ours and math.isfinite(difference):
                entry.measurement.difference = difference
        if max(differences, default=0) <= tolerance:
            return
        self._progress(f"{ours.job.timed_pass}, the float64 reference")
        reference = self._runner.reference(ours.job)
        for entry in alike:
            error, name = _worst_difference(entry.excerpts, reference)
            if error > tolerance:
                entry.measurement.disagreement = (
                    f"its {name} differs from the float64 reference by {error:.1g}"
                )

    def _weigh(self, entry: _Entry) -> None:
        if not memory.can_measure(entry.job.settings):
            return
        self._progress(f"{entry.job.timed_pass}, memory of {entry.job.contestant_name}")
        try:
            entry.measurement.extra_bytes = self._scale.call(memory.extra_bytes, entry.job)
        except WorkerFailure as failure:
            entry.measurement.failure = str(failure)


def _entries(variants: Sequence[Variant], timed_pass: str) -> list[_Entry]:
    entries = []
    for variant in variants:
        for name in variant.contestants:
            job = Job(variant.case, name, variant.settings, timed_pass)
            if timed_pass in job.contestant.passes:
                role = "ours" if name == OURS else "peer" if job.contestant.is_peer else "yardstick"
                entries.append(
                    _Entry(job, variant, Measurement(name, role, variant.name, timed_pass))
                )
    return entries


def _worst_difference(found: Tensors, expected: Tensors) -> tuple[float, str]:
    """The largest relative difference, and the name of its tensor."""
    return max((_difference(found.get(name), values), name) for name, values in expected.items())


def _difference(found: Tensor | None, expected: Tensor) -> float:
    if found is None:
        return math.inf
    relative = float((found - expected).norm() / expected.norm().clamp(min=1e-300))
    return math.inf if math.isnan(relative) else relative
