"""Multi-scale deformable attention as a layer."""

import math
from typing import Any, Optional

import torch
from torch import Tensor, nn

from deformkit._gather.functions import SpatialShapes, level_arguments, multi_scale_deform_attn
from deformkit._runtime.checks import (
    check_channels_last,
    check_count,
    check_divides,
    check_tensor,
    fail,
    plain_sizes,
    shape_text,
    sizes_are_comparable,
    surely,
)
from deformkit._runtime.internals import is_scripting, is_tracing
from deformkit._runtime.portable import widened
from deformkit._torch_version import is_compiling
from deformkit.layers.conv import Device
from deformkit.layers.projections import check_layer_input, initialise


def _level_extents(spatial_shapes: SpatialShapes, offsets: Tensor) -> Tensor:
    """Each level's (width, height), in the offsets' dtype and on their device.

    Sizes from the host reach a GPU as factors. A copy would make it wait, and `torch.tensor` would
    also fix symbolic sizes.
    """
    shapes, sizes = level_arguments(spatial_shapes)
    one = torch.ones(1, dtype=offsets.dtype, device=offsets.device)
    if shapes is None:
        shapes = torch.cat([one * size for size in sizes])
    elif shapes.is_cpu and not offsets.is_cpu:
        shapes = torch.cat([one * size for size in shapes.flatten().unbind()])
    return shapes.to(offsets.device, offsets.dtype).reshape(1, 1, -1, 2).flip(3)


def _for_each_offset(pairs: Tensor, levels: int, points: int) -> Tensor:
    """Turns (batch, queries, levels or 1, 2) into (batch, queries, 1, levels * points * 2).

    PyTorch's CPU kernels work in vectors along the last axis, which is very slow if that has 2.
    """
    columns = torch.arange(2 * levels, device=pairs.device).view(levels, 2).repeat(1, points)
    rows = pairs.expand(-1, -1, levels, -1).reshape(-1, 2 * levels)
    spread = rows.index_select(1, columns.flatten())
    return spread.reshape(pairs.shape[0], pairs.shape[1], 1, levels * points * 2)


def _add_quotient(origins: Tensor, offsets: Tensor, extents: Tensor) -> Tensor:
    """In one pass over the offsets, unless a converter may get it: several lack `addcdiv`."""
    if not is_scripting():  # noqa: SIM102
        if not (is_tracing() or is_compiling()):
            return torch.addcdiv(origins, offsets, extents)
    return origins + offsets / extents


class AttentionBase(nn.Module):
    """The four projections of Deformable DETR's layer, and the way from them to the operator."""

    def _samples(self) -> tuple[int, int, int]:
        """Heads, levels and points, for which each subclass has its own attributes."""
        raise NotImplementedError

    def _add_projections(self, channels: int, value_channels: int, **factory: Any) -> None:
        self.sampling_offsets = nn.Linear(channels, 2 * math.prod(self._samples()), **factory)
        self.attention_weights = nn.Linear(channels, math.prod(self._samples()), **factory)
        self.value_proj = nn.Linear(channels, value_channels, **factory)
        self.output_proj = nn.Linear(value_channels, channels, **factory)

    def reset_parameters(self) -> None:
        """Each head looks its own way, with equal weights on points 1, 2, ... pixels out."""
        heads, levels, points = self._samples()
        angles = torch.arange(heads, dtype=torch.float32, device="cpu") * (math.tau / heads)
        rays = torch.stack([angles.cos(), angles.sin()], 1)
        rays /= rays.abs().amax(1, keepdim=True)
        offsets = rays[:, None, None] * torch.arange(1, points + 1, device="cpu")[:, None]
        initialise(self.sampling_offsets, bias=offsets.expand(-1, levels, -1, -1).flatten())
        initialise(self.attention_weights)
        initialise(self.value_proj, self.output_proj, is_drawn=True)

    def _values(self, value: Tensor, padding_mask: Optional[Tensor]) -> Tensor:
        heads, maps = self._samples()[0], self.value_proj(value)
        if padding_mask is not None:
            maps = maps.masked_fill(padding_mask.unsqueeze(2), 0)
        return maps.reshape(maps.shape[0], maps.shape[1], heads, maps.shape[2] // heads)

    def _locations(
        self, query: Tensor, references: Tensor, spatial_shapes: SpatialShapes
    ) -> Tensor:
        heads, levels, points = self._samples()
        batch, queries = query.shape[0], query.shape[1]
        # In 16 bits, the locations on a wide map would lie whole pixels apart.
        offsets = widened(self.sampling_offsets(query))
        offsets = offsets.reshape(batch, queries, heads, levels * points * 2)
        references = references.to(offsets.dtype)
        coordinates = references.shape[3]
        if not is_scripting():
            (coordinates,) = plain_sizes([coordinates])
        if coordinates == 4:
            steps = _for_each_offset(references[..., 2:] / (2 * points), levels, points)
            locations = _for_each_offset(references[..., :2], levels, points) + offsets * steps
        else:
            extents = _for_each_offset(_level_extents(spatial_shapes, offsets), levels, points)
            locations = _add_quotient(
                _for_each_offset(references, levels, points), offsets, extents
            )
        return locations.reshape(batch, queries, heads, levels, points, 2)

    def _weights(self, query: Tensor) -> Tensor:
        heads, levels, points = self._samples()
        batch, queries = query.shape[0], query.shape[1]
        scores = self.attention_weights(query).reshape(batch, queries, heads, levels * points)
        return scores.softmax(3).reshape(batch, queries, heads, levels, points)

    def _check_places(
        self, query: Tensor, references: Tensor, spatial_shapes: SpatialShapes
    ) -> None:
        layer, (batch, queries), levels = type(self).__name__, query.shape[:2], self._samples()[1]
        check_tensor(layer, "reference_points", references, "query", query)
        allowed = ((batch, 1), (queries, 1), (levels, 1), (2, 4))
        if not _fits(references, allowed):
            fail(
                layer,
                f"reference_points must be ({batch}, {queries}, {levels}, 2) for points, or "
                f"end in 4 for boxes, but is {shape_text(references.shape)}. To use one reference "
                "on every level, add that axis with unsqueeze(2).",
            )
        shapes, sizes = level_arguments(spatial_shapes)
        found = (len(sizes) // 2, 2) if shapes is None else tuple(shapes.shape)
        if found != (levels, 2):
            fail(
                layer,
                f"spatial_shapes must hold a height and a width for each of {levels} levels, "
                f"but has shape {shape_text(found)}. Check the layer's number of levels.",
            )


class MultiScaleDeformAttn(AttentionBase):
    """The attention layer of Deformable DETR, with the batch first.

    Each head of each query predicts a few offsets from the query's reference, on every feature map,
    and sums the samples there with weights that add up to 1. The layer has no dropout and no
    residual connection. Its state dict has the keys of Deformable DETR's `MSDeformAttn`.

    Args:
        channels: of the query, the value and the result.
        heads: how many equal parts of the channels have their own locations and weights.
        levels: the number of feature maps.
        points: the samples of one head on one map.
        device: of the parameters, as for `nn.Linear`.
        dtype: of the parameters.

    Raises:
        ArgumentError: if a count is below 1, or `heads` does not divide `channels`.

    Examples:
        >>> layer = MultiScaleDeformAttn(32, heads=4, levels=2)
        >>> query, value = torch.randn(1, 5, 32), torch.randn(1, 8 * 8 + 4 * 4, 32)
        >>> layer(query, value, torch.rand(1, 5, 2, 2), [(8, 8), (4, 4)]).shape
        torch.Size([1, 5, 32])
    """

    def __init__(
        self,
        channels: int,
        heads: int = 8,
        levels: int = 4,
        points: int = 4,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        check_divides(layer, "heads", heads, "channels", channels)
        check_count(layer, "levels", levels)
        check_count(layer, "points", points)
        self.channels, self.heads, self.levels, self.points = channels, heads, levels, points
        self._add_projections(channels, channels, device=device, dtype=dtype)
        self.reset_parameters()

    def _samples(self) -> tuple[int, int, int]:
        return self.heads, self.levels, self.points

    def forward(
        self,
        query: Tensor,
        value: Tensor,
        reference_points: Tensor,
        spatial_shapes: SpatialShapes,
        padding_mask: Optional[Tensor] = None,
    ) -> Tensor:
        """Lets each query attend to the feature maps around its reference.

        Args:
            query: (batch, queries, channels), with its position embedding added.
            value: (batch, pixels, channels): the levels one after another, each row-major.
            reference_points: (batch, queries, levels, 2) points as (x, y), or (batch, queries,
                levels, 4) boxes as (x, y, width, height) about their centres. Each map spans 0 to
                1. The first three axes may be 1, to share the references. From a point, offsets
                count the level's pixels. From a box, an offset of `points` reaches its edge.
            spatial_shapes: each level's (height, width), as a list or a (levels, 2) integer tensor.
            padding_mask: (batch, pixels) booleans. Pixels where it is True are read as zero.

        Returns:
            (batch, queries, channels).

        Raises:
            ArgumentError: if a tensor's shape or dtype does not fit the layer or the other tensors.
        """
        if not is_scripting():  # noqa: SIM102
            if sizes_are_comparable():
                self._check(query, value, reference_points, spatial_shapes, padding_mask)
        # The operator's arguments get no names, so that they are freed before the last projection.
        attended = multi_scale_deform_attn(
            sampling_locations=self._locations(query, reference_points, spatial_shapes),
            attention_weights=self._weights(query),
            value=self._values(value, padding_mask),
            spatial_shapes=spatial_shapes,
        )
        output: Tensor = self.output_proj(attended)
        return output

    def _check(
        self,
        query: Tensor,
        value: Tensor,
        references: Tensor,
        spatial_shapes: SpatialShapes,
        padding_mask: Tensor | None,
    ) -> None:
        """PyTorch's own errors would speak of tensors unknown to the caller."""
        layer = type(self).__name__
        for name, tensor in (("query", query), ("value", value)):
            check_tensor(layer, name, tensor, "query", query)
        check_channels_last(layer, "query", query, ("batch", "queries"), self.channels)
        check_channels_last(layer, "value", value, ("batch", "pixels"), self.channels)
        check_layer_input(layer, "query", query, self.sampling_offsets)
        check_layer_input(layer, "value", value, self.value_proj)
        if surely(value.shape[0] != query.shape[0]):
            fail(
                layer,
                f"value has batch size {value.shape[0]} but query has {query.shape[0]}, and they "
                "must match. The batch comes first.",
            )
        self._check_places(query, references, spatial_shapes)
        if padding_mask is not None:
            _check_padding_mask(layer, padding_mask, value)

    def extra_repr(self) -> str:
        return f"{self.channels}, heads={self.heads}, levels={self.levels}, points={self.points}"


def _fits(tensor: Tensor, allowed: tuple[tuple[int, ...], ...]) -> bool:
    """Whether each axis may have one of its allowed sizes."""
    return tensor.dim() == len(allowed) and not any(
        all(surely(found != size) for size in sizes)
        for found, sizes in zip(tensor.shape, allowed, strict=True)
    )


def _check_padding_mask(layer: str, mask: object, value: Tensor) -> None:
    if not isinstance(mask, Tensor):
        found = f"of type {type(mask).__name__}"
    elif mask.dtype != torch.bool or mask.device != value.device:
        found = f"{mask.dtype} on {mask.device}"
    elif not _fits(mask, ((value.shape[0],), (value.shape[1],))):
        found = shape_text(mask.shape)
    else:
        return
    fail(
        layer,
        f"padding_mask must be {shape_text(value.shape[:2])} booleans on {value.device} but is "
        f"{found}. It is True for each pixel of value that is padding.",
    )
