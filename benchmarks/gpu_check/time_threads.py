"""Times the CPU kernels on ever more threads, beside the dense convolution."""

import contextlib
import os
import sys
from dataclasses import asdict

from benchmarks import contestants, report
from benchmarks.contestants import DENSE, OURS
from benchmarks.gpu_check import records
from benchmarks.layers import CASES, miniature
from benchmarks.measure import Bench, Variant
from benchmarks.results import CaseResult
from benchmarks.runner import Setup
from deformkit._cli.bench.cases import Case, ConvCase
from deformkit._cli.bench.cli import describe_run
from deformkit._cli.bench.timer import PASSES, Effort

_NAMES = ("r50-c3", "edvr", "resnext", "intern-56", "encoder")


def _variants(case: Case, counts: list[int]) -> list[Variant]:
    both = contestants.ours(case), contestants.yardstick(case)
    timed = both if isinstance(case, ConvCase) else both[:1]
    return [Variant(str(count), case, Setup(threads=count), timed) for count in counts]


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
        counts, cases = counts[:2], [miniature(case) for case in cases]
    effort, setup = Effort(1 if arguments.rehearse else 7, seconds=0.2), Setup(threads=1)
    cpu = describe_run(setup, [])["device"]
    print(f"=> {cpu}: the time on 1 thread, and the gain on {', '.join(map(str, counts[1:]))}")
    is_right = True
    with contextlib.closing(Bench(setup, effort)) as bench:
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
