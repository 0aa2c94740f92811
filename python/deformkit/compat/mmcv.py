"""The deformable operators of `mmcv.ops`, with its arguments and checkpoints. It needs no mmcv."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from deformkit._runtime.arguments import PerAxis
from deformkit._runtime.internals import is_scripting
from deformkit.compat._conv_call import convolve
from deformkit.compat._conv_layer import ConvLayer, OptionError, refuse_bias
from deformkit.compat._conv_packs import ModulatedPack, OffsetPack
from deformkit.compat._mmcv_attention import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
)

__all__ = [
    "DeformConv2d",
    "DeformConv2dFunction",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConv2dPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "deform_conv2d",
    "modulated_deform_conv2d",
]

# Called as each convolution is built, copied or unpickled. The patches add to it.
_on_new_layer: list[Callable[[], None]] = []
_Init = TypeVar("_Init", bound=Callable[..., None])


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Deformable convolution v1. `bias` must be False, and `im2col_step` has no effect.

    `input` is (batch, in_channels, height, width), and `offset` is (batch, deform_groups * taps *
    2, out_height, out_width), as (dy, dx) in pixels. `weight` is that of `nn.Conv2d`.

    Returns:
        (batch, out_channels, out_height, out_width), contiguous and in the offset's dtype.

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> deform_conv2d(input, offset, torch.randn(5, 4, 3, 3)).shape
        torch.Size([1, 5, 6, 6])
    """
    op, options = "deform_conv2d", (stride, padding, dilation, groups, deform_groups)
    if not is_scripting():
        refuse_bias(op, bias)
    return convolve(op, input, offset, None, weight, None, *options)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Deformable convolution v2. An oversized offset or mask goes through `legacy_offset_view`.

    `input` is (batch, in_channels, height, width), and `offset` is (batch, deform_groups * taps *
    2, out_height, out_width), as (dy, dx) in pixels. `mask` has half the offset's channels.
    `weight` is that of `nn.Conv2d`.

    Returns:
        (batch, out_channels, out_height, out_width), contiguous and in the offset's dtype.

    Raises:
        ArgumentError: if a shape, dtype, device or option does not fit the others.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> weight = torch.randn(5, 4, 3, 3)
        >>> modulated_deform_conv2d(input, offset, mask, weight).shape
        torch.Size([1, 5, 6, 6])
    """
    options = (stride, padding, dilation, groups, deform_groups)
    return convolve("modulated_deform_conv2d", input, offset, mask, weight, bias, *options)


class DeformConv2dFunction:
    """`apply` is `deform_conv2d`, with its shapes and errors.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> DeformConv2dFunction.apply(input, offset, torch.randn(5, 4, 3, 3)).shape
        torch.Size([1, 5, 6, 6])
    """

    apply = staticmethod(deform_conv2d)


class ModulatedDeformConv2dFunction:
    """`apply` is `modulated_deform_conv2d`, with its shapes and errors.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask, weight = torch.ones(1, 9, 6, 6), torch.randn(5, 4, 3, 3)
        >>> ModulatedDeformConv2dFunction.apply(input, offset, mask, weight).shape
        torch.Size([1, 5, 6, 6])
    """

    apply = staticmethod(modulated_deform_conv2d)


class _Layer(ConvLayer):
    _groups_name = "deform_groups"
    deform_groups: int

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        for callback in _on_new_layer:
            callback()
        return super().__new__(cls)


def _takes_old_keyword(init: _Init) -> _Init:
    @functools.wraps(init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        if "deformable_groups" in kwargs:
            message = f"{type(self).__name__}: deformable_groups is the old name of deform_groups"
            if "deform_groups" in kwargs:
                raise OptionError(f"{message}, but both are given. Keep deform_groups.")
            warnings.warn(f"{message}.", DeprecationWarning, stacklevel=2)
            kwargs["deform_groups"] = kwargs.pop("deformable_groups")
        init(self, *args, **kwargs)

    return cast(_Init, wrapper)


class _OldKeys(nn.Module):
    """Before version 2, checkpoints held the predictor of a layer `name` as `name_offset`."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:  # type: ignore[override]
        if (local_metadata.get("version") or 0) < 2:
            for name in ("weight", "bias"):
                old, new = f"{prefix[:-1]}_offset.{name}", f"{prefix}conv_offset.{name}"
                if old in state_dict and new not in state_dict:
                    state_dict[new] = state_dict.pop(old)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class DeformConv2d(_Layer):
    """A layer around `deform_conv2d`.

    It is called with an input and an offset, whose shapes that function gives.

    Raises:
        ArgumentError: if a size is out of range, or a number of groups does not divide the
            channels.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> DeformConv2d(4, 5, 3)(input, offset).shape
        torch.Size([1, 5, 6, 6])
    """

    @_takes_old_keyword
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        refuse_bias(type(self).__name__, bias)
        options = (stride, padding, dilation, groups, deform_groups)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def _convolve(self, x: Tensor, offset: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups, self.deform_groups)
        return deform_conv2d(x, offset, self.weight, *options)

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(x, offset)


class DeformConv2dPack(_OldKeys, OffsetPack, DeformConv2d):  # type: ignore[misc]
    """`DeformConv2d` that predicts its offsets with `conv_offset`. mmcv's configs call it DCN.

    It has the arguments and errors of `DeformConv2d`, and maps (batch, in_channels, height, width)
    to (batch, out_channels, out_height, out_width).

    Examples:
        >>> DeformConv2dPack(4, 5, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 5, 6, 6])
    """


class ModulatedDeformConv2d(_Layer):
    """A layer around `modulated_deform_conv2d`.

    It is called with an input, an offset and a mask, whose shapes that function gives.

    Raises:
        ArgumentError: if a size is out of range, or a number of groups does not divide the
            channels.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> ModulatedDeformConv2d(4, 5, 3)(input, offset, mask).shape
        torch.Size([1, 5, 6, 6])
    """

    @_takes_old_keyword
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
    ) -> None:
        options = (stride, padding, dilation, groups, deform_groups)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        self._add_bias(bias)
        self.init_weights()

    def init_weights(self) -> None:
        self._draw_parameters()

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups, self.deform_groups)
        return modulated_deform_conv2d(x, offset, mask, self.weight, self.bias, *options)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(x, offset, mask)


class ModulatedDeformConv2dPack(_OldKeys, ModulatedPack, ModulatedDeformConv2d):  # type: ignore[misc]
    """`ModulatedDeformConv2d` with a predictor, `conv_offset`. mmcv's configs call it DCNv2.

    It has the arguments and errors of `ModulatedDeformConv2d`, and maps (batch, in_channels,
    height, width) to (batch, out_channels, out_height, out_width).

    Examples:
        >>> ModulatedDeformConv2dPack(4, 5, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 5, 6, 6])
    """
