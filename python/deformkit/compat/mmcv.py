"""The deformable operators of `mmcv.ops`, with its arguments and checkpoints. It needs no mmcv."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, Optional, TypeVar, cast

from torch import Tensor, nn

from deformkit._runtime.arguments import PerAxis
from deformkit._runtime.checks import check_count, check_divides, fail
from deformkit._runtime.internals import is_scripting
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.compat._attention_layer import AttentionLayer
from deformkit.compat._conv_call import convolve
from deformkit.compat._conv_layer import (
    ConvLayer,
    ModulatedPack,
    OffsetPack,
    OptionError,
    refuse_bias,
    rename_predictor,
)
from deformkit.compat._mmengine import teach_mmengine
from deformkit.layers.projections import check_layer_input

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

_Init = TypeVar("_Init", bound=Callable[..., None])
_ATTENTION = "MultiScaleDeformableAttention"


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
    bias: Optional[Tensor] = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Deformable convolution v2. An oversized offset or mask goes through `legacy_offset_view`.

    It has the shapes and errors of `deform_conv2d`, and `mask` has half the offset's channels.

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
        # However a layer is made or loaded, mmengine must know it, or drop its offsets' own rate.
        teach_mmengine(_Layer)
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
            rename_predictor(state_dict, f"{prefix[:-1]}_offset", f"{prefix}conv_offset")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class DeformConv2d(_Layer):
    """A layer around `deform_conv2d`, which gives the shapes of its input and offset.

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
    """A layer around `modulated_deform_conv2d`, with the errors of `DeformConv2d`.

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


class MultiScaleDeformableAttnFunction:
    """`deformkit.multi_scale_deform_attn` behind the original's `apply`.

    It has that function's shapes and errors.

    Examples:
        >>> shapes, starts = torch.tensor([[4, 4], [2, 2]]), torch.tensor([0, 16])
        >>> value = torch.randn(1, 20, 2, 8)
        >>> locations, weights = torch.rand(1, 5, 2, 2, 4, 2), torch.rand(1, 5, 2, 2, 4)
        >>> MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights).shape
        torch.Size([1, 5, 16])
    """

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int = 64,
    ) -> Tensor:
        """The levels must follow one another in `value`. `im2col_step` has no effect."""
        output = attend(value, value_spatial_shapes, sampling_locations, attention_weights, False)
        op = "MultiScaleDeformableAttnFunction"
        check_level_starts(op, value_spatial_shapes, value_level_start_index)
        return output


class MultiScaleDeformableAttention(AttentionLayer):
    """The attention layer of Deformable DETR, with dropout and a residual connection.

    As in mmcv, `norm_cfg` and `init_cfg` are only stored. `im2col_step` has no effect.

    `reference_points`, `spatial_shapes` and `key_padding_mask` are as in
    `deformkit.MultiScaleDeformAttn`. The result has the query's shape.

    Raises:
        ArgumentError: if a count is below 1, or the heads do not divide the channels.

    Examples:
        >>> layer = MultiScaleDeformableAttention(16, num_heads=2, num_levels=1)
        >>> query, points = torch.randn(4 * 4, 1, 16), torch.rand(1, 4 * 4, 1, 2)
        >>> layer(query, reference_points=points, spatial_shapes=torch.tensor([[4, 4]])).shape
        torch.Size([16, 1, 16])
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: dict[str, Any] | None = None,
        init_cfg: Any = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        value_dims = int(embed_dims * value_proj_ratio)
        check_divides(_ATTENTION, "num_heads", num_heads, "embed_dims", embed_dims)
        check_divides(
            _ATTENTION, "num_heads", num_heads, "embed_dims * value_proj_ratio", value_dims
        )
        check_count(_ATTENTION, "num_levels", num_levels)
        check_count(_ATTENTION, "num_points", num_points)
        self.embed_dims, self.num_heads = embed_dims, num_heads
        self.num_levels, self.num_points = num_levels, num_points
        self.im2col_step, self.batch_first = im2col_step, batch_first
        self.norm_cfg, self.init_cfg = norm_cfg, copy.deepcopy(init_cfg)
        self.dropout = nn.Dropout(dropout)
        self._add_projections(embed_dims, value_dims)
        self._is_init = False
        self.init_weights()

    @property
    def is_init(self) -> bool:
        """mmengine initialises a model's layers unless they have this flag."""
        return self._is_init

    @is_init.setter
    def is_init(self, value: bool) -> None:
        self._is_init = value

    def init_weights(self) -> None:
        AttentionLayer.reset_parameters(self)
        self._is_init = True

    def _samples(self) -> tuple[int, int, int]:
        return self.num_heads, self.num_levels, self.num_points

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`query` and `value` are (length, batch, embed_dims), unless the layer is `batch_first`.

        `value` and `identity` default to `query`. `key` and other keywords are ignored.
        """
        if "residual" in kwargs:
            message = f"{_ATTENTION}: residual is the old name of identity"
            if identity is not None:
                raise OptionError(f"{message}, but both are given. Keep identity.")
            warnings.warn(f"{message}.", DeprecationWarning, stacklevel=2)
            identity = kwargs["residual"]
        if reference_points is None or spatial_shapes is None:
            fail(_ATTENTION, "reference_points and spatial_shapes must both be given, by keyword.")
        value_name, value = ("query", query) if value is None else ("value", value)
        check_layer_input(_ATTENTION, "query", query, None)
        check_layer_input(_ATTENTION, value_name, value, self.value_proj)
        identity = query if identity is None else identity
        query = query if query_pos is None else query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)

        levels = (spatial_shapes, level_start_index)
        # mmcv runs its kernel on a GPU and grid_sample on the CPU, and their edge gradients differ.
        output = self._attend(
            query, value, key_padding_mask, reference_points, levels, not value.is_cuda
        )
        update: Tensor = self.dropout(output if self.batch_first else output.transpose(0, 1))
        return update + identity
