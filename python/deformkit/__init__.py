"""Deformable convolution and its relatives."""

from deformkit import _library
from deformkit._conv import deform_conv1d, deform_conv2d, deform_conv3d
from deformkit._modules import (
    DeformConv1d,
    DeformConv2d,
    DeformConv3d,
    PackedDeformConv1d,
    PackedDeformConv2d,
    PackedDeformConv3d,
)

__all__ = [
    "DeformConv1d",
    "DeformConv2d",
    "DeformConv3d",
    "PackedDeformConv1d",
    "PackedDeformConv2d",
    "PackedDeformConv3d",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
]

_library.load_library("cpu")
