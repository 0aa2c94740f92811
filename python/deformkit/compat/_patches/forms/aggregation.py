"""The aggregation of DCNv3 and DCNv4."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deformkit._torch_version import is_autocasting
from deformkit.compat._aggregate_layer import aggregate
from deformkit.compat._patches.forms.form import (
    Form,
    backward_kernel,
    exportable,
    irregular,
    pixels,
)
from deformkit.compat.dcnv3 import DCNv3Function
from deformkit.compat.dcnv4 import DCNv4Function


@exportable
def _dcnv4_forward(*arguments: Any) -> Tensor:
    """The last arguments tune the original, but for `softmax`, which nobody sets."""
    *rest, _, _, softmax = arguments
    if softmax:
        raise ValueError("dcnv4_forward: softmax must be False. Take it before the call.")
    return DCNv4Function.apply(*rest)


def _grid_sample(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    remove_center: int = 0,
) -> Tensor:
    # The original pads each axis by the other's amount.
    geometry = (kernel_h, kernel_w, stride_h, stride_w, pad_w, pad_h, dilation_h, dilation_w)
    options = (group, group_channels, offset_scale, remove_center, True)
    output = aggregate("dcnv3_core_pytorch", (input, offset, mask), geometry, *options)
    # Autocast runs grid_sample in float32.
    return (
        output.to(torch.promote_types(input.dtype, torch.float32)) if is_autocasting() else output
    )


def _examples(is_exact: bool = True) -> list[list[Any]]:
    """Input, offset, mask and the options up to offset_scale."""
    examples = []
    for size, pads, scale in (
        ((5, 4), (1, 1), 1.0),
        ((38, 51), (1, 1) if is_exact else (2, 2), 2.0),
    ):
        output = [side + 2 * pad - 2 for side, pad in zip(size, pads, strict=True)]
        offset = pixels(2, *output, 2 * 18, reach=size[1], is_exact=is_exact)
        tensors = [irregular(2, *size, 2 * 16), offset, irregular(2, *output, 2 * 9)]
        examples.append([*tensors, 3, 3, 1, 1, *pads, 1, 1, 2, 16, scale])
    return examples


def _packed_examples() -> list[list[Any]]:
    """The original aborts unless the channels of `offset_mask` are a multiple of 8."""
    examples = []
    for input, offset, mask, *options in _examples():
        packed = torch.cat([part.unflatten(3, (2, -1)) for part in (offset, mask)], 4).flatten(3)
        examples.append([input, F.pad(packed, (0, 2)), *options, 256])
    return examples


# Some builds of DCNv3 take `remove_center` last.
_ENDS: tuple[list[int], ...] = ([], [0])
DCNV3_KERNELS = {
    "dcnv3_forward": Form(
        exportable(DCNv3Function.apply),
        lambda: [[*e, 256, *end] for e in _examples() for end in _ENDS],
    ),
    "dcnv3_backward": Form(
        backward_kernel(DCNv3Function.apply, (0, 1, 2), 14),
        lambda: [[*e, e[0].flip(1), 256, *end] for e in _examples() for end in _ENDS],
    ),
}
# Each of a block's threads has 8 channels forward, and one backward.
DCNV4_KERNELS = {
    "dcnv4_forward": Form(
        _dcnv4_forward, lambda: [[*e, 0, 8, 4, False] for e in _packed_examples()]
    ),
    "dcnv4_backward": Form(
        backward_kernel(_dcnv4_forward, (0, 1), 14),
        lambda: [[*e, e[0].flip(1), 0, 1, 32, False] for e in _packed_examples()],
    ),
}
AUTOGRAD_FORMS = {
    "dcnv3": Form(DCNv3Function.apply, lambda: [[*e, 256, 0] for e in _examples()]),
    "dcnv4": Form(DCNv4Function.apply, lambda: [[*e, 0] for e in _packed_examples()]),
}
PLAIN_FORMS = {
    "dcnv3_grid_sample": Form(_grid_sample, lambda: [[*e, 0] for e in _examples(is_exact=False)])
}
