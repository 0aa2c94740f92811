"""The deformable convolutions as layers."""

import math
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deformkit._arguments import Padding, PerAxis, named_padding, per_axis
from deformkit._checks import ArgumentError, fail
from deformkit._conv import deform_conv1d, deform_conv2d, deform_conv3d

_Layer = TypeVar("_Layer", bound="_PackedDeformConv")
_Device = torch.device | str | int | None


def _check_count(layer: str, name: str, value: int) -> None:
    if not hasattr(value, "__index__") or value < 1:
        fail(layer, f"{name} must be an integer of at least 1 but is {value!r}.")


def _check_divides(layer: str, name: str, groups: int, channels_name: str, channels: int) -> None:
    _check_count(layer, name, groups)
    _check_count(layer, channels_name, channels)
    if channels % groups != 0:
        fail(
            layer,
            f"{channels_name} must be divisible by {name}, "
            f"but {groups} does not divide {channels}.",
        )


def _option(layer: str, name: str, value: PerAxis, rank: int, least: int) -> tuple[int, ...]:
    values = tuple(per_axis(layer, name, value, rank))
    if min(values) < least:
        fail(layer, f"{name} must be at least {least} but is {value}.")
    return values


class _DeformConv(nn.Module):
    """The parameters and geometry of a convolution with any number of spatial axes."""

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
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layer, rank = type(self).__name__, self._rank
        _check_divides(layer, "groups", groups, "in_channels", in_channels)
        _check_divides(layer, "groups", groups, "out_channels", out_channels)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _option(layer, "kernel_size", kernel_size, rank, 1)
        self.stride: Any = _option(layer, "stride", stride, rank, 1)
        self.dilation: Any = _option(layer, "dilation", dilation, rank, 1)
        if isinstance(padding, str):
            named_padding(
                layer, padding, list(self.kernel_size), list(self.stride), list(self.dilation)
            )
            self.padding: Any = padding
        else:
            self.padding = _option(layer, "padding", padding, rank, 0)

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

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        text += f", stride={self.stride}"
        defaults = {"padding": (0,) * self._rank, "dilation": (1,) * self._rank, "groups": 1}
        for name, default in defaults.items():
            if getattr(self, name) != default:
                text += f", {name}={getattr(self, name)!r}"
        return text + (", bias=False" if self.bias is None else "")


class _Predictor(nn.Module):
    """Computes (offset, mask). It is no nn.Conv2d, so loops that initialise those skip it."""

    def __init__(
        self, layer: _DeformConv, channels: int, offset_groups: int, modulated: bool
    ) -> None:
        super().__init__()
        self.rank, self.modulated = layer._rank, modulated
        self.stride, self.padding, self.dilation = (
            list(layer.stride),
            layer.padding,
            list(layer.dilation),
        )
        samples = offset_groups * math.prod(layer.kernel_size)
        self.offset_channels = self.rank * samples
        outputs = self.offset_channels + (samples if modulated else 0)
        self.weight = nn.Parameter(layer.weight.new_zeros(outputs, channels, *layer.kernel_size))
        self.bias = nn.Parameter(layer.weight.new_zeros(outputs))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, guide: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.rank == 1:
            maps = F.conv1d(guide, self.weight, self.bias, self.stride, self.padding, self.dilation)
        elif self.rank == 2:
            maps = F.conv2d(guide, self.weight, self.bias, self.stride, self.padding, self.dilation)
        else:
            maps = F.conv3d(guide, self.weight, self.bias, self.stride, self.padding, self.dilation)
        if not self.modulated:
            return maps, None
        return maps[:, : self.offset_channels], 2 * maps[:, self.offset_channels :].sigmoid()


def _checked_guide(input: Tensor, guide: Tensor | None, rank: int, channels: int) -> Tensor:
    """The predictor's input. Its own errors would speak of a convolution unknown to the user."""
    source = input if guide is None else guide
    if torch.jit.is_tracing():
        return source
    layer, name = f"PackedDeformConv{rank}d", "input" if guide is None else "guide"
    if source.dim() != rank + 2:
        raise ArgumentError(
            f"{layer}: {name} must have {rank + 2} dimensions but has {source.dim()}. "
            "A single sample needs a batch axis: use unsqueeze(0)."
        )
    if source.shape[1] != channels:
        raise ArgumentError(
            f"{layer}: {name} has {source.shape[1]} channels but the offsets are predicted from "
            f"{channels}. That number is guide_channels, which defaults to in_channels."
        )
    if guide is not None and (
        guide.shape[0] != input.shape[0] or guide.shape[2:] != input.shape[2:]
    ):
        raise ArgumentError(
            f"{layer}: guide has shape {list(guide.shape)} but input has {list(input.shape)}, and "
            "only their channels may differ. Resize the guide."
        )
    return source


# torch.fx keeps each of these as one node.
torch.fx.wrap("_checked_guide")
torch.fx.wrap("deform_conv1d")
torch.fx.wrap("deform_conv2d")
torch.fx.wrap("deform_conv3d")


class _PackedDeformConv(_DeformConv):
    """Adds the predictor of offsets and mask."""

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
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        guide_channels: int | None = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            device,
            dtype,
        )
        layer = type(self).__name__
        _check_divides(layer, "offset_groups", offset_groups, "in_channels", in_channels)
        self.offset_groups, self.modulated = offset_groups, modulated
        self.guide_channels = in_channels if guide_channels is None else guide_channels
        _check_count(layer, "guide_channels", self.guide_channels)
        self.predictor = _Predictor(self, self.guide_channels, offset_groups, modulated)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "predictor"):
            self.predictor.reset_parameters()

    @classmethod
    def from_conv(
        cls: type[_Layer],
        conv: nn.Conv1d | nn.Conv2d | nn.Conv3d,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        guide_channels: int | None = None,
    ) -> _Layer:
        """A layer that starts out equal to `conv`, with copies of its parameters.

        Weight and bias keep their device, dtype and `requires_grad`. The predictor is trainable.
        """
        op, expected = f"{cls.__name__}.from_conv", (nn.Conv1d, nn.Conv2d, nn.Conv3d)[cls._rank - 1]
        if not isinstance(conv, expected):
            fail(op, f"conv must be an nn.{expected.__name__} but is a {type(conv).__name__}.")
        if nn.parameter.is_lazy(conv.weight):
            fail(op, "conv is lazy and has no weight yet. Run it once first.")
        if conv.padding_mode != "zeros":
            fail(
                op,
                f"padding_mode must be 'zeros' but is {conv.padding_mode!r}. Pad the input with "
                "F.pad, and use a convolution without padding.",
            )
        names = (
            "in_channels",
            "out_channels",
            "kernel_size",
            "stride",
            "padding",
            "dilation",
            "groups",
        )
        # On the meta device, initialisation draws no random numbers.
        layer = cls(
            **{name: getattr(conv, name) for name in names},
            bias=conv.bias is not None,
            offset_groups=offset_groups,
            modulated=modulated,
            guide_channels=guide_channels,
            device="meta",
            dtype=conv.weight.dtype,
        ).to_empty(device=conv.weight.device)
        layer.predictor.reset_parameters()
        for name in ("weight", "bias"):
            if (source := getattr(conv, name)) is not None:
                setattr(layer, name, nn.Parameter(source.detach().clone(), source.requires_grad))
        return layer.train(conv.training)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        defaults = {"offset_groups": 1, "modulated": True, "guide_channels": self.in_channels}
        changed = (name for name, default in defaults.items() if getattr(self, name) != default)
        return text + "".join(f", {name}={getattr(self, name)}" for name in changed)


class DeformConv1d(_DeformConv):
    """A layer around `deform_conv1d`, with the arguments of `DeformConv2d`."""

    _rank = 1

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv1d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class DeformConv2d(_DeformConv):
    """A layer around `deform_conv2d`, with the arguments and state dict of torchvision's."""

    _rank = 2

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class DeformConv3d(_DeformConv):
    """A layer around `deform_conv3d`, with the arguments of `DeformConv2d`."""

    _rank = 3

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv3d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class PackedDeformConv1d(_PackedDeformConv):
    """`PackedDeformConv2d` for sequences."""

    _rank = 1

    def forward(self, input: Tensor, guide: Tensor | None = None) -> Tensor:
        offset, mask = self.predictor(_checked_guide(input, guide, 1, self.guide_channels))
        return deform_conv1d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class PackedDeformConv2d(_PackedDeformConv):
    """A deformable convolution that predicts its own offsets, and a mask if `modulated`.

    They come from `guide`, which has `guide_channels` and the input's size, or else from the input.
    The predictor starts at zero and the mask is 2 * sigmoid, so a fresh layer equals an nn.Conv2d.
    """

    _rank = 2

    def forward(self, input: Tensor, guide: Tensor | None = None) -> Tensor:
        offset, mask = self.predictor(_checked_guide(input, guide, 2, self.guide_channels))
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )


class PackedDeformConv3d(_PackedDeformConv):
    """`PackedDeformConv2d` for volumes."""

    _rank = 3

    def forward(self, input: Tensor, guide: Tensor | None = None) -> Tensor:
        offset, mask = self.predictor(_checked_guide(input, guide, 3, self.guide_channels))
        return deform_conv3d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )
