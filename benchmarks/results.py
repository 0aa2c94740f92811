"""What a run found. `--json` writes these records field for field."""

from dataclasses import dataclass, field

from benchmarks.contestants import OURS

MIB = 2**20


@dataclass
class Measurement:
    """One pass of one contestant. What was not measured is None."""

    contestant: str
    role: str  # "ours", "yardstick" or "peer"
    variant: str  # Empty under the run's own settings.
    timed_pass: str
    seconds: float | None = None  # The median of the turns.
    best_seconds: float | None = None
    turns: int = 0
    extra_bytes: int | None = None
    difference: float | None = None  # From our results, relative; the worst over the tensors.
    disagreement: str | None = None  # With the float64 reference.
    failure: str | None = None

    @property
    def is_our_fault(self) -> bool:
        return self.role == "ours" and bool(self.failure or self.disagreement)


@dataclass
class CaseResult:
    name: str
    group: str
    description: str
    measurements: list[Measurement] = field(default_factory=list)

    def find(
        self, timed_pass: str, contestant: str = OURS, variant: str = ""
    ) -> Measurement | None:
        key = timed_pass, contestant, variant
        return next(
            (m for m in self.measurements if (m.timed_pass, m.contestant, m.variant) == key), None
        )

    def seconds(self, timed_pass: str, contestant: str = OURS, variant: str = "") -> float | None:
        measurement = self.find(timed_pass, contestant, variant)
        return measurement.seconds if measurement else None


@dataclass
class Verdict:
    """One pass of one target."""

    what: str
    where: str
    timed_pass: str
    value: float
    unit: str
    limit: float | None
    at_most: bool
    holds: bool
    cases_measured: int
    cases_in_target: int
