"""A small instance of every public layer, and a call of it."""

import torch

import deformkit
from deformkit.compat import basicsr, dcn_v2, dcnv3, dcnv4, mmcv

IMAGE, OFFSET, MASK = (1, 2, 3, 4), (1, 8, 2, 3), (1, 4, 2, 3)
CONV = (2, 2, 2, 1, 0)
LEVELS = torch.tensor([[2, 3]])
# Each class has the arguments of its constructor, and those of a call. A tuple is a tensor's shape.
LAYERS = {
    deformkit.DeformAggregate2d: ((4, 2, 2, 1, 1, 2), [(1, 2, 3, 4)]),
    deformkit.MultiScaleDeformAttn: ((4, 2, 1, 2), [(1, 3, 4), (1, 6, 4), (1, 3, 1, 2), LEVELS]),
    deformkit.DeformConv1d: (CONV, [(1, 2, 4), (1, 2, 3), (1, 2, 3)]),
    deformkit.DeformConv2d: (CONV, [IMAGE, OFFSET, MASK]),
    deformkit.DeformConv3d: (CONV, [(1, 2, 2, 2, 3), (1, 24, 1, 1, 2), (1, 8, 1, 1, 2)]),
    deformkit.PackedDeformConv1d: (CONV, [(1, 2, 4)]),
    deformkit.PackedDeformConv2d: (CONV, [IMAGE]),
    deformkit.PackedDeformConv3d: ((2, 2, (1, 2, 1)), [(1, 2, 2, 2, 3)]),
    basicsr.DeformConv: (CONV, [IMAGE, OFFSET]),
    basicsr.DeformConvPack: (CONV, [IMAGE]),
    basicsr.ModulatedDeformConv: (CONV, [IMAGE, OFFSET, MASK]),
    basicsr.ModulatedDeformConvPack: (CONV, [IMAGE]),
    dcn_v2.DCNv2: (CONV, [IMAGE, OFFSET, MASK]),
    dcn_v2.DCN: (CONV, [IMAGE]),
    dcnv3.DCNv3: ((4, 3, None, 1, 1, 1, 1, 1.0, "GELU", "LN", True), [(1, 2, 3, 4)]),
    dcnv4.DCNv4: ((4, 3, 1, 1, 1, 1, 1.0, 3, True), [(1, 4, 4)]),
    dcnv4.FlashDeformAttn: ((4, 1, 2, 2), [(1, 3, 4), (1, 3, 1, 2), (1, 6, 4), LEVELS, None]),
    mmcv.DeformConv2d: (CONV, [IMAGE, OFFSET]),
    mmcv.DeformConv2dPack: (CONV, [IMAGE]),
    mmcv.ModulatedDeformConv2d: (CONV, [IMAGE, OFFSET, MASK]),
    mmcv.ModulatedDeformConv2dPack: (CONV, [IMAGE]),
    mmcv.MultiScaleDeformableAttention: (
        (4, 2, 1, 2),
        [(6, 1, 4), *[None] * 5, (1, 6, 1, 2), LEVELS],
    ),
}


def layer_inputs(arguments):
    return [torch.rand(value) if isinstance(value, tuple) else value for value in arguments]
