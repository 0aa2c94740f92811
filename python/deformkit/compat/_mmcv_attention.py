"""mmcv's multi-scale deformable attention."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from deformkit._conv.layers import check_count, check_divides
from deformkit._runtime.checks import fail, shape_text
from deformkit.compat._aggregate_layer import reset_projection
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.compat._conv_layer import OptionError, zero_
from deformkit.compat._legacy_view import plain_sizes

_LAYER = "MultiScaleDeformableAttention"


class MultiScaleDeformableAttnFunction:
    """`deformkit.multi_scale_deform_attn` behind the original's `apply`."""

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


class MultiScaleDeformableAttention(nn.Module):
    """The attention layer of Deformable DETR, with dropout and a residual connection.

    As in mmcv, `norm_cfg` and `init_cfg` are only stored. `im2col_step` has no effect.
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
        samples = num_heads * num_levels * num_points
        self.sampling_offsets = nn.Linear(embed_dims, 2 * samples)
        self.attention_weights = nn.Linear(embed_dims, samples)
        self.value_proj = nn.Linear(embed_dims, value_dims)
        self.output_proj = nn.Linear(value_dims, embed_dims)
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
        zero_(self.sampling_offsets)
        zero_(self.attention_weights)
        angles = torch.arange(self.num_heads, dtype=torch.float32) * (math.tau / self.num_heads)
        rays = torch.stack([angles.cos(), angles.sin()], 1)
        rays /= rays.abs().amax(1, keepdim=True)
        points = rays[:, None, None] * torch.arange(1, self.num_points + 1)[:, None]
        with torch.no_grad():
            self.sampling_offsets.bias.copy_(points.expand(-1, self.num_levels, -1, -1).flatten())
        reset_projection(self.value_proj)
        reset_projection(self.output_proj)
        self._is_init = True

    def _locations(self, offsets: Tensor, references: Tensor, spatial_shapes: Tensor) -> Tensor:
        if references.dim() != 4 or plain_sizes(references.shape[3:])[0] not in (2, 4):
            fail(
                _LAYER,
                "reference_points must be (batch, queries, levels, 2) for points, or end in 4 for "
                f"boxes, but is {shape_text(references.shape)}.",
            )
        references = references[:, :, None, :, None]
        if plain_sizes(references.shape[5:]) == [2]:
            return references + offsets / spatial_shapes.flip(1)[:, None]
        return references[..., :2] + offsets / (2 * self.num_points) * references[..., 2:]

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

        maps = self.value_proj(value)
        if key_padding_mask is not None:
            maps = maps.masked_fill(key_padding_mask.unsqueeze(2), 0)
        samples = (*query.shape[:2], self.num_heads, self.num_levels, self.num_points)
        offsets = self.sampling_offsets(query).reshape(*samples, 2)
        scores = self.attention_weights(query).reshape(*samples).flatten(3)
        # mmcv runs its kernel on a GPU and grid_sample on the CPU, and their edge gradients differ.
        output = attend(
            maps.reshape(*maps.shape[:2], self.num_heads, maps.shape[2] // self.num_heads),
            spatial_shapes,
            self._locations(offsets, reference_points, spatial_shapes),
            scores.softmax(3).reshape(samples),
            edge_gradient=not maps.is_cuda,
        )
        check_level_starts(_LAYER, spatial_shapes, level_start_index)
        output = self.output_proj(output)
        update: Tensor = self.dropout(output if self.batch_first else output.transpose(0, 1))
        return update + identity
