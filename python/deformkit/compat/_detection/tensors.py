"""How every kernel here checks its tensors."""

from collections.abc import Sequence

from torch import Tensor

from deformkit._runtime.checks import check_shape, check_tensor


def check_floats(op: str, **tensors: tuple[Tensor, Sequence[int | str]]) -> None:
    """Checks for floating-point tensors of the given shapes, on one device."""
    first = next(iter(tensors))
    for name, (tensor, shape) in tensors.items():
        check_tensor(op, name, tensor, first, tensors[first][0])
        check_shape(op, name, tensor, *shape)
