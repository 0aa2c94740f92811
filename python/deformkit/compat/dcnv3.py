"""InternImage's DCNv3, with its arguments and checkpoints."""

from typing import Any

from torch import Tensor, nn

from deformkit._runtime.checks import check_channels_last, fail
from deformkit.compat._aggregate_layer import AggregateLayer, aggregate, depthwise_conv
from deformkit.layers.projections import check_layer_input, initialise

__all__ = ["DCNv3", "DCNv3Function"]

_ACTIVATIONS = {"ReLU": nn.ReLU, "SiLU": nn.SiLU, "GELU": nn.GELU}


class DCNv3Function:
    """`deformkit.deform_aggregate2d` behind the original's `apply`.

    It has that function's shapes and errors.

    Examples:
        >>> input = torch.randn(1, 6, 6, 8)
        >>> offset, mask = torch.zeros(1, 6, 6, 2 * 18), torch.rand(1, 6, 6, 2 * 9)
        >>> geometry = (3, 3, 1, 1, 1, 1, 1, 1)  # Kernel, stride, padding and dilation.
        >>> DCNv3Function.apply(input, offset, mask, *geometry, 2, 4, 1.0, 256).shape
        torch.Size([1, 6, 6, 8])
    """

    @staticmethod
    def apply(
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
        im2col_step: int,
        remove_center: int = 0,
    ) -> Tensor:
        """The tensors are (batch, height, width, channels). `im2col_step` has no effect."""
        geometry = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
        options = (group, group_channels, offset_scale, remove_center)
        return aggregate("DCNv3Function", (input, offset, mask), geometry, *options)


class _ChannelsToLastAxis(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1)


def _norm(name: str, channels: int) -> nn.Sequential:
    """The order fixes the checkpoint's keys."""
    if name == "LN":
        return nn.Sequential(_ChannelsToLastAxis(), nn.LayerNorm(channels, eps=1e-6))
    if name == "BN":
        return nn.Sequential(nn.BatchNorm2d(channels), _ChannelsToLastAxis())
    fail("DCNv3", f"norm_layer must be 'LN' or 'BN' but is {name!r}.")


class DCNv3(AggregateLayer):
    """The DCNv3 layer, on (batch, height, width, channels) tensors.

    Each of `group` parts of the channels has its own offsets, and a mask that adds up to 1. The
    result has the input's shape. `use_dcn_v4_op`, which InternImage's detection code passes, has no
    effect.

    Raises:
        ArgumentError: if `group` does not divide `channels`; and in a call, if the stride or the
            padding changes the map's size. `deformkit.DeformAggregate2d` allows that.

    Examples:
        >>> DCNv3(channels=16, group=2)(torch.randn(1, 6, 8, 16)).shape
        torch.Size([1, 6, 8, 16])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
        *,
        use_dcn_v4_op: bool = False,
    ) -> None:
        geometry = (kernel_size, stride, pad, dilation)
        super().__init__(
            channels, geometry, group, offset_scale, center_feature_scale, remove_center
        )
        if act_layer not in _ACTIVATIONS:
            fail("DCNv3", f"act_layer must be 'ReLU', 'SiLU' or 'GELU' but is {act_layer!r}.")
        self.dw_kernel_size = kernel_size if dw_kernel_size is None else dw_kernel_size
        self.dw_conv = nn.Sequential(
            depthwise_conv(channels, self.dw_kernel_size),
            _norm(norm_layer, channels),
            _ACTIVATIONS[act_layer](),
        )
        self.offset = nn.Linear(channels, 2 * self._samples())
        self.mask = nn.Linear(channels, self._samples())
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """InternImage calls it by this name."""
        initialise(self.offset, self.mask)
        initialise(self.input_proj, self.output_proj, is_drawn=True)

    def forward(self, input: Tensor) -> Tensor:
        check_layer_input("DCNv3", "input", input, self.input_proj)
        check_channels_last("DCNv3", "input", input, ("batch", "height", "width"), self.channels)
        value, features = self.input_proj(input), self.dw_conv(input.permute(0, 3, 1, 2))
        self._check_prediction_size(value, features)
        mask = self.mask(features).unflatten(3, (self.group, -1)).softmax(4).flatten(3)
        options: tuple[Any, ...] = self._options()
        aggregated = DCNv3Function.apply(value, self.offset(features), mask, *options)
        output: Tensor = self.output_proj(self._gate(aggregated, value, features))
        return output
