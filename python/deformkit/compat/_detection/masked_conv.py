"""The two ends of mmcv's convolution at chosen pixels of one image, which has no backward pass."""

import torch
from torch import Tensor

from deformkit._runtime.checks import check_floats, check_shape, fail

_OP = "masked_conv2d"


def _check(im: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, col: Tensor, taps: int) -> None:
    check_floats(_OP, im=(im, (1, "channels", "height", "width")), col=(col, ("rows", "pixels")))
    check_shape(_OP, "col", col, im.shape[1] * taps, "pixels")
    check_shape(_OP, "mask_h_idx", mask_h_idx, col.shape[1])
    check_shape(_OP, "mask_w_idx", mask_w_idx, col.shape[1])


def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    _check(im, mask_h_idx, mask_w_idx, col, kernel_h * kernel_w)
    # Every tap outside the image reads a frame of zeros, one pixel wide.
    framed = torch.nn.functional.pad(im[0], (1, 1, 1, 1))
    rows = mask_h_idx + torch.arange(kernel_h, device=im.device)[:, None, None] + 1 - pad_h
    columns = mask_w_idx + torch.arange(kernel_w, device=im.device)[:, None] + 1 - pad_w
    taps = framed[:, rows.clamp(0, im.shape[2] + 1), columns.clamp(0, im.shape[3] + 1)]
    col.copy_(taps.flatten(0, 2))


def masked_col2im_forward(
    col: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    im: Tensor,
    height: int,
    width: int,
    channels: int,
) -> None:
    _check(im, mask_h_idx, mask_w_idx, col, 1)
    check_shape(_OP, "im", im, 1, channels, height, width)
    if ((mask_h_idx < 0) | (mask_h_idx >= height) | (mask_w_idx < 0) | (mask_w_idx >= width)).any():
        fail(
            _OP,
            f"the mask must lie within the output, {height}x{width}, but chooses pixels outside. "
            "The padding must keep the input's size.",
        )
    im[0][:, mask_h_idx, mask_w_idx] = col.to(im.dtype)
