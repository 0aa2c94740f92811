"""Counts what the planar kernels' main loops cost in machine code, and fails past a limit.

The counts stand in for a profile where no GPU is at hand. docs/internals/cuda.md explains them.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sass import (
    Code,
    Kernel,
    count,
    innermost_loops,
    main_part,
    read_kernels,
    subroutine_calls,
    vector_loads_in_flight,
)

ARCHITECTURES = (80, 90)

# How kernels' mangled names spell their element types and KernelForm<2, int>.
BF16, FP16, FP32 = "13__nv_bfloat16", "6__half", "f"
ANY = f"({BF16}|{FP16}|{FP32})"
PLANAR = r"NS\w*?10KernelFormILi2EiE"


def sampler(dtype: str) -> str:
    return f"SampleColumnsI{dtype}{PLANAR}"


def column_backward(dtype: str) -> str:
    return f"ConvBackwardI{dtype}{PLANAR}.*ColumnSource"


def gather_forward(dtype: str) -> str:
    return f"GatherForwardI{dtype}{PLANAR}"


def fused(dtype: str, outputs: str) -> str:
    return f"FusedForwardI{dtype}Li{outputs}E"


FORWARD = (sampler(ANY), gather_forward(ANY), "DepthwiseForward")
BACKWARD = (column_backward(ANY), "ConvBackward.*DepthwiseSource", f"GatherBackwardI{ANY}{PLANAR}")
SCALAR = [f"Scalar{job}I{ANY}{PLANAR}" for job in ("Forward", "DataGradient", "WeightGradient")]
EVERY = (*FORWARD, *BACKWARD, *SCALAR, "DepthwiseWeightGradient", "FusedForward")


def loop_with_most(code: Code, *instruction: str) -> Code:
    loop = max(innermost_loops(code), key=lambda loop: count(loop, *instruction), default=[])
    if count(loop, *instruction) == 0:
        raise LookupError(f"has no loop with {'.'.join(instruction)}")
    return loop


def length_for_each(*instruction: str, each: int = 1) -> Callable[[Code], float]:
    """The length of the loop with the most of this instruction, for `each` of them."""

    def measure(code: Code) -> float:
        loop = loop_with_most(code, *instruction)
        return len(loop) * each / count(loop, *instruction)

    return measure


def loads_in_flight(code: Code) -> float:
    return vector_loads_in_flight(loop_with_most(code, "LDG", "128"))


def fused_step(code: Code) -> float:
    return len(loop_with_most(code, "HMMA"))


def slow_instructions(code: Code) -> float:
    """In the whole kernel, since the reciprocal that starts a division is moved out of its loop."""
    names = [("LD",), ("ST",), ("MUFU", "RCP"), ("LDL",), ("STL",)]
    return sum(count(code, *name) for name in names) + subroutine_calls(code)


def shuffles(code: Code) -> float:
    return count(main_part(code), "SHFL")


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    # One or more patterns for their names. Each must match, and the row shows the worst kernel.
    kernels: str | Sequence[str]
    measure: Callable[[Code], float]
    limit: float
    is_minimum: bool = False

    def worst(self, kernels: Sequence[Kernel]) -> float:
        values = []
        for pattern in [self.kernels] if isinstance(self.kernels, str) else self.kernels:
            matching = [own for own in kernels if re.search(pattern, own.name)]
            if not matching:
                raise LookupError("is not in the build")
            values += [self.measure(own.code) for own in matching]
        return min(values) if self.is_minimum else max(values)

    def holds(self, value: float) -> bool:
        return value >= self.limit if self.is_minimum else value <= self.limit


# A footprint is two vectors in shared memory, and a sample has four corners.
locating = length_for_each("STS", "128", each=2)
per_vector, per_point = length_for_each("STG", "128"), length_for_each("LDG", "128", each=4)
ROWS = (
    Row("instructions to locate a sample, convolution", sampler(ANY), locating, 110),
    Row("instructions to locate a sample, gather", gather_forward(ANY), locating, 110),
    Row("sampler: instructions for 16 bytes written, bf16", sampler(BF16), per_vector, 125),
    Row("sampler: instructions for 16 bytes written, fp32", sampler(FP32), per_vector, 70),
    Row("column backward: instructions for 16 bytes, fp32", column_backward(FP32), per_vector, 140),
    Row("shuffles for a sample's offset and mask gradients", BACKWARD, shuffles, 5),
    Row("gather forward: instructions a point, bf16", gather_forward(BF16), per_point, 115),
    Row("gather forward: instructions a point, fp32", gather_forward(FP32), per_point, 65),
    Row("16-byte loads issued before the first is used", FORWARD, loads_in_flight, 8, True),
    Row("fused: instructions for each HMMA, bf16", fused(BF16, "128"), length_for_each("HMMA"), 11),
    Row(
        "fused: instructions for each HMMA, fp16", fused(FP16, "128"), length_for_each("HMMA"), 7.5
    ),
    # With half the outputs, a step samples as much, so it gets the same length and not half.
    Row("fused, 64 outputs: instructions a step, bf16", fused(BF16, "64"), fused_step, 11 * 64),
    Row("fused, 64 outputs: instructions a step, fp16", fused(FP16, "64"), fused_step, 7.5 * 64),
    Row("generic accesses, divisions and spills", EVERY, slow_instructions, 0),
)


def judge(row: Row, kernels: Sequence[Kernel]) -> Iterator[tuple[str, bool]]:
    """A cell for each architecture, and whether it is within the limit."""
    for arch in ARCHITECTURES:
        try:
            value = row.worst([kernel for kernel in kernels if kernel.arch == arch])
        except LookupError as error:
            yield f"a kernel {error}", False
        else:
            yield f"{value:.4g}" if value % 1 == 0 else f"{value:.1f}", row.holds(value)


def report(listing: str) -> tuple[list[str], int]:
    """The lines of a Markdown table, and how many of its cells fail."""
    kernels = list(read_kernels(listing))
    table = [["count", "limit", *(f"sm_{arch}" for arch in ARCHITECTURES)]]
    table.append(["---"] * len(table[0]))
    failures = 0
    for row in ROWS:
        cells = list(judge(row, kernels))
        failures += sum(not holds for _, holds in cells)
        limit = f"at {'least' if row.is_minimum else 'most'} {row.limit:g}"
        table.append([row.title, limit, *(text + " FAILS" * (not ok) for text, ok in cells)])
    return [f"| {' | '.join(cells)} |" for cells in table], failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="libraries, objects or cubins")
    command = ["cuobjdump", "--dump-sass"]
    listings = [
        subprocess.run([*command, file], check=True, stdout=subprocess.PIPE, text=True).stdout
        for file in parser.parse_args().files
    ]
    lines, failures = report("\n".join(listings))
    print(*lines, f"{failures} counts are past their limits", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
