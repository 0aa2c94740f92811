"""compat.mmcv against the full build of mmcv. `make test-mmcv` installs that and runs this file."""

import inspect

import mmcv.ops as theirs
import pytest
import torch
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

import deformkit
from compat_support import assert_same, our_operators, randomise, results
from deformkit.compat import mmcv as ours

LAYERS = ["DeformConv2d", "DeformConv2dPack", "ModulatedDeformConv2d", "ModulatedDeformConv2dPack"]
GEOMETRIES = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 3, "stride": 2, "padding": 2, "dilation": 2, "groups": 2, "deform_groups": 4},
    {"kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 1), "deform_groups": 2},
    {"kernel_size": 1, "groups": 8, "deform_groups": 8},
]
ATTENTION = "MultiScaleDeformableAttention"
LEVELS = {
    "spatial_shapes": torch.tensor([[4, 8], [2, 2]]),
    "level_start_index": torch.tensor([0, 32]),
}


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def twins(name, *arguments, **options):
    """mmcv's layer and ours, made from one seed."""
    layers = []
    for library in (theirs, ours):
        torch.manual_seed(3)
        layers.append(getattr(library, name)(*arguments, **options).double())
    return layers


def exchange_checkpoints(original, replacement):
    original.load_state_dict(randomise(replacement).state_dict())
    replacement.load_state_dict(randomise(original).state_dict())


def arguments_for(layer, scale, size=(7, 8)):
    x = draw(2, 8, *size)
    if hasattr(layer, "conv_offset"):
        return [x]
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    out_size = torch.conv2d(x, layer.weight, None, *geometry).shape[2:]
    samples = layer.deform_groups * layer.weight[0, 0].numel()
    masks = [draw(2, samples, *out_size)] if hasattr(layer, "bias") else []
    return [x, scale * draw(2, 2 * samples, *out_size), *masks]


@pytest.mark.parametrize("name", [*LAYERS, ATTENTION])
def test_arguments_attributes_and_initialisation(name):
    original, replacement = (
        twins(name, 8, 4, 3, 2) if name == ATTENTION else twins(name, 8, 4, 3, 2, 1, 1, 2)
    )
    torch.testing.assert_close(replacement.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert list(replacement.state_dict()) == list(original.state_dict())
    assert replacement.state_dict()._metadata == original.state_dict()._metadata
    for attribute, value in vars(original).items():
        assert attribute.startswith("_") or getattr(replacement, attribute) == value, attribute
    for method in ("bias", "init_weights", "init_offset", "is_init"):
        assert hasattr(replacement, method) == hasattr(original, method), method
    # Some of mmcv's layers lack it, but FSDP needs it of every one.
    assert hasattr(replacement, "reset_parameters")
    for method in ("__init__", "forward"):
        found, expected = (
            [(p.name, p.default) for p in inspect.signature(getattr(m, method)).parameters.values()]
            for m in (replacement, original)
        )
        assert found == expected


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients(name, geometry):
    original, replacement = twins(name, 8, 8, **geometry)
    at_rest = arguments_for(original, 0)
    assert_same(results(replacement, *at_rest), results(original, *at_rest))
    exchange_checkpoints(original, replacement)
    moved = arguments_for(original, 2)
    assert_same(results(replacement, *moved), results(original, *moved))


def test_a_map_smaller_than_the_kernel():
    original, replacement = twins("DeformConv2d", 8, 4, 3, padding=1)
    tensors = arguments_for(original, 0.5, (2, 1))
    assert_same(results(replacement, *tensors), results(original, *tensors))


@pytest.mark.filterwarnings("ignore:.*flat memory")
def test_oversized_offsets_and_masks():
    original, replacement = twins("ModulatedDeformConv2d", 8, 4, 3, stride=2, padding=1)
    tensors = [draw(2, channels, 8, 10) for channels in (8, 18, 9)]
    assert_same(results(replacement, *tensors), results(original, *tensors))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", LAYERS[1::2])
def test_old_checkpoint_keys_load_as_far_as_in_mmcv(name, nested):
    models = [torch.nn.Sequential(layer) if nested else layer for layer in twins(name, 8, 4, 3)]
    state = {
        key.replace(".conv_offset", "_offset").replace("conv_offset", "_offset"): tensor + 1
        for key, tensor in models[0].state_dict().items()
    }
    expected, found = (model.load_state_dict(state, strict=False) for model in models)
    assert found == expected
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("coordinates", [2, 4])
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention(batch_first, coordinates):
    options = {"dropout": 0, "batch_first": batch_first, "value_proj_ratio": 0.5}
    original, replacement = twins(ATTENTION, 16, 2, 2, 3, **options)
    query, value, position = (
        draw(2, length, 16).transpose(0, 0 if batch_first else 1) for length in (5, 36, 5)
    )
    keywords = {"query_pos": position, "key_padding_mask": torch.rand(2, 36) < 0.2, **LEVELS}

    def compare(references):
        tensors, extra = (query, query, value), {"reference_points": references, **keywords}
        assert_same(results(replacement, *tensors, **extra), results(original, *tensors, **extra))

    # Pixel centres on the border, from which the fresh second head samples at -1. Its ray is exact
    # only once rounded.
    for layer in (original, replacement):
        layer.sampling_offsets.bias.data.round_()
    compare(torch.tensor([1 / 16, 1 / 8, 0.5, 0.5]).double()[:coordinates].expand(2, 5, 2, -1))
    exchange_checkpoints(original, replacement)
    compare(torch.rand(2, 5, 2, coordinates, dtype=torch.float64))


def test_the_attention_function():
    def function(value, locations, weights):
        apply = ours.MultiScaleDeformableAttnFunction.apply
        return apply(value, *LEVELS.values(), locations, weights, 2)

    def original(value, locations, weights):
        shapes = LEVELS["spatial_shapes"]
        return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)

    tensors = (draw(3, 36, 2, 5), 0.5 + 0.4 * draw(3, 7, 2, 2, 3, 2), draw(3, 7, 2, 2, 3))
    assert_same(results(function, *tensors), results(original, *tensors))


@pytest.mark.parametrize("name", LAYERS)
def test_the_patch_reaches_existing_layers(name):
    layer = randomise(getattr(theirs, name)(8, 4, 3, padding=1)).double()
    tensors = arguments_for(layer, 1)
    expected = results(layer, *tensors)
    with deformkit.patch_mmcv():
        assert our_operators(layer, *tensors) == ["deform_conv2d"]
        assert_same(results(layer, *tensors), expected)
    assert our_operators(layer, *tensors) == []


def test_the_patch_reaches_existing_attention():
    layer, query = randomise(twins(ATTENTION, 8, 2, 2, dropout=0)[0]), draw(36, 2, 8)
    keywords = {"reference_points": torch.rand(2, 36, 2, 2, dtype=torch.float64), **LEVELS}
    expected = results(layer, query, **keywords)
    with deformkit.patch_mmcv():
        assert our_operators(lambda: layer(query, **keywords)) == ["multi_scale_deform_attn"]
        assert_same(results(layer, query, **keywords), expected)
