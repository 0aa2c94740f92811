"""RF-DETR, whose value is (batch, heads, channels, pixels)."""

from deformkit.compat._patches.attention import PIXELS_LAST
from deformkit.compat._patches.rule import Rule

FUNCTION = Rule(functions={"ms_deform_attn_core_pytorch": [PIXELS_LAST]})
