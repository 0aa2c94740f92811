"""Quantising a model leaves our operator in floating point, and quantises the rest."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.ao.quantization import quantize_fx
from torch.ao.quantization.fx.custom_config import PrepareCustomConfig

from conv_cases import RANKS, layer_input, packed_layer
from deformkit import ArgumentError, DeformAggregate2d, MultiScaleDeformAttn
from deformkit.compat.mmcv import ModulatedDeformConv2dPack
from support import OperatorLog

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def around(layer, rank=2):
    for name, weight in layer.named_parameters():
        # Offsets of about a pixel. Their rounding grows with their range.
        if name.endswith(("predictor.weight", "conv_offset.weight")):
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    conv = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(conv(4, 4, 1), layer, conv(6, 5, 1)).eval()


def quantised_by_fx(model, input, mapping=None, **options):
    mapping = mapping or quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (input,), **options)
    observed(input)
    return quantize_fx.convert_fx(observed)


def check(model, converted, input, quantised_convolutions):
    with torch.no_grad(), OperatorLog() as log:
        output = converted(input)
    assert sum(name.startswith("quantized::conv") for name in log.names) == quantised_convolutions
    assert sum(name.startswith("deformkit::") for name in log.names) == 1
    # Activations have 7 bits, and are rounded four times on the way.
    expected = model(input)
    assert (output - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("modulated", [True, False])
def test_fx_quantises_the_neighbours_and_the_predictor(rank, modulated):
    model, input = around(packed_layer(rank, modulated=modulated), rank), layer_input(rank)
    check(model, quantised_by_fx(model, input), input, 3)


def test_fx_does_not_clip_bounded_offsets():
    model, input = around(packed_layer(2, max_offset=0.5)), layer_input(2)
    check(model, quantised_by_fx(model, input), input, 3)


@pytest.mark.parametrize("padding", [1, "same"])
def test_the_predictor_can_stay_in_floating_point(padding):
    model, input = around(packed_layer(2, stride=1, padding=padding)), layer_input(2)
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    mapping.set_module_name_regex(r".*\.predictor", None)
    check(model, quantised_by_fx(model, input, mapping), input, 2)


class ChannelsLast(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input):
        maps = input.permute(0, 2, 3, 1)
        if isinstance(self.layer, DeformAggregate2d):
            return self.layer(maps).permute(0, 3, 1, 2)
        pixels = maps.flatten(1, 2)
        references = torch.full_like(pixels[:, :, None, :2].dequantize(), 0.5)
        attended = self.layer(pixels, pixels, references, [(maps.size(1), maps.size(2))])
        return attended.transpose(1, 2).unsqueeze(3)


@pytest.mark.parametrize(
    ("kind", "arguments"), [(DeformAggregate2d, (6, 3)), (MultiScaleDeformAttn, (6, 2, 1))]
)
def test_fx_needs_aggregation_and_attention_as_leaves(kind, arguments):
    model = nn.Sequential(nn.Conv2d(4, 6, 1), ChannelsLast(kind(*arguments)), nn.Conv2d(6, 5, 1))
    model, input = model.eval(), layer_input(2)
    with pytest.raises(ArgumentError, match="set_non_traceable_module_classes"):
        quantised_by_fx(model, input)
    leaves = PrepareCustomConfig().set_non_traceable_module_classes([kind])
    check(model, quantised_by_fx(model, input, prepare_custom_config=leaves), input, 2)


@pytest.mark.parametrize("has_ordinary_parts", [False, True])
def test_eager_quantisation_between_stubs(has_ordinary_parts):
    layer = ModulatedDeformConv2dPack(4, 6, 3) if has_ordinary_parts else packed_layer(2)
    if has_ordinary_parts:
        layer.qconfig = None
    stubs = quantization.DeQuantStub(), layer, quantization.QuantStub()
    body = around(nn.Sequential(*stubs))
    model, input = quantization.QuantWrapper(body).eval(), layer_input(2)
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(model)
    observed(input)
    converted = quantization.convert(observed)
    assert isinstance(converted.module[0], quantized.Conv2d)
    check(model, converted, input, 2)


def test_fx_quantises_around_another_library_s_layer():
    model, input = around(ModulatedDeformConv2dPack(4, 6, 3)), layer_input(2)
    # Logits of the mask that lie outside [0, 1] must not be clipped.
    nn.init.constant_(model[1].conv_offset.bias[18:], 2.0)
    check(model, quantised_by_fx(model, input), input, 3)
