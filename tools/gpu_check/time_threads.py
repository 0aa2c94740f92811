"""Times the CPU kernels on ever more threads, beside the dense convolution."""

import contextlib
import os
import sys
from dataclasses import asdict

import records
from deformkit._cli.bench import machine, report
from deformkit._cli.bench.case import OURS, PASSES, Case, Settings
from deformkit._cli.bench.catalogue import CASES
from deformkit._cli.bench.conv import DENSE, ConvCase
from deformkit._cli.bench.measure import Bench, Effort, Variant
from deformkit._cli.bench.results import CaseResult

_NAMES = ("r50-c3", "edvr", "resnext", "intern-56", "encoder")


def _variants(case: Case, counts: list[int]) -> list[Variant]:
    contestants = (OURS, DENSE) if isinstance(case, ConvCase) else (OURS,)
    return [Variant(str(count), case, Settings(threads=count), contestants) for count in counts]


def _gains(result: CaseResult, timed_pass: str, who: str, counts: list[int]) -> str:
    one, *more = (result.seconds(timed_pass, who, str(count)) for count in counts)
    if not one:
        return ""
    gains = (f"{one / seconds:.1f}x" if seconds else "failed" for seconds in more)
    return " ".join([f"{who} {report.figure(1e3 * one)} ms", *gains])


def main() -> int:
    arguments = records.parser(__doc__).parse_args()
    cores = len(os.sched_getaffinity(0))
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    cases = [case for case in CASES if case.name in _NAMES]
    if arguments.rehearse:
        counts, cases = counts[:2], [case.miniature() for case in cases]
    effort, settings = Effort(1 if arguments.rehearse else 7, seconds=0.2), Settings(threads=1)
    cpu = machine.describe_device(settings)
    print(f"=> {cpu}: the time on 1 thread, and the gain on {', '.join(map(str, counts[1:]))}")
    is_right = True
    with contextlib.closing(Bench(settings, effort, lambda activity: None)) as bench:
        for case in cases:
            result = bench.measure(case, _variants(case, counts))
            records.save(arguments.timings, sweep="CPU threads", device=cpu, **asdict(result))
            for timed_pass in PASSES:
                gains = filter(None, (_gains(result, timed_pass, w, counts) for w in (OURS, DENSE)))
                print(f"=> {case.name} {timed_pass}: {'; '.join(gains)}")
            for note in report.notes([result]):
                print(note)
            is_right &= not any(m.is_our_fault for m in result.measurements)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
