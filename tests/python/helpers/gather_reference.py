"""Aggregation and attention in float64 NumPy, from their definitions, gradients written out."""

import numpy as np
import torch

from conv_reference import _array, _corners


def _one_map(pixels, size, position, weight, pull, edge_gradient):
    """One sample per query of (pixels, channels), at (y, x) `position`, and its gradients."""
    size = np.c_[list(size)]
    output, grad_pixels = np.zeros_like(pull), np.zeros_like(pixels)
    grad_position, grad_weight = np.zeros_like(position), np.zeros_like(weight)
    above = position >= -1 if edge_gradient else position > -1
    inside = np.flatnonzero((above & (position < size)).all(0))
    for exists, flat, coefficient, slopes in _corners(position[:, inside], size):
        at = inside[exists]
        share, dots = (weight[at] * coefficient)[:, None], (pull[at] * pixels[flat]).sum(1)
        output[at] += share * pixels[flat]
        np.add.at(grad_pixels, flat, share * pull[at])
        grad_weight[at] += coefficient * dots
        grad_position[:, at] += weight[at] * slopes * dots
    for array in (output, grad_weight, grad_position.T):
        array[np.isnan(position).any(0)] = np.nan
    return output, grad_pixels, grad_position, grad_weight


def _shaped_like(arrays, models):
    return [torch.from_numpy(a).reshape(m.shape) for a, m in zip(arrays, models, strict=True)]


def reference_aggregate(tensors, grad_output, options):
    """The output, and the gradients of input, offset and mask."""
    (kh, kw), (sh, sw), (ph, pw), (dh, dw) = (
        options[name] for name in ("kernel_size", "stride", "padding", "dilation")
    )
    groups, scale = options["groups"], options["offset_scale"]
    batch, height, width, channels = tensors[0].shape
    taps = [(i, j) for j in range(kw) for i in range(kh)]
    if options["remove_center"]:
        del taps[(kw // 2) * kh + kh // 2]
    u, v = np.indices(grad_output.shape[1:3]).reshape(2, -1)
    image = _array(tensors[0]).reshape(batch, height * width, groups, channels // groups)
    offset = _array(tensors[1]).reshape(batch, len(u), groups, len(taps), 2)
    mask = _array(tensors[2]).reshape(offset.shape[:-1])
    pull = _array(grad_output).reshape(batch, len(u), groups, channels // groups)
    output, grad_image, grad_offset, grad_mask = map(np.zeros_like, (pull, image, offset, mask))
    cy, cx = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    for n, g, p in np.ndindex(batch, groups, len(taps)):
        (i, j), (dx, dy) = taps[p], offset[n, :, g, p].T
        y = u * sh - ph + cy + scale * (i * dh - cy + dy)
        x = v * sw - pw + cx + scale * (j * dw - cx + dx)
        sample = (np.array([y, x]), mask[n, :, g, p], pull[n, :, g], options["edge_gradient"])
        values, pixels, position, weight = _one_map(image[n, :, g], (height, width), *sample)
        output[n, :, g] += values
        grad_image[n, :, g] += pixels
        grad_offset[n, :, g, p] = scale * position[::-1].T
        grad_mask[n, :, g, p] = weight
    return _shaped_like((output, grad_image, grad_offset, grad_mask), (grad_output, *tensors))


def reference_attention(tensors, grad_output, options):
    """The output, and the gradients of value, locations and weights."""
    value, locations, weights = map(_array, tensors)
    batch, queries, heads, levels, points = weights.shape
    shapes = np.array(torch.as_tensor(options["spatial_shapes"]).tolist())
    starts = np.r_[0, shapes.prod(1).cumsum()]
    pull = _array(grad_output).reshape(batch, queries, heads, value.shape[3])
    results = [np.zeros_like(array) for array in (pull, value, locations, weights)]
    for n, h, level, p in np.ndindex(batch, heads, levels, points):
        rows, size = slice(starts[level], starts[level + 1]), shapes[level]
        position = (locations[n, :, h, level, p, ::-1] * size - 0.5).T
        sample = (position, weights[n, :, h, level, p], pull[n, :, h], options["edge_gradient"])
        values, pixels, position, weight = _one_map(value[n, rows, h], size, *sample)
        results[0][n, :, h] += values
        results[1][n, rows, h] += pixels
        results[2][n, :, h, level, p] = (position.T * size)[:, ::-1]
        results[3][n, :, h, level, p] = weight
    return _shaped_like(results, (grad_output, *tensors))
