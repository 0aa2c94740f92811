"""Deformable convolution and its relatives."""

# First, because the other modules fail obscurely on an old PyTorch.
from deformkit import _torch_version  # noqa: F401

# isort: split
from deformkit import _saved_names, compat
from deformkit._conv.functions import deform_conv1d, deform_conv2d, deform_conv3d
from deformkit._gather.functions import deform_aggregate2d, multi_scale_deform_attn
from deformkit._runtime.checks import ArgumentError
from deformkit._runtime.export import export_as
from deformkit._runtime.library import FallbackWarning
from deformkit._tools.convert import convert
from deformkit._tools.explain import explain
from deformkit._tools.offset_report import offset_report
from deformkit._tools.points import offset_from_flow, sampling_points
from deformkit.compat._patches.functions import (
    patch,
    patch_mmcv,
    patch_torchvision,
    patch_transformers,
)
from deformkit.layers.aggregation import DeformAggregate2d
from deformkit.layers.attention import MultiScaleDeformAttn
from deformkit.layers.conv import DeformConv1d, DeformConv2d, DeformConv3d
from deformkit.layers.packed_conv import PackedDeformConv1d, PackedDeformConv2d, PackedDeformConv3d

__all__ = [
    "ArgumentError",
    "DeformAggregate2d",
    "DeformConv1d",
    "DeformConv2d",
    "DeformConv3d",
    "FallbackWarning",
    "MultiScaleDeformAttn",
    "PackedDeformConv1d",
    "PackedDeformConv2d",
    "PackedDeformConv3d",
    "compat",
    "convert",
    "deform_aggregate2d",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "explain",
    "export_as",
    "multi_scale_deform_attn",
    "offset_from_flow",
    "offset_report",
    "patch",
    "patch_mmcv",
    "patch_torchvision",
    "patch_transformers",
    "sampling_points",
]
__version__ = "0.3.0"

_saved_names.install({name: globals()[name] for name in __all__})
