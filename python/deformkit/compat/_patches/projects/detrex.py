"""detrex, whose extension holds the attention of Deformable DETR and InternImage's DCNv3."""

from deformkit.compat._patches import attention
from deformkit.compat._patches.projects import internimage
from deformkit.compat._patches.rule import Rule

EXTENSION = Rule(kernels={**attention.KERNELS, **internimage.EXTENSION.kernels})
ATTENTION = Rule(
    functions={"multi_scale_deformable_attn_pytorch": [attention.GRID_SAMPLE]},
    dummies=["MultiScaleDeformableAttention"],
)
DCNV3 = Rule(functions=internimage.FUNCTION.functions, dummies=["DCNv3"])
