"""The installed command's cases, and whole layers with the steps around our kernel."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.func import functional_call

import deformkit
from deformkit._cli.bench import catalogue
from deformkit._cli.bench.cases import (
    AggregateCase,
    AttentionCase,
    Call,
    Case,
    ConvCase,
    Settings,
    Tensors,
)
from deformkit.compat import mmcv

_CHANNELS = 256


@dataclass(frozen=True)
class EncoderLayerCase(AttentionCase):
    """The attention layer of Deformable DETR's encoder: ours, or our replacement for mmcv's."""

    as_mmcv: bool = False

    def _layer(self) -> torch.nn.Module:
        levels = len(self.levels)
        if self.as_mmcv:
            return mmcv.MultiScaleDeformableAttention(
                _CHANNELS, num_levels=levels, dropout=0, batch_first=True
            )
        return deformkit.MultiScaleDeformAttn(_CHANNELS, levels=levels)

    def draw(self, settings: Settings) -> Tensors:
        tensors = {name: self.noise(self.pixels, _CHANNELS) for name in ("query", "value")}
        for name, parameter in self._layer().named_parameters():
            deviation = 2 if name == "sampling_offsets.weight" else 1
            tensors[name] = deviation / math.sqrt(_CHANNELS) * torch.randn_like(parameter)
        return {name: tensor.to(settings.torch_dtype) for name, tensor in tensors.items()}

    def ours(self, tensors: Tensors) -> Call:
        layer, parameters = self._layer(), dict(tensors)
        query, value = parameters.pop("query"), parameters.pop("value")
        places = self.places().to(query.device)[None, :, None]
        arguments = {
            "value": value,
            "reference_points": places.repeat(self.batch, 1, len(self.levels), 1),
            "spatial_shapes": torch.tensor(self.levels, device=query.device),
        }
        return lambda: functional_call(layer, parameters, query, arguments)

    def projections(self, tensors: Tensors) -> Call:
        def project(name: str, input: torch.Tensor) -> torch.Tensor:
            return F.linear(input, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

        def call() -> torch.Tensor:
            project("sampling_offsets", tensors["query"])
            project("attention_weights", tensors["query"])
            return project("output_proj", project("value_proj", tensors["value"]))

        return call


CASES: tuple[Case, ...] = (
    *catalogue.CASES,
    EncoderLayerCase("encoder-layer", "whole-layers", 1, catalogue.DETR_LEVELS),
    EncoderLayerCase("mmcv-encoder-layer", "whole-layers", 1, catalogue.DETR_LEVELS, as_mmcv=True),
)


def miniature(case: Case) -> Case:
    """A case of the same kind that takes no time or memory, to load a library's code with."""
    small = replace(case, batch=1)
    if isinstance(small, ConvCase):
        inputs, size = math.lcm(small.groups, small.offset_groups), (4,) * small.rank
        return replace(small, in_channels=inputs, out_channels=small.groups, size=size)
    if isinstance(small, AggregateCase):
        return replace(small, size=4, groups=1)
    if isinstance(small, AttentionCase):
        return replace(small, levels=((4, 4),), queries=None)
    return small
