"""Time and weigh the operators beside a dense convolution and every installed peer.

The peers are torchvision, ONNX Runtime, OpenVINO and mmcv. Contestants take short turns, and a
time is the median turn's. The exit status is 1 if deformkit fails or gives wrong results.

examples:
  python -m benchmarks                          the layers of published networks
  python -m benchmarks --targets many --quick   the targets of one class, without peers
  python -m benchmarks --sweep 300              random layers, and the worst of them
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from benchmarks import report, sweep, targets, variants
from benchmarks.layers import CASES
from benchmarks.measure import Bench, Variant
from benchmarks.results import CaseResult, Verdict
from benchmarks.runner import Setup
from benchmarks.table import as_text
from deformkit import FallbackWarning
from deformkit._cli.bench import flags, timer
from deformkit._cli.bench.cli import describe_run, heading
from deformkit.compat._patches.start_up import SUSPENDED

# Calls of microseconds vary most from turn to turn, and they get all of these turns.
_SWEEP = timer.Effort(turns=15, seconds=0.01)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flags.add_arguments(parser, CASES)
    add = parser.add_argument_group("targets and sweeps").add_argument
    add("--targets", action="store_true", help="add the runs that the CPU targets need")
    add("--sweep", type=flags.count, metavar="N", help="time N random layers instead")
    add("--seed", type=int, metavar="N", help="of the sweep (default: 0)")
    return parser


def _sweep_runs(arguments: argparse.Namespace, setup: Setup) -> list[list[Variant]]:
    fixed = (arguments.names, flags.own_layer(arguments), arguments.batch, arguments.targets)
    if any(fixed) or setup != Setup(setup.device, threads=setup.threads):
        arguments.refuse(
            "--sweep draws its own layers, dtypes and memory formats: "
            "leave out the names and flags for those"
        )
    drawn = sweep.layers(arguments.sweep, arguments.seed or 0, setup)
    return [[variants.plain(*layer, peers=not arguments.quick, weighed=False)] for layer in drawn]


def _runs(arguments: argparse.Namespace, setup: Setup) -> list[list[Variant]]:
    """For each case, the ways in which it is run. The first is the plain one."""
    in_full = not arguments.quick
    if arguments.sweep:
        return _sweep_runs(arguments, setup)
    if arguments.seed is not None:
        arguments.refuse("--seed needs --sweep")
    if not arguments.targets:
        cases = flags.cases(arguments)
        return [[variants.plain(case, setup, peers=in_full, weighed=in_full)] for case in cases]
    if setup != Setup() or arguments.batch or arguments.input:
        arguments.refuse("--targets fixes the settings and the layers: leave out those flags")
    groups = [case.group for case in CASES if in_full or case.group != "large"]
    cases = flags.cases(arguments, groups)
    return [variants.for_targets(case, setup, quick=not in_full) for case in cases]


def _measure(
    runs: list[list[Variant]], setup: Setup, arguments: argparse.Namespace
) -> Iterator[CaseResult]:
    effort = _SWEEP if arguments.sweep else timer.QUICK if arguments.quick else timer.FULL
    start = time.monotonic()
    with contextlib.closing(Bench(setup, effort)) as bench:
        for number, ways in enumerate(runs, 1):
            plain = ways[0]
            progress = f"[{number}/{len(runs)}, {time.monotonic() - start:.0f} s]"
            print(progress, plain.case.name, end=": ", file=sys.stderr, flush=True)
            result = bench.measure(plain.case, ways)
            if arguments.sweep:
                layout = " channels-last" if plain.setup.channels_last else ""
                result.description += f" {plain.setup.dtype}{layout}"
            print(report.one_line(result), file=sys.stderr, flush=True)
            yield result


def _document(results: list[CaseResult], setup: Setup, verdicts: list[Verdict]) -> dict[str, Any]:
    peers = dict.fromkeys(m.contestant for r in results for m in r.measurements if m.role == "peer")
    return describe_run(setup, peers) | {
        "cases": [asdict(result) for result in results],
        "targets": [asdict(verdict) for verdict in verdicts],
        "notes": list(report.notes(results)),
    }


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    # In an enabled environment the peers would otherwise run our kernels.
    os.environ[SUSPENDED] = "1"
    setup = Setup(**asdict(flags.settings(arguments)))
    if arguments.targets and not arguments.threads:
        setup = replace(setup, threads=Setup.threads)
    runs, json_file = _runs(arguments, setup), flags.json_file(arguments)
    has_targets = setup == Setup() and not arguments.batch
    results = []
    try:
        for result in _measure(runs, setup, arguments):
            results.append(result)
            verdicts = list(targets.judge(results)) if has_targets else []
            document = _document(results, setup, verdicts)
            if json_file:  # After each case, so that a run that is cut off leaves its results.
                json_file.write_text(json.dumps(document, indent=1) + "\n")
    except (FallbackWarning, RuntimeError, MemoryError) as error:
        sys.exit(f"\nThe benchmark stopped: {error}")

    if arguments.json == "-":
        print(json.dumps(document, indent=1))
    else:
        tables = sweep.tables(results) if arguments.sweep else report.tables(results, verdicts)
        print(heading(document), *map(as_text, tables), "\n".join(document["notes"]), sep="\n\n")
    return int(any(m.is_our_fault for result in results for m in result.measurements))


if __name__ == "__main__":
    sys.exit(main())
