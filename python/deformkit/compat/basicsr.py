"""The operators of `basicsr.ops.dcn`. DBNet and early mmdetection use the same names.

Shapes, results and errors are those of `deformkit.compat.mmcv`, here called `mmcv`.
"""

from typing import Any, Optional

from torch import Tensor

from deformkit._runtime.arguments import PerAxis, per_axis
from deformkit.compat._conv_call import convolve
from deformkit.compat._conv_layer import (
    ConvLayer,
    ModulatedPack,
    OffsetPack,
    refuse_bias,
    rename_predictor,
)

__all__ = [
    "DeformConv",
    "DeformConvPack",
    "ModulatedDeformConv",
    "ModulatedDeformConvPack",
    "deform_conv",
    "modulated_deform_conv",
]


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    """Deformable convolution v1, as `mmcv.deform_conv2d`. `im2col_step` has no effect.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> deform_conv(input, offset, torch.randn(5, 4, 3, 3)).shape
        torch.Size([1, 5, 6, 6])
    """
    options = (stride, padding, dilation, groups, deformable_groups)
    return convolve("deform_conv", input, offset, None, weight, None, *options)


def modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    """Deformable convolution v2, as `mmcv.modulated_deform_conv2d`.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> weight = torch.randn(5, 4, 3, 3)
        >>> modulated_deform_conv(input, offset, mask, weight).shape
        torch.Size([1, 5, 6, 6])
    """
    options = (stride, padding, dilation, groups, deformable_groups)
    return convolve("modulated_deform_conv", input, offset, mask, weight, bias, *options)


class DeformConv(ConvLayer):
    """A layer around `deform_conv`, with the errors of `mmcv.DeformConv2d`.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> DeformConv(4, 5, 3)(input, offset).shape
        torch.Size([1, 5, 6, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = False,
    ) -> None:
        refuse_bias(type(self).__name__, bias)
        options = (stride, padding, dilation, groups, deformable_groups)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        self.reset_parameters()

    def _convolve(self, x: Tensor, offset: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups, self.deformable_groups)
        return deform_conv(x, offset, self.weight, *options)

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(x, offset)


class DeformConvPack(OffsetPack, DeformConv):  # type: ignore[misc]
    """`DeformConv` that predicts its offsets with `conv_offset`.

    It has the arguments and errors of `DeformConv`, and maps (batch, in_channels, height, width) to
    (batch, out_channels, out_height, out_width).

    Examples:
        >>> DeformConvPack(4, 5, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 5, 6, 6])
    """


class ModulatedDeformConv(ConvLayer):
    """A layer around `modulated_deform_conv`, with the errors of `DeformConv`.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> ModulatedDeformConv(4, 5, 3)(input, offset, mask).shape
        torch.Size([1, 5, 6, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
    ) -> None:
        options = (stride, padding, dilation, groups, deformable_groups)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        # Subclasses of the original find these as they were given, not as pairs.
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.with_bias = bias
        self._add_bias(bias)
        self.init_weights()

    def init_weights(self) -> None:
        self._draw_parameters()

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups, self.deformable_groups)
        return modulated_deform_conv(x, offset, mask, self.weight, self.bias, *options)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(x, offset, mask)


class ModulatedDeformConvPack(ModulatedPack, ModulatedDeformConv):  # type: ignore[misc]
    """`ModulatedDeformConv` that predicts its offsets and mask with `conv_offset`.

    It also loads DBNet's layer of this name, whose predictor is `conv_offset_mask` and is never
    dilated. If that makes a difference, the layer then saves under DBNet's keys too.

    It has the arguments and errors of `ModulatedDeformConv`, and maps (batch, in_channels, height,
    width) to (batch, out_channels, out_height, out_width).

    Examples:
        >>> ModulatedDeformConvPack(4, 5, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 5, 6, 6])
    """

    def _own_dilation(self) -> tuple[int, ...]:
        return tuple(per_axis(type(self).__name__, "dilation", self.dilation, 2))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        # A subclass may have a predictor of its own, under either name.
        if hasattr(self.conv_offset, "dilation") and not hasattr(self, "conv_offset_mask"):
            if f"{prefix}conv_offset.weight" in state_dict:
                if vars(self).pop("_is_undilated", False):
                    self.conv_offset.dilation = self._own_dilation()
            elif f"{prefix}conv_offset_mask.weight" in state_dict:
                rename_predictor(state_dict, f"{prefix}conv_offset_mask", f"{prefix}conv_offset")
                self._is_undilated = self._own_dilation() != (1, 1)
                self.conv_offset.dilation = (1, 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        state = super().state_dict(*args, **kwargs)
        if vars(self).get("_is_undilated"):
            prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
            rename_predictor(state, f"{prefix}conv_offset", f"{prefix}conv_offset_mask")
        return state
