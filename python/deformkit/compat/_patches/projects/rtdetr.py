"""RT-DETR, RT-DETRv2 and their descendant D-FINE."""

from deformkit.compat._patches.attention import GRID_SAMPLE, POINTS_PER_LEVEL
from deformkit.compat._patches.rule import Rule

UTILS = Rule(
    functions={
        "deformable_attention_core_func": [GRID_SAMPLE],
        "deformable_attention_core_func_v2": POINTS_PER_LEVEL,
    }
)
