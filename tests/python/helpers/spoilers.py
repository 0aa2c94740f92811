"""Ways to spoil one argument of a call. Some leave it valid, and the call must then be right."""

import math

import torch

OTHER_DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
OTHER_DTYPES += [torch.complex64, torch.float8_e4m3fn]
ODD_NUMBERS = [0, -1, 2, 3, 2**31, 2**32 + 1, 2**48, 2**63 - 1, -(2**63), 2**64, 1.5, math.nan]


def _resized(axis, change):
    def spoil(tensor):
        if axis >= tensor.dim():
            return tensor
        size = tensor.shape[axis]
        places = torch.arange(change(size) if size else 0, device=tensor.device)
        return tensor.index_select(axis, places % max(size, 1))

    return spoil


def _misaligned(tensor):
    if not tensor.is_cpu or tensor.numel() == 0:
        return tensor
    data = bytearray(1) + tensor.flatten().clone().view(torch.uint8).numpy().tobytes()
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


def freed(tensor, start):
    """As FSDP leaves a parameter between its uses."""
    flat = tensor.new_zeros(start + tensor.numel())
    view = flat[start:].view(tensor.shape)
    flat.untyped_storage().resize_(0)
    return view


def _backwards(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


SIZE_CHANGES = {
    "empty": lambda size: 0,
    "one": lambda size: 1,
    "shorter": lambda size: size - 1,
    "longer": lambda size: size + 1,
    "halved": lambda size: size // 2,
    "doubled": lambda size: 2 * size,
}
# These give an ordinary tensor, which can be spoilt again.
TENSOR_SPOILERS = {
    **{
        f"axis {axis} {name}": _resized(axis, change)
        for axis in range(6)
        for name, change in SIZE_CHANGES.items()
    },
    **{str(dtype): lambda tensor, dtype=dtype: tensor.to(dtype) for dtype in OTHER_DTYPES},
    "an axis more": lambda tensor: tensor[None],
    "twenty axes more": lambda tensor: tensor[(None,) * 20],
    "flat": torch.flatten,
    "scalar": lambda tensor: tensor.new_ones(()),
    "transposed": lambda tensor: tensor.transpose(0, -1),
    "channels moved last": lambda tensor: tensor.movedim(min(1, tensor.dim() - 1), -1),
    "strides reversed": _backwards,
    "expanded": lambda tensor: tensor.new_ones(()).expand(tensor.shape),
}
LAST_TENSOR_SPOILERS = {
    "past the size limit": lambda tensor: tensor.new_ones(()).expand(*tensor.shape[:-1], 2**49),
    "another device": lambda tensor: tensor.to("meta" if tensor.is_cpu else "cpu"),
    "sparse": lambda tensor: tensor.float().to_sparse(),
    "misaligned": _misaligned,
    "freed": lambda tensor: freed(tensor, 0),
    "freed slice": lambda tensor: freed(tensor, 1024),
    "array": lambda tensor: tensor.cpu().float().numpy(),
}
ANY_SPOILERS = {repr(value): lambda _, value=value: value for value in (None, 3, "all", [])}


def _with_item(place, number):
    def spoil(values):
        values = list(values)
        if values:
            values[place] = number
        return values

    return spoil


LIST_SPOILERS = {
    **{f"[{place}] = {n}": _with_item(place, n) for place in (0, -1) for n in ODD_NUMBERS},
    "a value more": lambda values: [*values, 1],
    "a value less": lambda values: values[1:],
    "reversed": lambda values: values[::-1],
}
NUMBER_SPOILERS = {repr(number): lambda _, number=number: number for number in ODD_NUMBERS}


def spoilers_for(value, last=True):
    """Functions by name. After one of those that are only for the `last` step, none may follow."""
    if isinstance(value, torch.Tensor):
        return TENSOR_SPOILERS | (LAST_TENSOR_SPOILERS | ANY_SPOILERS if last else {})
    if isinstance(value, bool):
        return {"negated": lambda flag: not flag}
    ordinary = LIST_SPOILERS if isinstance(value, (list, tuple)) else NUMBER_SPOILERS
    return ordinary | (ANY_SPOILERS if last else {})
