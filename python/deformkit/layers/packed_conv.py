"""The deformable convolutions as layers that predict their own offsets."""

from numbers import Real
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor, nn

from deformkit._runtime.arguments import Padding, PerAxis
from deformkit._runtime.checks import ArgumentError, check_count, check_divides, fail
from deformkit._runtime.internals import assume_constant_result, is_scripting, is_tracing
from deformkit._runtime.onnx import is_exporting_onnx, require_opset
from deformkit.layers.conv import DeformConvBase, Device
from deformkit.layers.predictor import Predictor
from deformkit.layers.projections import check_layer_input

_Layer = TypeVar("_Layer", bound="_PackedDeformConv")


def _checked_bound(layer: str, max_offset: Any) -> float | None:
    if max_offset is None:
        return None
    is_number = isinstance(max_offset, Real) and not isinstance(max_offset, bool)
    limits = torch.finfo(torch.float32)  # Beyond these the bound would make every offset NaN.
    if not (is_number and limits.tiny <= max_offset <= limits.max):
        fail(
            layer,
            f"max_offset must be a number of pixels above 0 that float32 holds, but is "
            f"{max_offset!r}. For no bound, pass None.",
        )
    return float(max_offset)


# The exporter falls back to torch.compile's tracer, which would take `is_exporting_onnx` for False.
@assume_constant_result
def _check_onnx_opset(dtype: torch.dtype, rank: int) -> None:
    """PyTorch's exporters would write the predictor as a node that the opset does not have."""
    if dtype == torch.bfloat16 and is_exporting_onnx():
        require_opset(f"PackedDeformConv{rank}d", "Conv in bfloat16", 22)


def _checked_guide(input: Tensor, guide: Optional[Tensor], rank: int, channels: int) -> Tensor:
    """The predictor's input. Its own errors would speak of a convolution unknown to the user."""
    source = input if guide is None else guide
    if not is_scripting():
        _check_onnx_opset(source.dtype, source.dim() - 2)
    if is_tracing():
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


# torch.fx keeps it as one node.
torch.fx.wrap("_checked_guide")


class _PackedDeformConv(DeformConvBase):
    """Adds the predictor of offsets and mask."""

    __jit_unused_properties__ = ["max_offset"]  # noqa: RUF012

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
        max_offset: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (stride, padding, dilation, groups, bias, device, dtype)
        super().__init__(in_channels, out_channels, kernel_size, *options)
        layer = type(self).__name__
        check_divides(layer, "offset_groups", offset_groups, "in_channels", in_channels)
        self.offset_groups, self.modulated = offset_groups, modulated
        self.guide_channels = in_channels if guide_channels is None else guide_channels
        check_count(layer, "guide_channels", self.guide_channels)
        bound = _checked_bound(layer, max_offset)
        self.predictor = Predictor(self, self.guide_channels, offset_groups, modulated, bound)

    @property
    def max_offset(self) -> float | None:
        return self.predictor.max_offset

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "predictor"):
            self.predictor.reset_parameters()

    def forward(self, input: Tensor, guide: Optional[Tensor] = None) -> Tensor:  # type: ignore[override]
        """Predicts the offsets and convolves. The shapes here are those of 2D.

        Args:
            input: (batch, in_channels, height, width).
            guide: (batch, guide_channels, height, width), to predict from in place of `input`.

        Returns:
            (batch, out_channels, out_height, out_width).

        Raises:
            ArgumentError: if a shape or dtype does not fit the layer or the other tensor.
        """
        if not is_scripting():
            layer = type(self).__name__
            check_layer_input(layer, "input", input, self.predictor if guide is None else None)
            if guide is not None:
                check_layer_input(layer, "guide", guide, self.predictor)
        offset, mask = self.predictor(_checked_guide(input, guide, self._rank, self.guide_channels))
        return self._convolve(input, offset, mask)

    @classmethod
    def from_conv(
        cls: type[_Layer],
        conv: nn.Conv1d | nn.Conv2d | nn.Conv3d,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        guide_channels: int | None = None,
        max_offset: float | None = None,
    ) -> _Layer:
        """A layer that starts out equal to `conv`, with copies of its parameters.

        Weight and bias keep their device, dtype and `requires_grad`. The predictor is trainable.

        Raises:
            ArgumentError: if `conv` has another rank, is lazy or pads with other than zeros.

        Examples:
            >>> conv, input = nn.Conv2d(4, 6, 3), torch.randn(1, 4, 8, 8)
            >>> PackedDeformConv2d.from_conv(conv)(input).allclose(conv(input), atol=1e-5)
            True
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
        sizes = (conv.in_channels, conv.out_channels, conv.kernel_size)
        geometry = (conv.stride, conv.padding, conv.dilation)
        options: tuple[Any, ...] = (*sizes, *geometry, conv.groups, conv.bias is not None)
        # On the meta device, initialisation draws no random numbers.
        layer = cls(
            *options,
            offset_groups=offset_groups,
            modulated=modulated,
            guide_channels=guide_channels,
            max_offset=max_offset,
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
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        # A user may have put a predictor of their own in the place of ours.
        if getattr(self, "max_offset", None) is not None:
            changed.append("max_offset")
        return text + "".join(f", {name}={getattr(self, name)}" for name in changed)


class PackedDeformConv1d(_PackedDeformConv):
    """`PackedDeformConv2d` for (batch, channels, length) sequences, with its arguments and errors.

    Examples:
        >>> PackedDeformConv1d(4, 6, 3, padding=1, max_offset=8)(torch.randn(1, 4, 50)).shape
        torch.Size([1, 6, 50])
    """

    _rank = 1


class PackedDeformConv2d(_PackedDeformConv):
    """A deformable convolution that predicts its own offsets and mask.

    It takes the arguments of `nn.Conv2d`, without `padding_mode`, and those below. The predictor is
    a convolution of the layer's own geometry, which starts at zero, so a fresh layer equals an
    `nn.Conv2d`. `layer.predictor(input)` gives the offset and the mask.

    Args:
        offset_groups: how many equal parts of the input's channels have their own offsets and mask.
        modulated: whether there is a mask, as in DCNv2. It is 2 * sigmoid of its prediction.
        guide_channels: the channels from which the offsets are predicted, if not `in_channels`.
        max_offset: keeps each coordinate of each offset within this many pixels, smoothly: a
            prediction p becomes `max_offset * tanh(p / max_offset)`. It is not in the state dict.

    Raises:
        ArgumentError: if a size or `max_offset` is out of range, or a number of groups does not
            divide the channels.

    Examples:
        >>> PackedDeformConv2d(4, 6, 3, padding=1)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 6, 8, 8])
    """

    _rank = 2


class PackedDeformConv3d(_PackedDeformConv):
    """`PackedDeformConv2d` for volumes, with its arguments and errors.

    Its input is (batch, in_channels, depth, height, width).

    Examples:
        >>> PackedDeformConv3d(4, 6, 3, padding=1)(torch.randn(1, 4, 3, 8, 8)).shape
        torch.Size([1, 6, 3, 8, 8])
    """

    _rank = 3
