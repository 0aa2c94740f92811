"""The layers: their constructors, parameters and equality with what they replace."""

from contextlib import nullcontext

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.feature_extraction import get_graph_node_names

import deformkit
from conv_cases import RANKS, layer_input, packed_layer, small_call
from conv_reference import reference_conv
from deformkit import DeformConv2d, PackedDeformConv2d
from support import FLOAT16, NEEDS_FLOAT16, assert_near, jit


def classes(rank):
    """The dense, the deformable and the packed layer."""
    names = (f"DeformConv{rank}d", f"PackedDeformConv{rank}d")
    return getattr(nn, f"Conv{rank}d"), *(getattr(deformkit, name) for name in names)


@pytest.mark.parametrize(
    "arguments", [(4, 8, 3), (4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False)], ids=str
)
def test_layer_is_built_and_initialised_like_torchvisions(arguments):
    layers = []
    for kind in (DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(1)
        layers.append(kind(*arguments))
    ours, theirs = layers
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("rank", RANKS)
def test_layer_passes_on_its_geometry(device, rank):
    call = small_call(rank, device, torch.float64)
    input, offset, weight, bias, mask = call.tensors.values()
    geometry = (weight.shape[2:], call.stride, call.padding, call.dilation, 2)
    layer = classes(rank)[1](4, 6, *geometry, device=device, dtype=torch.float64)
    layer.load_state_dict({"weight": weight, "bias": bias})
    call.check({"output": layer(input, offset, mask)})


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize(
    "geometry", [{"stride": 2, "padding": 1}, {"padding": "same", "dilation": 2, "bias": False}]
)
def test_from_conv_equals_the_convolution(device, rank, modulated, geometry):
    dense, _, packed = classes(rank)
    conv = dense(4, 6, 3, groups=2, device=device, dtype=torch.float64, **geometry)
    layer = packed.from_conv(conv, offset_groups=4, modulated=modulated)
    input = torch.randn(2, 4, *(5, 6, 4)[:rank], device=device, dtype=torch.float64)
    assert_near(layer(input), conv(input))
    layer(input).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_from_conv_keeps_frozen_parameters_and_leaves_all_else_alone():
    conv = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last).eval()
    conv.weight.requires_grad_(False)
    random_state = torch.get_rng_state()
    layer = PackedDeformConv2d.from_conv(conv)
    assert torch.equal(torch.get_rng_state(), random_state)
    trainable = [name for name, value in layer.named_parameters() if value.requires_grad]
    assert trainable == ["bias", "predictor.weight", "predictor.bias"]
    assert not layer.training
    assert layer.weight.stride() == conv.weight.stride()
    assert layer.weight.data_ptr() != conv.weight.data_ptr()
    assert PackedDeformConv2d.from_conv(conv.to("meta")).predictor.weight.is_meta


def test_a_packed_layer_stays_ordinary_when_a_model_initialises_its_convolutions():
    layer = PackedDeformConv2d(4, 6, 3, padding=1)
    for module in layer.modules():
        if isinstance(module, nn.Conv2d) or "Conv" in type(module).__name__:
            nn.init.kaiming_normal_(module.weight)
    input = torch.randn(2, 4, 5, 6)
    assert_near(layer(input), torch.conv2d(input, layer.weight, layer.bias, padding=1))


def test_reset_parameters_returns_the_predictor_to_zero():
    layer = PackedDeformConv2d(4, 6, 3)
    nn.init.ones_(layer.predictor.weight)
    layer.reset_parameters()
    assert not layer.predictor.weight.any()


@pytest.mark.parametrize("rank", RANKS)
def test_offsets_and_mask_come_from_the_guide(device, rank):
    call = small_call(rank, device, torch.float64)
    input, offset, weight, bias, _ = call.tensors.values()
    options = (call.stride, call.padding, call.dilation)
    layer = classes(rank)[2](4, 6, weight.shape[2:], *options, 2, offset_groups=2, guide_channels=3)
    layer.to(device, torch.float64).load_state_dict({"weight": weight, "bias": bias}, strict=False)
    for parameter in layer.predictor.parameters():
        nn.init.normal_(parameter, std=0.3)
    guide = torch.randn_like(input[:, :3])
    maps = getattr(torch, f"conv{rank}d")(guide, *layer.predictor.parameters(), *options)
    call.tensors["offset"] = maps[:, : offset.shape[1]]
    call.tensors["mask"] = 2 * maps[:, offset.shape[1] :].sigmoid()
    call.check({"output": layer(input, guide)})


def test_packed_repr_shows_what_is_not_default():
    layer = PackedDeformConv2d(4, 6, 3, padding="same", modulated=False, guide_channels=2)
    assert "padding='same', modulated=False, guide_channels=2" in repr(layer)


def test_torch_fx_keeps_the_operator_as_one_node():
    model = nn.Sequential(PackedDeformConv2d(4, 6, 3, padding="same"))
    input = torch.randn(1, 4, 5, 5)
    assert torch.equal(torch.fx.symbolic_trace(model)(input), model(input))
    assert sum("deform_conv2d" in name for name in get_graph_node_names(model)[0]) == 1


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("modulated", [True, False])
def test_max_offset_bounds_each_coordinate_smoothly(rank, modulated):
    free = packed_layer(rank, stride=1, padding=1, dilation=1, modulated=modulated).double()
    layer = packed_layer(rank, stride=1, padding=1, dilation=1, modulated=modulated, max_offset=0.5)
    layer.double().load_state_dict(free.state_dict())
    input = layer_input(rank).double()
    offset, mask = free.predictor(input)
    assert offset.abs().max() > 0.5 >= layer.predictor(input)[0].abs().max()

    output = layer(input)
    output.sum().backward()
    squashed = torch.tanh(2 * offset)
    tensors = {"input": input, "offset": squashed / 2, "mask": mask}
    tensors |= {"weight": layer.weight, "bias": layer.bias}
    expected = reference_conv(tensors, torch.ones_like(output), *[[1] * rank] * 3)
    assert_near(output, expected["output"])
    slope = (expected["offset"] * (1 - squashed**2)).transpose(0, 1).flatten(1).sum(1)
    assert_near(layer.predictor.bias.grad[: len(slope)], slope)


@pytest.mark.parametrize("dtype", [torch.float32, FLOAT16, torch.bfloat16])
def test_a_bounded_layer_starts_as_its_convolution_and_survives_a_runaway_predictor(dtype):
    conv, input = nn.Conv2d(4, 6, 3), torch.randn(1, 4, 5, 5)
    layer = PackedDeformConv2d.from_conv(conv, max_offset=2)
    torch.testing.assert_close(layer(input), conv(input))
    assert layer.max_offset == 2 and "max_offset=2.0" in repr(layer)
    nn.init.constant_(layer.predictor.bias, -1e30)
    with nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype):
        assert (layer.predictor(input)[0] == -2).all()


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        *(pytest.param(torch.float16, bound, marks=NEEDS_FLOAT16) for bound in (512, 1e6)),
        (torch.float32, 3e38),
    ],
)
def test_a_wide_bound_does_not_overflow_the_gradient(dtype, bound):
    predictor = PackedDeformConv2d(1, 1, 1, max_offset=bound, dtype=dtype).predictor
    nn.init.constant_(predictor.bias, 3)
    offset, _ = predictor(torch.ones(1, 1, 1, 1, dtype=dtype))
    offset.backward(torch.full_like(offset, 1000))
    squashed = torch.tanh(torch.full((2,), 3 / bound, dtype=torch.float64))
    assert_near(offset.flatten(), bound * squashed)
    assert_near(predictor.bias.grad[:2], 1000 * (1 - squashed**2))


def test_a_bounded_layer_compiles_exports_scripts_and_traces_by_fx():
    layer, input = packed_layer(2, max_offset=0.5), layer_input(2)
    for program in (
        torch.compile(layer, fullgraph=True, backend="eager"),
        torch.export.export(layer, (input,)).module(),
        jit.script(layer),
        torch.fx.symbolic_trace(nn.Sequential(layer)),
    ):
        torch.testing.assert_close(program(input), layer(input))


def guided(*shapes):
    return PackedDeformConv2d(4, 6, 3, guide_channels=2)(*map(torch.zeros, shapes))


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (lambda: DeformConv2d(5, 6, 3, groups=2), "in_channels must be divisible by groups"),
        (lambda: DeformConv2d(4, 5, 3, groups=2), "out_channels must be divisible by groups"),
        (lambda: DeformConv2d(4, 6, 3, groups=0), "groups must be an integer of at least 1"),
        (lambda: DeformConv2d(4.0, 6, 3), "in_channels must be an integer"),
        (lambda: DeformConv2d(4, 6, 0), "kernel_size must be at least 1"),
        (lambda: DeformConv2d(4, 6, (3, 3, 3)), "kernel_size must have 2 values"),
        (lambda: DeformConv2d(4, 6, 3, padding=-1), "padding must be at least 0"),
        (lambda: DeformConv2d(4, 6, 3, 2, "same"), "padding='same' needs stride 1"),
        (lambda: PackedDeformConv2d(4, 6, 3, offset_groups=3), "divisible by offset_groups"),
        (lambda: PackedDeformConv2d(4, 6, 3, guide_channels=0), "guide_channels must be"),
        *(
            (lambda bad=bad: PackedDeformConv2d(4, 6, 3, max_offset=bad), "max_offset must be")
            for bad in (0, -1, 1e39, 1e-50, float("inf"), float("nan"), True, "2", (1, 2))
        ),
        (lambda: PackedDeformConv2d.from_conv(nn.Conv1d(4, 6, 3)), "nn.Conv2d but is a Conv1d"),
        (lambda: PackedDeformConv2d.from_conv(nn.LazyConv2d(6, 3)), "conv is lazy"),
        (
            lambda: PackedDeformConv2d.from_conv(nn.Conv2d(4, 6, 3, padding_mode="reflect")),
            "padding_mode must be 'zeros' but is 'reflect'",
        ),
        (lambda: PackedDeformConv2d(4, 6, 3)(None, layer_input(2)), "input must be a tensor"),
        (lambda: PackedDeformConv2d(4, 6, 3)(layer_input(2), [0]), "guide must be a tensor"),
        (
            lambda: PackedDeformConv2d(4, 6, 3)(layer_input(2), layer_input(2).half()),
            "guide is float16 but must be float32",
        ),
        (lambda: guided((4, 5, 5)), "input must have 4 dimensions but has 3"),
        (lambda: guided((1, 4, 5, 5)), "input has 4 channels .* predicted from 2"),
        (lambda: guided((1, 4, 5, 5), (1, 3, 5, 5)), "guide has 3 channels"),
        (lambda: guided((1, 4, 5, 5), (1, 2, 5, 6)), "guide has shape .* Resize the guide"),
    ],
)
def test_mistakes_are_named(mistake, pattern):
    with pytest.raises(ValueError, match=pattern):
        mistake()
