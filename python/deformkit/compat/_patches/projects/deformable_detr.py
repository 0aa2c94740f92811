"""Deformable DETR's attention, which Mask2Former, OneFormer, DINOv3 and many forks have copied."""

from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.attention import GRID_SAMPLE, KERNELS, PIXELS_LAST
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule


def _supply_extension(changes: Changes) -> None:
    """DINOv3 keeps None in its place if it was imported before the patch."""
    if vars(changes.module).get("MSDA", ...) is None:
        stand_in = stand_ins.make("MultiScaleDeformableAttention", KERNELS)
        changes.set(changes.module, "MSDA", stand_in)


EXTENSION = Rule(kernels=KERNELS)
FUNCTION = Rule(
    functions={"ms_deform_attn_core_pytorch": [GRID_SAMPLE, PIXELS_LAST]},
    is_shared_name=True,
    also=_supply_extension,
)
