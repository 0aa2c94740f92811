"""The operators in float64 NumPy, from their definitions. They share no code with the package."""

import itertools

import numpy as np


def interpolate(image, *coordinates):
    """`image` is (channels, *size) with zeros around it. The result is (channels, *positions)."""
    total = 0
    for corner in itertools.product((0, 1), repeat=len(coordinates)):
        weight, index = 1, []
        for step, position, length in zip(corner, coordinates, image.shape[1:], strict=True):
            pixel = np.floor(position) + step
            weight = weight * (1 - np.abs(position - pixel)) * ((pixel >= 0) & (pixel < length))
            index.append(pixel.clip(0, length - 1).astype(int))
        total = total + weight * image[(slice(None), *index)].astype(np.float64)
    return total


def deform_conv(input, weight, offset, bias=None, mask=None, strides=1, pads=0, dilations=1):
    """`pads` are those at the beginning. The offset gives the size of the output."""
    batch, channels, *size = input.shape
    rank, kernel, output = len(size), weight.shape[2:], offset.shape[2:]
    strides, pads, dilations = (np.broadcast_to(v, rank) for v in (strides, pads, dilations))
    taps = list(np.ndindex(*kernel))
    offset = offset.astype(np.float64).reshape(batch, -1, len(taps), rank, *output)
    scales = np.ones_like(offset[:, :, :, 0])
    scales = scales if mask is None else mask.reshape(scales.shape)
    parts = np.split(np.arange(channels), offset.shape[1])
    samples, pixels = np.zeros((batch, channels, len(taps), *output)), np.indices(output)
    for n, g, t in np.ndindex(*offset.shape[:3]):
        places = [
            pixels[a] * strides[a] - pads[a] + taps[t][a] * dilations[a] + offset[n, g, t, a]
            for a in range(rank)
        ]
        samples[n, parts[g], t] = interpolate(input[n, parts[g]], *places) * scales[n, g, t]
    groups = channels // weight.shape[1]
    matrices = weight.astype(np.float64).reshape(groups, len(weight) // groups, -1)
    sums = matrices @ samples.reshape(batch, groups, matrices.shape[2], -1)
    sums = sums.reshape(batch, len(weight), *output)
    return sums if bias is None else sums + bias.reshape(-1, *[1] * rank)


def attention(value, levels, locations, weights, points):
    """`locations` is (batch, queries, heads, all points, 2), as (x, y) from 0 to 1."""
    batch, queries, heads, _ = weights.shape
    output = np.zeros((batch, queries, heads, value.shape[3]))
    maps = np.split(value, np.cumsum([h * w for h, w in levels])[:-1], axis=1)
    level_of = np.repeat(np.arange(len(levels)), points)
    for n, head, point in np.ndindex(batch, heads, len(level_of)):
        height, width = levels[level_of[point]]
        image = maps[level_of[point]][n, :, head].T.reshape(-1, height, width)
        x, y = locations[n, :, head, point].astype(np.float64).T
        samples = interpolate(image, y * height - 0.5, x * width - 0.5)
        output[n, :, head] += (samples * weights[n, :, head, point]).T
    return output.reshape(batch, queries, -1)


def dcn_v3(input, offset, mask, kernel, stride, pad, dilation, groups, scale, remove_center):
    """Channels last. Each pair of options is (height, width), and each offset is (dx, dy)."""
    batch, rows, columns, _ = offset.shape
    taps = [(i, j) for j in range(kernel[1]) for i in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    offset = offset.astype(np.float64).reshape(batch, rows, columns, groups, len(taps), 2)
    mask = mask.reshape(offset.shape[:-1])
    images = input.reshape(*input.shape[:3], groups, -1).transpose(0, 3, 4, 1, 2)
    output, pixels = np.zeros((*images.shape[:3], rows, columns)), np.indices((rows, columns))
    for n, g, t in np.ndindex(batch, groups, len(taps)):
        places = []
        for a in (0, 1):
            centre = dilation[a] * (kernel[a] - 1) // 2
            shift = taps[t][a] * dilation[a] - centre + offset[n, :, :, g, t, 1 - a]
            places.append(pixels[a] * stride[a] - pad[a] + centre + scale * shift)
        output[n, g] += interpolate(images[n, g], *places) * mask[n, :, :, g, t]
    return output.transpose(0, 3, 4, 1, 2).reshape(batch, rows, columns, -1)
