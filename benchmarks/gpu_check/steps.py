"""Runs commands against a time limit, and passes on each line of theirs as it arrives."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TextIO

# An interrupted step has this long to print what it has, before it is killed.
_GRACE_SECONDS = 8
# The lines that the summary repeats: our own tools', pytest's count and compute-sanitizer's.
_HEADLINE = re.compile(r"^=> | (passed|failed|skipped)\b.* in [\d.]+s|^=+ \w+ SUMMARY")
_PASSED, _NOT_RUN, _LATE = "passed", "NOT RUN", "FAILED: out of time"
_NO_TIME_LEFT = "left for a second run"


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side."""

    steps: Sequence[Step]
    # Its part of the time that is left, against the shares of the later stages that are no extras.
    share: float = 1
    # If it fails, no later stage runs. So it may take all the time.
    is_required: bool = False
    # It gets only the time that the others leave, and to run out of that is no failure.
    is_extra: bool = False


@dataclass
class _Outcome:
    name: str
    verdict: str = _NOT_RUN
    seconds: float = 0
    lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.name:<12} {self.seconds:4.0f} s  {self.verdict}"

    @property
    def has_failed(self) -> bool:
        return self.verdict not in (_PASSED, _NO_TIME_LEFT)

    @property
    def saw_fault(self) -> bool:
        return any(line.startswith(("=> FAILED", "=> WRONG")) for line in self.lines)

    def digest(self) -> str:
        """Its headlines, and the end of a failure. It is short, for logs that keep only a tail."""
        headlines = [line[:500] for line in self.lines if _HEADLINE.search(line)]
        others = [line[:200] for line in self.lines if line and not _HEADLINE.search(line)]
        ending = "\n".join(others)[-600 if headlines else -2500 :] * self.has_failed
        return "\n".join(filter(None, ["\n".join(headlines)[:2500], ending]))


class Report:
    """The terminal and a file, neither of which holds anything back."""

    def __init__(self, file: TextIO, start: float) -> None:
        self._file = file
        self._start = start
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def write(self, text: str) -> None:
        with self._lock:
            print(text, file=self._file, flush=True)
            print(text, flush=True)


class _Running:
    """A step in a process group of its own, so that its children end with it."""

    def __init__(self, step: Step, outcome: _Outcome, report: Report, *, labelled: bool) -> None:
        self._outcome, self._report, self._began = outcome, report, report.seconds
        self._label = f"{step.name}| " if labelled else ""
        self._is_late = False
        # Through `env`, a missing program fails its step like any other fault.
        self._process = subprocess.Popen(
            [
                "env",
                *(f"{name}={value}" for name, value in step.environment.items()),
                *step.command,
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._pass_on_lines, daemon=True)
        self._relay.start()

    def _pass_on_lines(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._outcome.lines.append(line.rstrip())
                self._report.write(self._label + line.rstrip())

    def send(self, ending: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, ending)

    def has_ended(self, deadline: float) -> bool:
        """It interrupts the step at the deadline, and gives the verdict once the step has ended."""
        now = self._report.seconds
        status = self._process.poll()
        if status is None and now < deadline + _GRACE_SECONDS:
            if now >= deadline and not self._is_late:
                self._is_late = True
                self.send(signal.SIGINT)
            return False
        self.send(signal.SIGKILL)
        self._relay.join(timeout=1)
        self._outcome.seconds = now - self._began
        if self._is_late or status is None:
            self._outcome.verdict = _LATE
        else:
            self._outcome.verdict = f"FAILED with status {status}" if status else _PASSED
        self._report.write(f"==== {self._outcome}")
        return True


def _run_stage(
    stage: Stage, deadline: float, outcomes: dict[str, _Outcome], report: Report
) -> None:
    report.write(f"\n==== [{report.seconds:.0f} s] {', '.join(s.name for s in stage.steps)}")
    running = []
    try:
        for step in stage.steps:
            labelled = len(stage.steps) > 1
            running.append(_Running(step, outcomes[step.name], report, labelled=labelled))
        while running := [step for step in running if not step.has_ended(deadline)]:
            time.sleep(0.1)
    finally:
        for unfinished in running:
            unfinished.send(signal.SIGKILL)


def run_stages(stages: Sequence[Stage], time_limit: float, report: Report) -> bool:
    """Ends with a summary, and says whether no step failed."""
    outcomes = {step.name: _Outcome(step.name) for stage in stages for step in stage.steps}
    last_moment = time_limit - _GRACE_SECONDS - 2
    for index, stage in enumerate(stages):
        time_left = last_moment - report.seconds
        later = (
            0 if stage.is_required else sum(s.share for s in stages[index + 1 :] if not s.is_extra)
        )
        if time_left > 0:
            deadline = report.seconds + time_left * stage.share / (stage.share + later)
            _run_stage(stage, deadline, outcomes, report)
        for outcome in (outcomes[step.name] for step in stage.steps):
            if stage.is_extra and outcome.verdict in (_LATE, _NOT_RUN) and not outcome.saw_fault:
                outcome.verdict = _NO_TIME_LEFT
        if stage.is_required and any(outcomes[s.name].verdict != _PASSED for s in stage.steps):
            break

    report.write("\n==== Summary")
    for outcome in outcomes.values():
        if digest := outcome.digest():
            report.write(f"-- {outcome.name}\n{digest}")
    report.write("\n".join(["", *map(str, outcomes.values())]))
    return not any(outcome.has_failed for outcome in outcomes.values())
