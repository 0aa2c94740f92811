"""What the attention layers of mmcv and DCNv4 have in common. Both descend from Deformable DETR."""

from typing import Any

from torch import Tensor

from deformkit._runtime.checks import check_rank, sizes_are_comparable
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.layers.attention import AttentionBase
from deformkit.layers.projections import check_layer_input


class AttentionLayer(AttentionBase):
    """Calls the operator as the originals call their kernel."""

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
        layer, (shapes, starts) = type(self).__name__, levels
        if sizes_are_comparable():
            check_layer_input(layer, "query", query, self.sampling_offsets)
            check_rank(layer, "query", query, 3, "(batch, queries, channels)")
            self._check_places(query, references, shapes)
        attended = attend(
            sampling_locations=self._locations(query, references, shapes),
            attention_weights=self._weights(query),
            value=self._values(value, padding_mask),
            value_spatial_shapes=shapes,
            edge_gradient=edge_gradient,
        )
        check_level_starts(layer, shapes, starts)
        return self.output_proj(attended)
