"""What the attention layers of mmcv and DCNv4 have in common. Both descend from Deformable DETR."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from deformkit._runtime.checks import fail, shape_text
from deformkit.compat._aggregate_layer import reset_projection
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.compat._conv_layer import zero_
from deformkit.compat._legacy_view import plain_sizes


class AttentionLayer(nn.Module):
    """The four projections, and all that lies between them."""

    def _samples(self) -> tuple[int, int, int]:
        """Heads, levels and points, for which each library has its own attributes."""
        raise NotImplementedError

    def _add_projections(self, channels: int, value_channels: int) -> None:
        self.sampling_offsets = nn.Linear(channels, 2 * math.prod(self._samples()))
        self.attention_weights = nn.Linear(channels, math.prod(self._samples()))
        self.value_proj = nn.Linear(channels, value_channels)
        self.output_proj = nn.Linear(value_channels, channels)

    def _draw_parameters(self) -> None:
        heads, levels, points = self._samples()
        zero_(self.sampling_offsets)
        zero_(self.attention_weights)
        angles = torch.arange(heads, dtype=torch.float32) * (math.tau / heads)
        rays = torch.stack([angles.cos(), angles.sin()], 1)
        rays /= rays.abs().amax(1, keepdim=True)
        offsets = rays[:, None, None] * torch.arange(1, points + 1)[:, None]
        with torch.no_grad():
            self.sampling_offsets.bias.copy_(offsets.expand(-1, levels, -1, -1).flatten())
        reset_projection(self.value_proj)
        reset_projection(self.output_proj)

    def _locations(self, offsets: Tensor, references: Tensor, spatial_shapes: Any) -> Tensor:
        if references.dim() != 4 or plain_sizes(references.shape[3:])[0] not in (2, 4):
            fail(
                type(self).__name__,
                "reference_points must be (batch, queries, levels, 2) for points, or end in 4 for "
                f"boxes, but is {shape_text(references.shape)}.",
            )
        references = references[:, :, None, :, None]
        if plain_sizes(references.shape[5:]) == [2]:
            if not isinstance(spatial_shapes, Tensor):
                spatial_shapes = torch.tensor(spatial_shapes)
            return references + offsets / spatial_shapes.to(offsets.device).flip(1)[:, None]
        return references[..., :2] + offsets / (2 * self._samples()[2]) * references[..., 2:]

    def _attend(
        self,
        query: Tensor,
        value: Tensor,
        padding_mask: Tensor | None,
        references: Tensor,
        levels: tuple[Any, Any],
        edge_gradient: bool,
    ) -> Tensor:
        """The batch comes first. `levels` holds their shapes and their starts."""
        heads = self._samples()[0]
        maps = self.value_proj(value)
        if padding_mask is not None:
            maps = maps.masked_fill(padding_mask.unsqueeze(2), 0)
        samples = (*query.shape[:2], *self._samples())
        offsets = self.sampling_offsets(query).reshape(*samples, 2)
        scores = self.attention_weights(query).reshape(*samples).flatten(3)
        output = attend(
            maps.reshape(*maps.shape[:2], heads, maps.shape[2] // heads),
            levels[0],
            self._locations(offsets, references, levels[0]),
            scores.softmax(3).reshape(samples),
            edge_gradient,
        )
        check_level_starts(type(self).__name__, *levels)
        return self.output_proj(output)
