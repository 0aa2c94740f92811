"""The other compiled kernels that detectors with deformable layers call, in plain PyTorch.

Each has the name and the arguments of the extension's function, and fills the same outputs. The
project's own autograd functions call them, and neither autograd nor the tracer looks inside.
"""

from collections.abc import Callable
from typing import Any

import torch

from deformkit._runtime.internals import tracer_paused
from deformkit.compat._detection import carafe, focal_loss, masked_conv, nms, roi_pool

Kernel = Callable[..., Any]


def _by_name(*kernels: Kernel) -> dict[str, Kernel]:
    return {kernel.__name__: torch.no_grad()(tracer_paused()(kernel)) for kernel in kernels}


MMCV_KERNELS = _by_name(
    carafe.carafe_forward,
    carafe.carafe_backward,
    focal_loss.sigmoid_focal_loss_forward,
    focal_loss.sigmoid_focal_loss_backward,
    masked_conv.masked_im2col_forward,
    masked_conv.masked_col2im_forward,
    nms.softnms,
    roi_pool.deform_roi_pool_forward,
    roi_pool.deform_roi_pool_backward,
    roi_pool.roi_align_forward,
    roi_pool.roi_align_backward,
)
MASKRCNN_KERNELS = _by_name(
    focal_loss.sigmoid_focalloss_forward, focal_loss.sigmoid_focalloss_backward
)
# A trace sees into these, or it would keep the example's indices as constants.
MMCV_KERNELS["nms"] = nms.nms
MASKRCNN_KERNELS |= {"nms": nms.maskrcnn_nms, "ml_nms": nms.ml_nms}
