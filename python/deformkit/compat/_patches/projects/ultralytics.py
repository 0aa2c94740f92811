"""Ultralytics' RT-DETR. Newer releases fold levels and points into one axis."""

from deformkit.compat._patches.attention import FOLDED_POINTS, GRID_SAMPLE
from deformkit.compat._patches.rule import Rule

UTILS = Rule(functions={"multi_scale_deformable_attn_pytorch": [FOLDED_POINTS, GRID_SAMPLE]})
