"""What every kernel here does with its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deformkit._runtime.checks import check_tensor, fail, shape_text


def check_shape(op: str, name: str, tensor: Tensor, *shape: int | str) -> None:
    """A word in `shape` stands for any size."""
    found = tensor.shape
    if len(found) != len(shape) or not all(
        isinstance(size, str) or size == actual for size, actual in zip(shape, found, strict=True)
    ):
        fail(
            op,
            f"{name} must be ({', '.join(map(str, shape))}) but is {shape_text(found)}. Check the "
            "order of the arguments, and the sizes that come with them.",
        )


def check_floats(op: str, **tensors: tuple[Tensor, Sequence[int | str]]) -> None:
    """Checks for floating-point tensors of the given shapes, on one device."""
    first = next(iter(tensors))
    for name, (tensor, shape) in tensors.items():
        check_tensor(op, name, tensor, first, tensors[first][0])
        check_shape(op, name, tensor, *shape)


def widened(tensor: Tensor) -> Tensor:
    """Sixteen bits are too few for coordinates and sums, and some devices lack their kernels."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
