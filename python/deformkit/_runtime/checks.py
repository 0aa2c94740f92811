"""The checks of single arguments, for the layers and for calls that never reach src/core.

A test on a symbolic size fails only if it fails for every value, so a shape rule adds no guard to
a compiled or exported program. The kernel checks the real sizes when it runs.
"""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, NoReturn

import torch
from torch import Tensor

from deformkit._runtime.internals import is_tracing, storage_owner
from deformkit._torch_version import is_compiling, is_dynamo_compiling, statically_known_true

SIZE_LIMIT = 2**48
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. The message names it, what was expected, what came and the likely cause.

    It is a `ValueError` and a `RuntimeError`, as code written for other libraries catches one or
    the other. Scripted, compiled and exported programs raise PyTorch's own types.

    Examples:
        >>> try:
        ...     DeformConv2d(5, 6, 3, groups=2)
        ... except ArgumentError as error:
        ...     print(error)
        DeformConv2d: in_channels must be divisible by groups, but 2 does not divide 5.
    """


def fail(op: str, message: str) -> NoReturn:
    raise ArgumentError(f"{op}: {message}")


def surely(condition: Any) -> bool:
    """Whether a condition on sizes holds for every value of its symbols."""
    return condition if isinstance(condition, bool) else statically_known_true(condition)


def plain_sizes(sizes: Sequence[int]) -> list[int]:
    """Under torch.jit.trace sizes are tensors, and comparing those draws a warning."""
    return [index(size) for size in sizes] if is_tracing() else list(sizes)


def sizes_are_comparable() -> bool:
    """False under the two tracers that would warn of a layer's checks, or record them."""
    return not (is_tracing() or is_dynamo_compiling())


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape_text(sizes: Sequence[int]) -> str:
    return f"({', '.join(map(str, sizes))})"


def check_count(layer: str, name: str, value: int) -> None:
    if not hasattr(value, "__index__") or value < 1:
        fail(layer, f"{name} must be an integer of at least 1 but is {value!r}.")


def check_divides(layer: str, name: str, groups: int, channels_name: str, channels: int) -> None:
    check_count(layer, name, groups)
    check_count(layer, channels_name, channels)
    if channels % groups != 0:
        fail(
            layer,
            f"{channels_name} must be divisible by {name}, "
            f"but {groups} does not divide {channels}.",
        )


def check_length(op: str, name: str, values: Sequence[int], expected: int, meaning: str) -> None:
    if len(values) != expected:
        fail(op, f"{name} must have {expected} values ({meaning}) but has {len(values)}.")


def check_tensor(op: str, name: str, tensor: object, first_name: str, first: Tensor) -> None:
    """Checks for a dense floating-point tensor on the device of the operator's first."""
    check_floating(op, name, check_dense(op, name, tensor, first_name, first))


def check_dense(op: str, name: str, tensor: object, first_name: str, first: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, torch.fx.Proxy):
            fail(
                op,
                f"{name} is a proxy of torch.fx, which cannot trace into this layer. Make it a "
                "leaf module. For prepare_fx, name its class in "
                "PrepareCustomConfig().set_non_traceable_module_classes([...]).",
            )
        found = "None" if tensor is None else f"of type {type(tensor).__name__}"
        fail(op, f"{name} must be a tensor but is {found}. Check the order of the arguments.")
    if tensor.layout != torch.strided or tensor.is_nested:
        found = "nested" if tensor.is_nested else str(tensor.layout)
        fail(op, f"{name} must be a dense tensor but is {found}. Convert it to one first.")
    if tensor.device != first.device:
        fail(
            op,
            f"{name} is on {tensor.device} but {first_name} is on {first.device}, and they must be "
            f"on one device. Move it with .to({first_name}.device).",
        )
    check_storage(op, name, tensor)
    return tensor


def check_floating(op: str, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        fail(
            op,
            f"{name} must be float32, float64, float16 or bfloat16 but is {dtype_name(tensor)}. "
            "Convert it with .float().",
        )


def check_storage(op: str, name: str, tensor: Tensor) -> None:
    """PyTorch's own operators crash on a tensor whose memory was freed, so none may get one."""
    owner = None if is_compiling() or is_tracing() else storage_owner(tensor)
    if owner is not None and not owner.is_nested:
        check_reach(op, name, owner)


def check_reach(op: str, name: str, owner: Tensor) -> None:
    """`check_storage` for a tensor that is known to have a storage of its own."""
    if owner.numel() == 0:
        return
    steps = zip(owner.shape, owner.stride(), strict=True)
    last = owner.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    available = owner.untyped_storage().nbytes()
    if last >= available // owner.element_size():
        fail(
            op,
            f"{name} reaches element {last} of a storage that has only {available} bytes. Its "
            "memory was probably freed, as FSDP does to parameters between their uses.",
        )


def check_rank(op: str, name: str, tensor: Tensor, rank: int, layout: str) -> None:
    if tensor.dim() != rank:
        lacks_batch = tensor.dim() == rank - 1 and layout.startswith("(batch")
        cause = (
            "A single sample needs a batch axis: use unsqueeze(0)."
            if lacks_batch
            else "Check the order of the arguments."
        )
        fail(
            op,
            f"{name} must have {rank} dimension{'' if rank == 1 else 's'} {layout} but has "
            f"{tensor.dim()}: its shape is {shape_text(tensor.shape)}. {cause}",
        )
    check_size(op, f"{name} has", tensor.shape)


def check_size(op: str, subject: str, sizes: Sequence[int]) -> None:
    if math.prod(max(size, 1) for size in sizes if isinstance(size, int)) > SIZE_LIMIT:
        limit = "the limit is 2^48 elements"
        fail(op, f"{subject} shape {shape_text(sizes)}, which is too large: {limit}.")


def _has_shape(tensor: Tensor, shape: Sequence[Any]) -> bool:
    pairs = zip(shape, tensor.shape, strict=False)
    differs = any(not isinstance(size, str) and surely(size != found) for size, found in pairs)
    return tensor.dim() == len(shape) and not differs


def check_shape(op: str, name: str, tensor: Tensor, *shape: Any) -> None:
    """A word in `shape` stands for any size."""
    if not _has_shape(tensor, shape):
        fail(
            op,
            f"{name} must be {shape_text(shape)} but is {shape_text(tensor.shape)}. Check the "
            "order of the arguments, and the sizes that come with them.",
        )


def check_floats(op: str, **tensors: tuple[Tensor, Sequence[int | str]]) -> None:
    """Checks for floating-point tensors of the given shapes, on one device."""
    first = next(iter(tensors))
    for name, (tensor, shape) in tensors.items():
        check_tensor(op, name, tensor, first, tensors[first][0])
        check_shape(op, name, tensor, *shape)


def check_channels_last(
    layer: str, name: str, tensor: Tensor, axes: Sequence[str], channels: int
) -> None:
    """`axes` names those before the channels."""
    if tensor.dim() != len(axes) + 1 or surely(plain_sizes(tensor.shape[-1:])[0] != channels):
        fail(
            layer,
            f"{name} must be ({', '.join(axes)}, {channels}) but is {shape_text(tensor.shape)}. "
            "The channels come last.",
        )


def check_not_empty(op: str, name: str, sizes: Sequence[int], first_axis: int) -> None:
    if any(surely(size == 0) for size in sizes[first_axis:]):
        fail(
            op,
            f"{name} has shape {shape_text(sizes)}, but only the batch may be empty. "
            "A slice or an earlier layer probably left nothing.",
        )


def check_grad_output(op: str, gradient: Tensor, sizes: Sequence[int], first: Tensor) -> None:
    check_tensor(op, "grad_output", gradient, "input", first)
    if not _has_shape(gradient, sizes):
        fail(
            op,
            f"grad_output has shape {shape_text(gradient.shape)} but must have the shape of the "
            f"output, {shape_text(sizes)}. It probably belongs to another call.",
        )
    if gradient.dtype != first.dtype:
        fail(
            op,
            f"grad_output is {dtype_name(gradient)} but must have the dtype of the output, "
            f"{dtype_name(first)}.",
        )
