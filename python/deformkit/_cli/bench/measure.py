"""Times the contestants of a case in turns, checks their results and weighs them."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from deformkit._cli.bench import memory
from deformkit._cli.bench.case import OURS, PASSES, Case, Settings
from deformkit._cli.bench.results import CaseResult, Measurement
from deformkit._cli.bench.runner import Excerpts, Job, Runner
from deformkit._cli.bench.worker import Worker, WorkerFailure

Result = TypeVar("Result")

# Relative to a tensor's norm. A peer's float16 coordinates alone cost it several percent.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 0.3, "bfloat16": 0.3}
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
    excerpts: Excerpts = field(default_factory=dict)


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
            _compare(entries)
            for entry in entries:
                if entry.variant.weighed and not entry.measurement.failure:
                    self._weigh(entry)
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

    def _weigh(self, entry: _Entry) -> None:
        if not memory.can_measure(entry.job.settings):
            return
        self._progress(f"{entry.job.timed_pass}, memory of {entry.job.contestant_name}")
        try:
            entry.measurement.extra_bytes = self._scale.call(_extra_bytes, entry.job)
        except WorkerFailure as failure:
            entry.measurement.failure = str(failure)


def _extra_bytes(runner: Runner, job: Job) -> int:
    return memory.extra_bytes(job)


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


def _compare(entries: list[_Entry]) -> None:
    """Checks everyone who computed the same thing as the first entry, which is ours."""
    ours, *others = entries
    for entry in others:
        job = entry.job
        alike = job.case == ours.job.case and job.settings.dtype == ours.job.settings.dtype
        if not (alike and job.contestant.same_results and ours.excerpts and entry.excerpts):
            continue
        difference, name = max(
            (_difference(values, entry.excerpts.get(name)), name)
            for name, values in ours.excerpts.items()
        )
        entry.measurement.difference = difference if math.isfinite(difference) else None
        if difference > _TOLERANCES[job.settings.dtype]:
            entry.measurement.disagreement = f"its {name} differs from ours by {difference:.2g}"


def _difference(ours: list[float], theirs: list[float] | None) -> float:
    if theirs is None:
        return math.inf
    a, b = torch.tensor([ours, theirs], dtype=torch.float64)
    relative = float((a - b).norm() / a.norm().clamp(min=1e-300))
    return math.inf if math.isnan(relative) else relative
