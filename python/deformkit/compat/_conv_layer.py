"""What the convolution layers of mmcv, BasicSR and dcn_v2 have in common."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from deformkit._runtime.arguments import PerAxis, at_least
from deformkit._runtime.checks import ArgumentError, check_divides
from deformkit._runtime.internals import is_scripting
from deformkit.compat._conv_call import split_prediction
from deformkit.layers.projections import check_layer_input, initialise


class OptionError(ArgumentError, AssertionError):
    """A bad option, which the originals refuse with `assert`."""


def refuse_bias(op: str, bias: object) -> None:
    if bias is not None and (isinstance(bias, Tensor) or bias):
        raise OptionError(
            f"{op}: bias must be False, as in the original. The modulated form has a bias, and so "
            "has deformkit.DeformConv2d."
        )


class ConvLayer(nn.Module):
    """The geometry and the weight, which is not yet initialised."""

    # The attribute that holds the number of offset groups.
    _groups_name: ClassVar[str] = "deformable_groups"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        groups: int,
        offset_groups: int,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        try:
            check_divides(layer, "groups", groups, "in_channels", in_channels)
            check_divides(layer, "groups", groups, "out_channels", out_channels)
            check_divides(layer, self._groups_name, offset_groups, "in_channels", in_channels)
        except ArgumentError as error:
            raise OptionError(*error.args) from None
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.deformable_groups: int
        setattr(self, self._groups_name, offset_groups)
        self.kernel_size: Any = tuple(at_least(layer, "kernel_size", kernel_size, 2, 1))
        self.stride: Any = tuple(at_least(layer, "stride", stride, 2, 1))
        self.padding: Any = tuple(at_least(layer, "padding", padding, 2, 0))
        self.dilation: Any = tuple(at_least(layer, "dilation", dilation, 2, 1))
        # mmcv's ConvModule reads these two from every convolution.
        self.transposed, self.output_padding = False, (0,)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))

    def _add_bias(self, wanted: object) -> None:
        bias = nn.Parameter(torch.empty(self.out_channels)) if wanted else None
        self.bias: nn.Parameter | None
        self.register_parameter("bias", bias)

    def _draw_parameters(self) -> None:
        """The originals' bound takes no account of the groups."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def reset_parameters(self) -> None:
        self._draw_parameters()

    def _predictor(self, values_per_sample: int, dilated: bool = True) -> nn.Conv2d:
        samples = getattr(self, self._groups_name) * math.prod(self.kernel_size)
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation if dilated else 1)
        return nn.Conv2d(self.in_channels, values_per_sample * samples, *geometry)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", self._groups_name)
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        has_bias = getattr(self, "bias", None) is not None
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={has_bias}"


class OffsetPack(ConvLayer):
    """The predictor that mmcv and BasicSR add to a layer. It is mixed in before the layer."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(2)
        self.init_offset()

    def init_offset(self) -> None:
        initialise(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        if not is_scripting():
            check_layer_input(type(self).__name__, "x", x, self.conv_offset)
        output: Tensor = self._convolve(x, self.conv_offset(x))  # type: ignore[operator]
        return output


class ModulatedPack(ConvLayer):
    """As `OffsetPack`, with a mask."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(3)
        self.init_weights()

    def init_weights(self) -> None:
        self._draw_parameters()
        # The layer's constructor calls this too, before the predictor exists.
        if hasattr(self, "conv_offset"):
            initialise(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        if not is_scripting():
            check_layer_input(type(self).__name__, "x", x, self.conv_offset)
        offset, mask = split_prediction(self.conv_offset(x))
        output: Tensor = self._convolve(x, offset, mask)  # type: ignore[operator]
        return output


def rename_predictor(state_dict: dict[str, Any], old: str, new: str) -> None:
    for name in ("weight", "bias"):
        if f"{old}.{name}" in state_dict and f"{new}.{name}" not in state_dict:
            state_dict[f"{new}.{name}"] = state_dict.pop(f"{old}.{name}")
