"""Deformable convolution in float64 NumPy, with the gradients written out.

It shares nothing with the package: no autograd, and coordinates are plain sums of floats.
"""

import itertools

import numpy as np
import torch


def _array(tensor):
    return None if tensor is None else tensor.detach().cpu().double().resolve_neg().numpy()


def _corners(position, size):
    """For positions (axis, sample): each corner's samples, pixels, coefficient and its slopes."""
    lower = np.floor(position)
    for upper in itertools.product((0, 1), repeat=len(size)):
        upper = np.array(upper)[:, None]
        pixel = (lower + upper).astype(np.int64)
        exists = ((pixel >= 0) & (pixel < size)).all(0)
        factors = np.where(upper, position - lower, 1 - (position - lower))[:, exists]
        slopes = [
            (2 * upper[axis] - 1) * np.delete(factors, axis, 0).prod(0) for axis in range(len(size))
        ]
        flat = np.ravel_multi_index(tuple(pixel[:, exists]), size[:, 0])
        yield exists, flat, factors.prod(0), np.array(slopes)


def reference_conv(tensors, grad_output, stride, padding_begin, dilation, edge_gradient=True):
    """The output, and the gradient of each of `tensors` that is not None, by name."""
    image, offset, weight, bias, mask = (
        _array(tensors[name]) for name in ("input", "offset", "weight", "bias", "mask")
    )
    batch, channels = image.shape[:2]
    out_channels, per_group, *kernel = weight.shape
    size, out_size = np.array(image.shape[2:])[:, None], offset.shape[2:]
    rank, taps, pixels = len(kernel), int(np.prod(kernel)), int(np.prod(out_size))
    groups, offset_groups = channels // per_group, offset.shape[1] // (rank * taps)

    image = image.reshape(batch, offset_groups, channels // offset_groups, int(size.prod()))
    offset = offset.reshape(batch, offset_groups, taps, rank, pixels)
    scale = np.ones_like(offset[:, :, :, 0])
    if mask is not None:
        scale = mask.reshape(scale.shape)
    weight = weight.reshape(groups, out_channels // groups, per_group, taps)
    upstream = _array(grad_output).reshape(batch, groups, out_channels // groups, pixels)
    found = {
        "output": np.zeros_like(upstream),
        "input": np.zeros_like(image),
        "offset": np.zeros_like(offset),
        "weight": np.zeros_like(weight),
        "bias": upstream.sum((0, 3)),
        "mask": np.zeros_like(scale),
    }
    origin = np.indices(out_size).reshape(rank, pixels) * np.c_[list(stride)]

    for n, (tap, place) in itertools.product(range(batch), enumerate(np.ndindex(*kernel))):
        pull = (weight[..., tap].transpose(0, 2, 1) @ upstream[n]).reshape(*image.shape[1:3], -1)
        column = np.zeros_like(pull)
        regular = origin + np.c_[np.multiply(place, dilation) - padding_begin]
        for g in range(offset_groups):
            position = regular + offset[n, g, tap]
            above = position >= -1 if edge_gradient else position > -1
            inside = np.flatnonzero((above & (position < size)).all(0))
            for exists, flat, coefficient, slopes in _corners(position[:, inside], size):
                at = inside[exists]
                values, m, q = image[n, g][:, flat], scale[n, g, tap, at], pull[g][:, at]
                column[g][:, at] += m * coefficient * values
                np.add.at(found["input"][n, g].T, flat, (m * coefficient * q).T)
                found["mask"][n, g, tap, at] += coefficient * (q * values).sum(0)
                found["offset"][n, g, tap][:, at] += m * slopes * (q * values).sum(0)
            undefined = np.isnan(position).any(0)
            for array in (column[g], found["mask"][n, g, tap], found["offset"][n, g, tap]):
                array[..., undefined] = np.nan
        column = column.reshape(groups, per_group, pixels)
        found["output"][n] += weight[..., tap] @ column
        found["weight"][..., tap] += upstream[n] @ column.transpose(0, 2, 1)

    if bias is not None:
        found["output"] += bias.reshape(groups, -1, 1)
    models = {"output": grad_output, **tensors}
    return {
        name: torch.from_numpy(found[name]).reshape(model.shape)
        for name, model in models.items()
        if model is not None
    }
