"""The deformable convolutions as layers that are given their offsets."""

import math
from typing import Any, ClassVar, Optional

import torch
from torch import Tensor, nn

from deformkit._conv.functions import deform_conv1d, deform_conv2d, deform_conv3d
from deformkit._runtime.arguments import Padding, PerAxis, at_least, named_padding
from deformkit._runtime.checks import check_divides

Device = torch.device | str | int | None

# torch.fx keeps each of these as one node. Its wrappers have no default values, for which a branch
# of `torch.cond` looks under torch.export, so the layers pass every argument.
torch.fx.wrap("deform_conv1d")
torch.fx.wrap("deform_conv2d")
torch.fx.wrap("deform_conv3d")


def checked_window(
    op: str, rank: int, kernel_size: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[list[int], list[int], list[int], list[int]]:
    """The four options for each axis. The padding has all begins, then all ends."""
    kernel = at_least(op, "kernel_size", kernel_size, rank, 1)
    strides = at_least(op, "stride", stride, rank, 1)
    dilations = at_least(op, "dilation", dilation, rank, 1)
    if isinstance(padding, str):
        return kernel, strides, named_padding(op, padding, kernel, strides, dilations), dilations
    return kernel, strides, at_least(op, "padding", padding, rank, 0) * 2, dilations


class DeformConvBase(nn.Module):
    """The parameters and geometry of a convolution with any number of spatial axes."""

    __constants__ = ["_rank"]  # noqa: RUF012
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layer, rank = type(self).__name__, self._rank
        check_divides(layer, "groups", groups, "in_channels", in_channels)
        check_divides(layer, "groups", groups, "out_channels", out_channels)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        window = checked_window(layer, rank, kernel_size, stride, padding, dilation)
        self.kernel_size = tuple(window[0])
        self.stride: Any = tuple(window[1])
        self.padding: Any = padding if isinstance(padding, str) else tuple(window[2][:rank])
        self.dilation: Any = tuple(window[3])

        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws weight and bias as an ordinary convolution does."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Optional[Tensor] = None) -> Tensor:
        """Convolves the input at the moved taps. The shapes here are those of 2D.

        Args:
            input: (batch, in_channels, height, width).
            offset: (batch, offset_groups * taps * 2, out_height, out_width), as (dy, dx) in pixels.
            mask: (batch, offset_groups * taps, out_height, out_width), used as given.

        Returns:
            (batch, out_channels, out_height, out_width).

        Raises:
            ArgumentError: if a shape, dtype, device or option does not fit the others.
        """
        return self._convolve(input, offset, mask)

    def _convolve(self, input: Tensor, offset: Tensor, mask: Optional[Tensor]) -> Tensor:
        # The last is `edge_gradient`.
        options = (self.weight, self.bias, self.stride, self.padding, self.dilation, mask, True)
        if self._rank == 1:
            return deform_conv1d(input, offset, *options)
        if self._rank == 2:
            return deform_conv2d(input, offset, *options)
        return deform_conv3d(input, offset, *options)

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        text += f", stride={self.stride}"
        defaults = {"padding": (0,) * self._rank, "dilation": (1,) * self._rank, "groups": 1}
        for name, default in defaults.items():
            if getattr(self, name) != default:
                text += f", {name}={getattr(self, name)!r}"
        return text + (", bias=False" if self.bias is None else "")


class DeformConv1d(DeformConvBase):
    """A layer around `deform_conv1d`, with the arguments and errors of `DeformConv2d`.

    It maps (batch, in_channels, length) to (batch, out_channels, out_length).

    Examples:
        >>> DeformConv1d(4, 6, 3)(torch.randn(1, 4, 10), offset=torch.zeros(1, 3, 8)).shape
        torch.Size([1, 6, 8])
    """

    _rank = 1


class DeformConv2d(DeformConvBase):
    """A layer around `deform_conv2d`, with the arguments and state dict of torchvision's.

    The arguments mean what they mean for `nn.Conv2d`. The caller predicts the offsets.

    Raises:
        ArgumentError: if a size is out of range, or a number of groups does not divide the
            channels.

    Examples:
        >>> layer, predictor = DeformConv2d(4, 6, 3, padding=1), nn.Conv2d(4, 2 * 9, 3, padding=1)
        >>> input = torch.randn(1, 4, 8, 8)
        >>> layer(input, predictor(input)).shape
        torch.Size([1, 6, 8, 8])
    """

    _rank = 2


class DeformConv3d(DeformConvBase):
    """A layer around `deform_conv3d`, with the arguments and errors of `DeformConv2d`.

    It maps (batch, in_channels, depth, height, width) to the shape that `nn.Conv3d` gives.

    Examples:
        >>> input, offset = torch.randn(1, 4, 3, 5, 5), torch.zeros(1, 3 * 8, 2, 4, 4)
        >>> DeformConv3d(4, 6, 2)(input, offset).shape
        torch.Size([1, 6, 2, 4, 4])
    """

    _rank = 3
