"""How a kernel slides over an input, for convolution and aggregation alike."""

import dataclasses
from collections.abc import Sequence

from deformkit._runtime.checks import SIZE_LIMIT, fail, shape_text, surely

# Kernel size, stride, padding and dilation, by axis. The padding has all begins, then all ends.
Window = Sequence[Sequence[int]]


def extent_text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def option_text(values: Sequence[int]) -> str:
    return str(values[0]) if all(value == values[0] for value in values) else shape_text(values)


def output_size(input: Sequence[int], window: Window) -> list[int]:
    """This copies src/core/geometry.h, which cannot take symbolic sizes."""
    kernel, stride, padding, dilation = window
    rank = len(input)
    padded = [input[axis] + padding[axis] + padding[rank + axis] for axis in range(rank)]
    return [(padded[a] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1 for a in range(rank)]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """An input's spatial size, and a `Window` on it."""

    input: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def begins(self) -> Sequence[int]:
        return self.padding[: len(self.input)]

    @property
    def ends(self) -> Sequence[int]:
        return self.padding[len(self.input) :]

    @property
    def padded(self) -> list[int]:
        return [sum(parts) for parts in zip(self.input, self.begins, self.ends, strict=True)]

    @property
    def output(self) -> list[int]:
        return output_size(self.input, (self.kernel, self.stride, self.padding, self.dilation))

    def __str__(self) -> str:
        padding = option_text(self.begins)
        if self.begins != self.ends:
            padding += f" before and {option_text(self.ends)} after"
        return (
            f"input {extent_text(self.input)}, kernel {extent_text(self.kernel)}, stride "
            f"{option_text(self.stride)}, padding {padding}, "
            f"dilation {option_text(self.dilation)}"
        )


def check_geometry(op: str, geometry: Geometry) -> None:
    sides = [("padding", side, 0) for side in (geometry.begins, geometry.ends)]
    steps = [("stride", geometry.stride, 1), ("dilation", geometry.dilation, 1)]
    for name, values, least in (*steps, *sides):
        if min(values) < least:
            fail(op, f"{name} must be at least {least} but is {option_text(values)}.")
        if max(values) > SIZE_LIMIT:
            fail(op, f"{name} is {option_text(values)}, which is too large: the limit is 2^48.")
    if any(surely(size > SIZE_LIMIT) for size in geometry.padded):
        fail(op, f"the padded input is too large ({geometry}): the limit is 2^48.")
    if any(surely(size < 1) for size in geometry.output):
        fail(
            op,
            f"the kernel is larger than the padded input ({geometry}), so there is no output. "
            "Add padding, or use a larger input.",
        )
