"""Deformable convolution and its relatives."""

# First, because the other modules fail obscurely on an old PyTorch.
from deformkit import _torch_version  # noqa: F401

# isort: split
from deformkit import _cuda, _library, compat
from deformkit._conv import deform_conv1d, deform_conv2d, deform_conv3d
from deformkit._convert import convert
from deformkit._explain import explain
from deformkit._gather import deform_aggregate2d, multi_scale_deform_attn
from deformkit._modules import DeformConv1d, DeformConv2d, DeformConv3d
from deformkit._offset_report import offset_report
from deformkit._packed_modules import PackedDeformConv1d, PackedDeformConv2d, PackedDeformConv3d
from deformkit._points import offset_from_flow, sampling_points
from deformkit.compat._patch_mmcv import patch_mmcv
from deformkit.compat._patch_torchvision import patch_torchvision
from deformkit.compat._patch_transformers import patch_transformers

__all__ = [
    "DeformConv1d",
    "DeformConv2d",
    "DeformConv3d",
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
    "multi_scale_deform_attn",
    "offset_from_flow",
    "offset_report",
    "patch_mmcv",
    "patch_torchvision",
    "patch_transformers",
    "sampling_points",
]

_library.load_library("cpu")
_cuda.load()
