"""GroundingDINO: its repository, its package on PyPI, and the copy in Grounded-SAM-2."""

from deformkit.compat._patches.attention import GRID_SAMPLE, KERNELS
from deformkit.compat._patches.rule import Rule
from deformkit.compat.mmcv import MultiScaleDeformableAttnFunction

EXTENSION = Rule(kernels=KERNELS)
ATTENTION = Rule(
    functions={"multi_scale_deformable_attn_pytorch": [GRID_SAMPLE]},
    # If the module was imported before the patch, this function has no extension to call.
    applies={"MultiScaleDeformableAttnFunction": MultiScaleDeformableAttnFunction.apply},
)
