"""Calculates the CUDA kernels' bytes and arithmetic, beside the column-buffer method's.

It prints Markdown for the benchmark's layers: bfloat16, contiguous, batch 8, planned for an H100.
Each kernel is taken to read and write each of its tensors once, and to find nothing in a cache.
"""

import argparse
import json
import math
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from deformkit._cli.bench.catalogue import CASES, DEFAULT_GROUPS
from deformkit._cli.bench.conv import ConvCase

BATCH = 8
ELEMENT_BYTES = 2
BLEND_FLOPS = 8  # Four corners, each a multiplication and an addition.

Plan = dict[str, int]


@dataclass(frozen=True)
class Cost:
    forward_bytes: int
    backward_bytes: int
    forward_scratch: int
    backward_scratch: int
    blend_flops: int
    positions: int


class Sizes:
    """A layer's tensors in bytes, and its samples for each channel."""

    def __init__(self, layer: ConvCase) -> None:
        pixels, taps = layer.batch * math.prod(layer.output_size), layer.kernel**2
        self.samples = pixels * taps
        self.input = layer.batch * layer.in_channels * math.prod(layer.size) * ELEMENT_BYTES
        self.output = pixels * layer.out_channels * ELEMENT_BYTES
        self.offset_and_mask = 3 * layer.offset_groups * self.samples * ELEMENT_BYTES
        weights = layer.out_channels * layer.in_channels // layer.groups * taps
        self.weight = weights * ELEMENT_BYTES
        self.product_flops = 2 * pixels * weights


def column_buffer_cost(layer: ConvCase) -> Cost:
    """The method at its best: it never clears the buffer or transposes a tensor."""
    size = Sizes(layer)
    values = size.samples * layer.in_channels
    buffer = values * ELEMENT_BYTES
    sampling = size.input + size.offset_and_mask + buffer
    product = buffer + size.weight + size.output
    offset_gradient = buffer + size.input + 2 * size.offset_and_mask
    input_gradient = buffer + size.offset_and_mask + 3 * size.input  # Cleared, read and written.
    backward = product + offset_gradient + input_gradient + sampling + product + size.output
    return Cost(sampling + product, backward, buffer, buffer, BLEND_FLOPS * values, values)


def fused_cost(layer: ConvCase, forward: Plan, backward: Plan) -> Cost:
    size = Sizes(layer)

    def passes(plan: Plan) -> int:
        return math.ceil(layer.batch / plan["pass_images"])

    def whole_batch(plan: Plan, region: str) -> int:
        return plan[region] // plan["pass_images"] * layer.batch

    def read_by(kernels: int, original: int, packed: int) -> int:
        """Packing, if there is any, and then each kernel's reading."""
        return original + (1 + kernels) * packed if packed else kernels * original

    forward_bytes = (
        read_by(1, size.input, whole_batch(forward, "packed_input"))
        + read_by(passes(forward), size.weight, forward["packed_weight"])
        + size.offset_and_mask
        + size.output
    )
    # Sums are cleared, read and written by each launch that adds to them, and read at the end.
    backward_bytes = (
        read_by(2, size.input, whole_batch(backward, "packed_input"))
        + read_by(2, size.output, whole_batch(backward, "packed_grad_output"))
        + read_by(passes(backward), size.weight, backward["packed_weight"])
        + 3 * size.offset_and_mask
        + (4 * whole_batch(backward, "input_sums") + size.input)
        + ((2 + 2 * passes(backward)) * backward["weight_sums"] + size.weight)
        + size.output  # For the bias.
    )
    if forward["direct"]:
        repeats, sharing = 1, forward["segment"] * forward["bundle_groups"]
        sharing = math.gcd(sharing, layer.in_channels // layer.offset_groups)
    else:  # Each tile of output channels samples for itself.
        repeats = math.ceil(layer.out_channels // layer.groups / forward["columns"])
        sharing = forward["segment"]
    values = repeats * size.samples * layer.in_channels
    scratch = forward["workspace"], backward["workspace"]
    return Cost(forward_bytes, backward_bytes, *scratch, BLEND_FLOPS * values, values // sharing)


def plans(planner: Path, layer: ConvCase) -> list[Plan]:
    numbers = [layer.batch, layer.in_channels, layer.out_channels, layer.groups]
    numbers.append(layer.offset_groups)
    for lengths in zip(layer.size, layer.output_size, strict=True):
        numbers += [*lengths, layer.kernel]
    output = subprocess.check_output([planner], input=" ".join(map(str, numbers)), text=True)
    return [json.loads(line) for line in output.splitlines()]


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def table_row(planner: Path, layer: ConvCase) -> list[str]:
    costs = fused_cost(layer, *plans(planner, layer)), column_buffer_cost(layer)

    def pair(field: str, unit: float) -> str:
        return " / ".join(figure(getattr(cost, field) / unit) for cost in costs)

    memory = ("forward_bytes", "backward_bytes", "forward_scratch", "backward_scratch")
    arithmetic = [figure(Sizes(layer).product_flops / 1e9), pair("blend_flops", 1e9)]
    return [layer.name, *(pair(name, 1e6) for name in memory), *arithmetic, pair("positions", 1e6)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "build/editable/tests/cuda/deformkit_cuda_plan"
    parser.add_argument("planner", nargs="?", type=Path, default=default)
    planner = parser.parse_args().planner
    if not planner.is_file():
        parser.error(f"{planner} does not exist: `make test-cpp` builds it")
    header = ["layer", "forward MB", "backward MB", "forward scratch MB", "backward scratch MB"]
    header += ["product GFLOP", "blending GFLOP", "million positions"]
    layers = [c for c in CASES if isinstance(c, ConvCase) and c.group in DEFAULT_GROUPS]
    rows = [table_row(planner, replace(layer, batch=BATCH)) for layer in layers]
    for row in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
