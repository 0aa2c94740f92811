"""The convolution of the `dcn_v2` extension, which CenterNet and its descendants use."""

from typing import Any, Optional

from torch import Tensor

from deformkit._runtime.arguments import PerAxis
from deformkit._runtime.internals import is_scripting
from deformkit.compat._conv_call import convolve, split_prediction
from deformkit.compat._conv_layer import ConvLayer
from deformkit.layers.projections import check_layer_input, initialise

__all__ = ["DCN", "DCNv2", "dcn_v2_conv"]


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    deformable_groups: int,
) -> Tensor:
    """Deformable convolution v2, as `deformkit.compat.mmcv.modulated_deform_conv2d`.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> weight = torch.randn(5, 4, 3, 3)
        >>> dcn_v2_conv(input, offset, mask, weight, None, 1, 0, 1, 1).shape
        torch.Size([1, 5, 6, 6])
    """
    options = (stride, padding, dilation, 1, deformable_groups)
    return convolve("dcn_v2_conv", input, offset, mask, weight, bias, *options)


class DCNv2(ConvLayer):
    """A layer around `dcn_v2_conv`, with the errors of `deformkit.compat.mmcv.DeformConv2d`.

    Examples:
        >>> input, offset = torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 6, 6)
        >>> mask = torch.ones(1, 9, 6, 6)
        >>> DCNv2(4, 5, 3, stride=1, padding=0)(input, offset, mask).shape
        torch.Size([1, 5, 6, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis = 1,
        deformable_groups: int = 1,
    ) -> None:
        options = (stride, padding, dilation, 1, deformable_groups)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        self._add_bias(True)
        self.reset_parameters()

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *options)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)


class DCN(DCNv2):
    """`DCNv2` that predicts its offsets and mask with `conv_offset_mask`.

    It has the arguments and errors of `DCNv2`, and maps (batch, in_channels, height, width) to
    (batch, out_channels, out_height, out_width).

    Examples:
        >>> DCN(4, 5, 3, stride=1, padding=0)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 5, 6, 6])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The original's predictor lacks the dilation, and trained weights depend on that.
        self.conv_offset_mask = self._predictor(3, dilated=False)
        self.init_offset()

    def init_offset(self) -> None:
        initialise(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not is_scripting():
            check_layer_input(type(self).__name__, "input", input, self.conv_offset_mask)
        return self._convolve(input, *split_prediction(self.conv_offset_mask(input)))
