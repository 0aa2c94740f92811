"""Lays results out as tables, for the terminal and for the docs."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from benchmarks.contestants import OURS
from benchmarks.results import MIB, CaseResult, Measurement, Verdict
from benchmarks.table import Table
from deformkit._cli.bench.timer import FORWARD, PASSES

# On a quiet machine the median turn is within a few percent of the best.
_BUSY_SPREAD = 1.15


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    decimals = next(
        (i for i, least in enumerate((99.95, 9.995, 0.9995, 0.09995)) if value >= least), 4
    )
    return f"{value:.{decimals}f}"


def ratio(value: float) -> str:
    return f"{value:.2f}x" if value < 10 else f"{figure(value)}x"


def one_line(result: CaseResult) -> str:
    """The plain run's times, for a log that may be cut off before the tables."""
    names = dict.fromkeys(m.contestant for m in result.measurements if m.seconds and not m.variant)
    return ", ".join(f"{name} {_both_passes(result, name, '', _milliseconds)} ms" for name in names)


def _milliseconds(measurement: Measurement) -> str | None:
    return figure(1e3 * measurement.seconds) if measurement.seconds else None


def _by_yardstick(results: Sequence[CaseResult]) -> Iterator[tuple[str, list[CaseResult]]]:
    def yardstick(result: CaseResult) -> str:
        return next((m.contestant for m in result.measurements if m.role == "yardstick"), "")

    for name, run in groupby(results, yardstick):
        if name:
            yield name, list(run)


def _plain(results: Sequence[CaseResult], timed_pass: str) -> list[Measurement]:
    return [
        m for r in results for m in r.measurements if m.timed_pass == timed_pass and not m.variant
    ]


def _time_table(results: list[CaseResult], yardstick: str, timed_pass: str) -> Table:
    """Beside a dense convolution we want to be as fast; beside the rest, faster."""
    measurements = _plain(results, timed_pass)
    peers = list(dict.fromkeys(m.contestant for m in measurements if m.role == "peer"))
    rival = any(m.contestant == yardstick and m.difference is not None for m in measurements)
    rows = []
    for result in results:
        ours, other = result.find(timed_pass), result.find(timed_pass, yardstick)
        assert ours and ours.seconds and ours.best_seconds
        assert other and other.seconds and other.best_seconds
        ratios = [ours.seconds / other.seconds, ours.best_seconds / other.best_seconds]
        rows.append(
            [
                result.name,
                result.description,
                figure(1e3 * ours.seconds),
                figure(1e3 * other.seconds),
            ]
            + [ratio(1 / own if rival else own) for own in ratios[: 1 if peers else 2]]
            + [_peer_cell(result.find(timed_pass, peer), ours.seconds) for peer in peers]
        )
    header = ["layer", "size", OURS, yardstick, "speed-up" if rival else f"ours / {yardstick}"]
    title = f"{timed_pass.capitalize()}, in ms" + (" (and as a multiple of ours)" if peers else "")
    return Table(title, header + (peers or ["by best turns"]), rows, text_columns=2)


def _peer_cell(peer: Measurement | None, our_seconds: float) -> str:
    if peer is None:
        return ""
    if peer.seconds is None:
        return "failed"
    cell = f"{figure(1e3 * peer.seconds)} ({ratio(peer.seconds / our_seconds)})"
    return f"differs: {cell}" if peer.disagreement else cell


def _both_passes(
    result: CaseResult, contestant: str, variant: str, cell: Callable[[Measurement], str | None]
) -> str:
    found = (result.find(timed_pass, contestant, variant) for timed_pass in PASSES)
    return " / ".join(filter(None, (cell(measurement) for measurement in found if measurement)))


def _grid(
    title: str,
    results: Sequence[CaseResult],
    wanted: Callable[[Measurement], bool],
    cell: Callable[[Measurement], str | None],
) -> Iterator[Table]:
    """A column for each contestant and variant that is wanted, with both passes in a cell."""
    results = [result for result in results if any(map(wanted, result.measurements))]
    columns = list(
        dict.fromkeys(
            (m.contestant, m.variant) for r in results for m in r.measurements if wanted(m)
        )
    )
    header = [f"{who}, {how}" if how and who != OURS else how or who for who, how in columns]
    rows = [[r.name] + [_both_passes(r, *column, cell) for column in columns] for r in results]
    if rows:
        yield Table(f"{title}: {' / '.join(PASSES)}", ["layer", *header], rows, text_columns=1)


def _verdict_cell(verdict: Verdict) -> str:
    value = ratio(verdict.value) if verdict.unit == "x" else figure(verdict.value) + verdict.unit
    if verdict.limit is None:
        return value
    bound = f"{'at most' if verdict.at_most else 'at least'} {verdict.limit:g}"
    return f"{value} ({bound}) {'holds' if verdict.holds else 'MISSED'}"


def _target_table(verdicts: Sequence[Verdict]) -> Table:
    rows: list[list[str]] = []
    for verdict in verdicts:
        where = verdict.where
        if verdict.cases_measured < verdict.cases_in_target:
            where += f" ({verdict.cases_measured} of {verdict.cases_in_target})"
        if verdict.timed_pass == FORWARD or not rows or rows[-1][:2] != [verdict.what, where]:
            rows.append([verdict.what, where, "", ""])
        rows[-1][2 + PASSES.index(verdict.timed_pass)] = _verdict_cell(verdict)
    return Table("Targets (means are geometric)", ["what", "where", *PASSES], rows, text_columns=4)


def memory_tables(results: Sequence[CaseResult]) -> Iterator[Table]:
    return _grid(
        "Peak memory beyond arguments and results, in MiB",
        results,
        lambda m: m.extra_bytes is not None,
        lambda m: None if m.extra_bytes is None else f"{m.extra_bytes / MIB:.1f}",
    )


def tables(results: Sequence[CaseResult], verdicts: Sequence[Verdict]) -> Iterator[Table]:
    for yardstick, run in _by_yardstick(results):
        for timed_pass in PASSES:
            if run[0].find(timed_pass, yardstick):
                yield _time_table(run, yardstick, timed_pass)
    yield from _grid(
        "Under other settings, in ms",
        results,
        lambda m: bool(m.variant and m.seconds),
        _milliseconds,
    )
    yield from memory_tables(results)
    if verdicts:
        yield _target_table(verdicts)


def notes(results: Sequence[CaseResult]) -> Iterator[str]:
    measured = [(result.name, m) for result in results for m in result.measurements]
    problems: dict[str, dict[str, None]] = {}
    for name, m in measured:
        if problem := m.failure or m.disagreement:
            who = f"{m.contestant} ({m.variant})" if m.variant else m.contestant
            problems.setdefault(f"{who}: {problem}", {})[name] = None
    for problem, names in problems.items():
        yield f"{problem} [{', '.join(names)}]"

    agreeing = [m for _, m in measured if m.difference is not None and not m.disagreement]
    if others := dict.fromkeys(m.contestant for m in agreeing if m.contestant != OURS):
        worst = max(m.difference or 0 for m in agreeing)
        which = "Other results" if any(m.disagreement for _, m in measured) else "Results"
        yield f"{which} agree with those of {', '.join(others)} to {worst:.1g}, relative."

    spreads = [
        m.seconds / m.best_seconds
        for _, m in measured
        if m.seconds and m.best_seconds and m.turns > 1
    ]
    if spreads and (spread := statistics.median(spreads)) > _BUSY_SPREAD:
        yield f"The machine seems busy: a typical turn took {spread:.2f}x the best one's time."
