"""mmcv, with or without its extension, and BEVFormer, which calls that extension itself."""

import sys
from typing import Any

import torch
from torch import Tensor

from deformkit.compat import mmcv as ours
from deformkit.compat._detection import MMCV_KERNELS
from deformkit.compat._patches import attention, stand_ins
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule

_ATTENTION = "MultiScaleDeformableAttention"


def _attention_backward(*arguments: Any, im2col_step: int = 64) -> None:
    """The three tensors after grad_output are the caller's, to be filled."""
    gradients = attention.KERNELS["ms_deform_attn_backward"](*arguments[:6], im2col_step)
    for result, gradient in zip(arguments[6:9], gradients, strict=True):
        result.copy_(gradient)


def _widened(tensor: Tensor) -> Tensor:
    """torchvision lacks 16-bit kernels for some devices."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """With an offset of 1, a box includes its last row and column."""
    from torchvision.ops import nms

    boxes = _widened(boxes)
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    return nms(boxes, scores.to(boxes.dtype), iou_threshold)


def _roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    from torchvision.ops import roi_align

    if pool_mode != "avg":
        stand_ins.unsupplied(f"roi_align with {pool_mode=}", "the full build of mmcv._ext")()
    maps, options = _widened(input), (output_size, spatial_scale, sampling_ratio, aligned)
    return roi_align(maps, rois.to(maps.dtype), *options).to(input.dtype)


def _supply_the_rest(changes: Changes) -> None:
    """A real extension keeps its own. mmcv's report on the environment asks for the versions."""
    if stand_ins.is_stand_in(changes.module):
        versions = ("get_compiler_version", "get_compiling_cuda_version")
        vars(changes.module).update(dict.fromkeys(versions, lambda: "n/a"), nms=_nms)


def _supply_roi_align(changes: Changes) -> None:
    if stand_ins.is_stand_in(changes.module.ext_module):
        changes.switch_apply("RoIAlignFunction", _roi_align)


def _pass_the_layer_on(changes: Changes) -> None:
    """This module offers the layer too, unless it was imported while mmcv.ops could not be."""
    bricks = sys.modules.get("mmcv.cnn.bricks.transformer")
    if bricks is not None and not hasattr(bricks, _ATTENTION):
        changes.set(bricks, _ATTENTION, getattr(changes.module, _ATTENTION))


EXTENSION = Rule(
    kernels={
        "ms_deform_attn_forward": ours.MultiScaleDeformableAttnFunction.apply,
        "ms_deform_attn_backward": _attention_backward,
        "deform_roi_pool_forward": MMCV_KERNELS["deform_roi_pool_forward"],
        "deform_roi_pool_backward": MMCV_KERNELS["deform_roi_pool_backward"],
    },
    also=_supply_the_rest,
)
CONV = Rule(applies={"DeformConv2dFunction": ours.deform_conv2d})
MODULATED_CONV = Rule(applies={"ModulatedDeformConv2dFunction": ours.modulated_deform_conv2d})
ATTENTION = Rule(
    functions={"multi_scale_deformable_attn_pytorch": [attention.GRID_SAMPLE]},
    exports_ours=True,
    applies={"MultiScaleDeformableAttnFunction": ours.MultiScaleDeformableAttnFunction.apply},
    also=_pass_the_layer_on,
)
ROI_ALIGN = Rule(also=_supply_roi_align)
