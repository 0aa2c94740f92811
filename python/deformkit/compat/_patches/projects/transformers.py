"""Hugging Face's models. Each model's file has its own copy of the attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deformkit.compat._attention_call import attend
from deformkit.compat._patches.attention import GRID_SAMPLE, POINTS_PER_LEVEL, example
from deformkit.compat._patches.rule import Form, Rule


def _layer_forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Sequence[tuple[int, int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _layer_examples() -> list[list[Any]]:
    value, shapes, *coordinates = example()
    return [[None, value, shapes, shapes.tolist(), None, *coordinates, 64]]


MODEL = Rule(
    functions={
        "MultiScaleDeformableAttention.forward": [Form(_layer_forward, _layer_examples)],
        "multi_scale_deformable_attention": [GRID_SAMPLE],
        "multi_scale_deformable_attention_v2": POINTS_PER_LEVEL,
    },
    exports_ours=True,
    is_shared_name=True,
)
