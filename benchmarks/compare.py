"""Time the installed build beside an earlier one, in turns, each in a process of its own.

  python -m benchmarks.compare build/before --save    keep a copy of the installed build
  python -m benchmarks.compare build/before one many  after a change and `make install`

FOLDER may be any folder with a built `deformkit` in it, such as an unpacked wheel. The exit status
is 1 if either build fails or gives wrong results.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from benchmarks import builds, contestants, report
from benchmarks.contestants import OURS
from benchmarks.layers import CASES
from benchmarks.measure import Bench, Variant
from benchmarks.results import CaseResult
from benchmarks.runner import Setup
from benchmarks.table import Table, as_text
from deformkit._cli.bench import flags, timer
from deformkit._cli.bench.cli import describe_run, heading
from deformkit._cli.bench.timer import PASSES

BEFORE = "before"
# A change of a few percent needs more turns than a ratio between libraries does.
_EFFORT = timer.Effort(turns=30, seconds=1.5)


def _time_table(results: Sequence[CaseResult], timed_pass: str) -> Table:
    rows = []
    for group, members in groupby(results, lambda result: result.group):
        ratios = []
        for result in members:
            now, before = result.find(timed_pass), result.find(timed_pass, OURS, BEFORE)
            if not (now and now.seconds and before and before.seconds):
                rows.append([result.name, "failed", "", "", "", ""])
                continue
            assert now.best_seconds and before.best_seconds
            ratios.append(now.seconds / before.seconds)
            times = (report.figure(1e3 * seconds) for seconds in (before.seconds, now.seconds))
            changes = (f"{r:.3f}x" for r in (ratios[-1], now.best_seconds / before.best_seconds))
            difference = "nan" if before.difference is None else f"{before.difference:.1g}"
            rows.append([result.name, *times, *changes, difference])
        if len(ratios) > 1:
            mean = f"{statistics.geometric_mean(ratios):.3f}x"
            rows.append([f"mean of {group}", "", "", mean, "", ""])
    header = ["layer", "before", "now", "now / before", "by best turns", "results differ by"]
    return Table(f"{timed_pass.capitalize()}, in ms", header, rows, text_columns=1)


def tables(results: Sequence[CaseResult]) -> Iterator[Table]:
    yield from (_time_table(results, timed_pass) for timed_pass in PASSES)
    yield from report.memory_tables(results)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the earlier build")
    flags.add_arguments(parser, CASES)
    parser.add_argument("--save", action="store_true", help="copy the installed build to FOLDER")
    parser.add_argument("--memory", action="store_true", help="weigh both builds too")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    folder = arguments.folder.resolve()
    if arguments.save:
        if (folder / "deformkit").exists():
            parser.error(f"{folder} holds a build already: remove it, or name another folder")
        builds.save(folder)
        return 0
    if not (folder / "deformkit/__init__.py").exists():
        parser.error(f"{folder} holds no build of deformkit: --save writes one")
    settings = flags.settings(arguments)
    cases, json_file = flags.cases(arguments), flags.json_file(arguments)
    setup, results = Setup(**asdict(settings)), []
    bench = Bench(setup, timer.QUICK if arguments.quick else _EFFORT)
    with tempfile.TemporaryDirectory() as present, contextlib.closing(bench):
        builds.save(Path(present))  # So that both sides are loaded and run alike.
        for case in cases:
            print(case.name, file=sys.stderr, flush=True)
            ours = (contestants.ours(case),)
            sides = [
                Variant(name, case, replace(setup, build=build), ours, weighed=arguments.memory)
                for name, build in (("", present), (BEFORE, str(folder)))
            ]
            results.append(bench.measure(case, sides))
    run = describe_run(settings, []) | {"cases": [asdict(result) for result in results]}
    if json_file:
        json_file.write_text(json.dumps(run, indent=1) + "\n")
    if arguments.json == "-":
        print(json.dumps(run, indent=1))
    else:
        print(heading(run), *map(as_text, tables(results)), *report.notes(results), sep="\n\n")
    return int(any(m.is_our_fault for result in results for m in result.measurements))


if __name__ == "__main__":
    sys.exit(main())
