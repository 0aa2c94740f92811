"""mmcv's multi-scale deformable attention."""

import copy
import warnings
from typing import Any

from torch import Tensor, nn

from deformkit._runtime.checks import check_count, check_divides, fail
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.compat._attention_layer import AttentionLayer
from deformkit.compat._conv_layer import OptionError

_LAYER = "MultiScaleDeformableAttention"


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
        check_divides(_LAYER, "num_heads", num_heads, "embed_dims", embed_dims)
        check_divides(_LAYER, "num_heads", num_heads, "embed_dims * value_proj_ratio", value_dims)
        check_count(_LAYER, "num_levels", num_levels)
        check_count(_LAYER, "num_points", num_points)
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
        """Each head looks in its own direction, with its points on squares 1, 2, ... pixels out."""
        self._draw_parameters()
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
            message = f"{_LAYER}: residual is the old name of identity"
            if identity is not None:
                raise OptionError(f"{message}, but both are given. Keep identity.")
            warnings.warn(f"{message}.", DeprecationWarning, stacklevel=2)
            identity = kwargs["residual"]
        if reference_points is None or spatial_shapes is None:
            fail(_LAYER, "reference_points and spatial_shapes must both be given, by keyword.")
        value = query if value is None else value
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
