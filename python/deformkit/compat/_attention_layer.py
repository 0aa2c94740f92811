"""What the attention layers of mmcv and DCNv4 have in common. Both descend from Deformable DETR."""

from typing import Any

from torch import Tensor

from deformkit._runtime.checks import fail, plain_sizes, shape_text
from deformkit.compat._attention_call import attend, check_level_starts
from deformkit.layers.attention import AttentionBase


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
        if references.dim() != 4 or plain_sizes(references.shape[3:])[0] not in (2, 4):
            fail(
                type(self).__name__,
                "reference_points must be (batch, queries, levels, 2) for points, or end in 4 for "
                f"boxes, but is {shape_text(references.shape)}.",
            )
        values = self._values(value, padding_mask)
        locations = self._locations(query, references, levels[0])
        output = attend(values, levels[0], locations, self._weights(query), edge_gradient)
        check_level_starts(type(self).__name__, *levels)
        return self.output_proj(output)
