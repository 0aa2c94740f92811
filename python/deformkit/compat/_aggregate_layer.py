"""What DCNv3 and DCNv4 have in common."""

from collections.abc import Sequence
from operator import index

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deformkit._gather.functions import deform_aggregate2d
from deformkit._runtime.checks import check_count, check_divides, fail, plain_sizes, surely
from deformkit._runtime.geometry import Geometry, extent_text, output_size
from deformkit.compat._precision import call_without_autocast, coordinates_for


def aggregate(
    op: str,
    tensors: tuple[Tensor, Tensor, Tensor],
    geometry: Sequence[int],
    group: int,
    group_channels: int,
    offset_scale: float,
    remove_center: int,
    edge_gradient: bool = False,
) -> Tensor:
    """`geometry` is kernel size, stride, padding and dilation, each for height and width."""
    input, offset, mask = tensors
    if isinstance(input, Tensor) and input.dim() == 4:
        (channels,) = plain_sizes(input.shape[3:])
        if surely(channels != group * group_channels):
            fail(
                op,
                f"input has {channels} channels but {group} groups of {group_channels} are "
                f"{index(group * group_channels)}. The channels must be on the last axis.",
            )
    coordinates = (coordinates_for(input, offset), coordinates_for(input, mask))
    pairs = (geometry[0:2], geometry[2:4], geometry[4:6], geometry[6:8])
    options = (*pairs, group, offset_scale, bool(remove_center), edge_gradient)
    return call_without_autocast(deform_aggregate2d, input, *coordinates, *options)


def depthwise_conv(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=(size - 1) // 2, groups=channels)


class AggregateLayer(nn.Module):
    """The geometry, and the optional gate that mixes each pixel's own value back in."""

    def __init__(
        self,
        channels: int,
        geometry: tuple[int, int, int, int],
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        self.kernel_size, self.stride, self.pad, self.dilation = geometry
        check_divides(layer, "group", group, "channels", channels)
        check_count(layer, "kernel_size", self.kernel_size)
        if remove_center and self.kernel_size % 2 == 0:
            fail(layer, f"remove_center needs an odd kernel_size, but it is {self.kernel_size}.")
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.offset_scale, self.remove_center = offset_scale, int(remove_center)
        self.center_feature_scale = center_feature_scale
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    def reset_parameters(self) -> None:
        """The gate's, which are the layer's only own ones. Each of its parts resets itself."""
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def _samples(self) -> int:
        return self.group * (self.kernel_size**2 - self.remove_center)

    def _options(self) -> tuple[int | float, ...]:
        """The arguments that follow the tensors in either function."""
        sizes = (self.kernel_size, self.stride, self.pad, self.dilation)
        geometry = [size for size in sizes for _ in range(2)]
        groups = (self.group, self.group_channels)
        return (*geometry, *groups, self.offset_scale, 256, self.remove_center)

    def _check_prediction_size(self, value: Tensor, features: Tensor) -> None:
        """The originals predict one set of offsets for each pixel of `features`."""
        options = ([self.kernel_size] * 2, [self.stride] * 2, [self.pad] * 4, [self.dilation] * 2)
        extent, size = plain_sizes(value.shape[1:3]), plain_sizes(features.shape[1:3])
        if self.stride > 0 and any(
            surely(size[axis] != output_size(extent, options)[axis]) for axis in range(2)
        ):
            geometry, layer = Geometry(extent, *options), type(self).__name__
            fail(
                layer,
                f"the output would be {extent_text(geometry.output)} ({geometry}), but the offsets "
                f"are predicted at {extent_text(size)}. Like the original, {layer} needs stride=1 "
                "and a pad that keeps the size. deformkit.DeformAggregate2d takes any stride and "
                "padding.",
            )

    def _gate(self, aggregated: Tensor, value: Tensor, features: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return aggregated
        weight, bias = self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        share = (
            F.linear(features, weight, bias).sigmoid().repeat_interleave(self.group_channels, -1)
        )
        return aggregated + share * (value - aggregated)
