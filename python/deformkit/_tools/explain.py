"""Says how a convolution would run, without running it."""

import torch
from torch import Tensor

from deformkit._runtime.arguments import Padding, PerAxis, conv_options
from deformkit._runtime.autocast import autocast_dtype
from deformkit._runtime.cuda import KERNELS
from deformkit._runtime.library import load_failure
from deformkit._runtime.operator import OPERATORS


def explain(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    edge_gradient: bool = True,
) -> str:
    """Which kernel, tiles and scratch `deform_conv2d` would use for these arguments.

    The weight's rank selects 1D or 3D instead. No data is read, and meta tensors stand for tensors
    on the CPU. The text is for people, and its wording may change between releases.

    Raises:
        ArgumentError: where the convolution would.

    Examples:
        >>> with torch.device("meta"):
        ...     input, offset = torch.empty(8, 64, 1080, 1920), torch.empty(8, 18, 1080, 1920)
        ...     text = explain(input, offset, torch.empty(64, 64, 3, 3), padding=1)
        >>> "scratch" in text
        True
    """
    rank = min(max(getattr(weight, "ndim", 4) - 2, 1), 3)
    operator = OPERATORS[f"deform_conv{rank}d"]
    options = (*conv_options(operator.name, rank, weight, stride, padding, dilation), edge_gradient)

    def stand_in(name: str, tensor: Tensor | None) -> Tensor | None:
        if not isinstance(tensor, Tensor):
            return tensor
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        dtype = autocast_dtype(tensor, device.type) if name in operator.autocast else tensor.dtype
        if (device, dtype) == (tensor.device, tensor.dtype):
            return tensor.detach()
        if tensor.is_cuda:  # A GPU's plan depends on the strides, which autocast's copy keeps.
            return torch.empty_like(tensor, dtype=dtype)
        return torch.empty((), dtype=dtype, device=device).expand(tensor.shape)

    tensors = list(map(stand_in, operator.tensor_names, (input, offset, weight, bias, mask)))
    operator.check(*tensors, *options)
    if input.is_cuda and operator.name in KERNELS:
        return KERNELS[operator.name].explain(*tensors, *options)
    device_type = "cpu" if input.is_meta else input.device.type
    native = getattr(torch.ops.deformkit, f"_{operator.name}_plans_{device_type}", None)
    if native is not None:
        return str(native(*tensors, *options)[0])
    cause = load_failure(device_type) or "it has no native kernels"
    return f"{operator.name} takes the portable path on {device_type}, because {cause}."
