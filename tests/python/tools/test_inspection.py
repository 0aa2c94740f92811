"""sampling_points, offset_from_flow and offset_report."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import deformkit
from deformkit import offset_from_flow, offset_report, sampling_points


@pytest.mark.parametrize(
    ("kernel", "options", "size"),
    [
        ((3, 2), {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}, (4, 13)),
        ((2, 4), {"padding": "same"}, (7, 9)),
    ],
)
def test_the_operator_reads_the_input_at_the_sampling_points(kernel, options, size):
    taps = math.prod(kernel)
    input = torch.randn(2, 3, 7, 9, dtype=torch.float64)
    offset = 2 * torch.randn(2, 3 * taps * 2, *size, dtype=torch.float64)
    points = sampling_points(offset, kernel, **options)
    assert points.shape == (2, 3, taps, *size, 2)

    # Each output channel is one tap of one input channel.
    weight = torch.eye(taps, dtype=torch.float64).repeat(3, 1).view(-1, 1, *kernel)
    grid = (2 * points / torch.tensor([6, 8]) - 1).flip(-1).flatten(0, 1).flatten(1, 2)
    expected = F.grid_sample(input.view(6, 1, 7, 9), grid, align_corners=True)
    assert_close(
        deformkit.deform_conv2d(input, offset, weight, **options), expected.view(2, -1, *size)
    )


def test_sampling_points_in_one_and_three_dimensions():
    line = sampling_points(torch.tensor([[[0.5, 0.0], [0.0, -0.25]]]), 2, stride=3, padding=1)
    assert line.tolist() == [[[[[-0.5], [2.0]], [[0.0], [2.75]]]]]
    volume = sampling_points(torch.zeros(1, 6, 2, 3, 4), (2, 1, 1), padding=(0, 1, 2), dilation=5)
    assert volume[0, 0, 1, 1, 2, 3].tolist() == [6, 1, 1]


def test_sampling_points_keep_the_fraction_of_a_half_precision_offset():
    points = sampling_points(torch.full((1, 2, 1, 1920), 0.25, dtype=torch.bfloat16), 1)
    assert points[0, 0, 0, 0, -1].tolist() == [0.25, 1919.25]


def test_sampling_points_of_an_empty_batch():
    assert sampling_points(torch.zeros(0, 36, 4, 5), 3).shape == (0, 2, 9, 4, 5, 2)


def test_offsets_from_flow_move_the_kernel_by_x_then_y():
    input, weight = torch.randn(1, 2, 12, 12), torch.randn(3, 2, 3, 2)
    flow = torch.tensor([3.0, 1.0]).view(1, 2, 1, 1).expand(1, 2, 10, 11)
    output = deformkit.deform_conv2d(input, offset_from_flow(flow, (3, 2)), weight)
    assert_close(output[..., :-1, :-3], F.conv2d(input, weight)[..., 1:, 3:])


def test_both_are_differentiable():
    flow = torch.zeros(1, 2, 4, 4, requires_grad=True)
    sampling_points(offset_from_flow(flow, 3), 3)[..., 0].sum().backward()
    assert flow.grad[0, :, 2, 1].tolist() == [0, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sampling_points(torch.zeros(1, 27, 4, 4), 3),
            "27 channels but a 3x3 kernel needs 18",
        ),
        (lambda: sampling_points(torch.zeros(4, 4), 3), "must have a batch axis"),
        (
            lambda: sampling_points(torch.zeros(1, 18, 4, 4), 3, stride=0),
            "stride must be at least 1",
        ),
        (lambda: sampling_points([0.0], 3), "offset must be a tensor"),
        (lambda: offset_from_flow(torch.zeros(1, 4, 5, 2), 3), r"movedim\(-1, 1\)"),
        (lambda: offset_from_flow(torch.zeros(1, 2, 4, 4), 0), "kernel_size must be at least 1"),
        (lambda: offset_report(print), "model must be an nn.Module"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def shifted_layer(dy, dx):
    layer = deformkit.PackedDeformConv2d(2, 2, 1, modulated=False)
    layer.predictor.bias.data = torch.tensor([dy, dx])
    return layer


def test_report_gives_each_layers_figures():
    model = nn.Sequential(
        shifted_layer(0.0, 0.0), nn.ReLU(), nn.Sequential(shifted_layer(3.0, -4.0))
    )
    report = offset_report(model, torch.randn(2, 2, 6, 8))
    # Rows 0 to 2 and columns 4 to 7 stay inside: a quarter of the map.
    assert report == [("0", 0, 0, 0, 0), ("2.0", 5, 5, 0.75, 0)]
    assert str(report).splitlines()[-1].split() == ["2.0", "5", "5", "75.0%", "0"]


def test_report_counts_runaway_offsets_apart():
    offset = torch.zeros(1, 2, 2, 2)
    offset[0, 0] = torch.tensor([[torch.nan, torch.inf], [1e30, 0]])
    (entry,) = offset_report(deformkit.DeformConv2d(1, 1, 1), torch.ones(1, 1, 2, 2), offset)
    assert entry == ("", pytest.approx(5e29), pytest.approx(1e30), 0.5, 2)


def test_report_sees_functions_other_ranks_and_repeated_calls():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = deformkit.PackedDeformConv3d(1, 1, 3, padding=1)

        def forward(self, volume):
            line = self.layer(self.layer(volume)).flatten(2)
            return deformkit.deform_conv1d(line, torch.full_like(line, 2), torch.ones(1, 1, 1))

    report = offset_report(Twice(), torch.ones(1, 1, 2, 2, 2))
    assert [entry.name for entry in report] == ["layer", "layer", ""]
    assert report[0].outside_share == pytest.approx(1 - (2 / 3) ** 3)
    assert report[2][1:] == (2, 2, 0.25, 0)


def test_report_sees_torchvisions_layer():
    layer = torchvision.ops.DeformConv2d(1, 1, 1, stride=(1, 2), padding=(1, 0))
    (entry,) = offset_report(layer, torch.ones(1, 1, 2, 8), torch.zeros(1, 2, 4, 4))
    assert entry.outside_share == 0.5


def test_report_leaves_the_model_and_the_generator_alone():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(), shifted_layer(1.0, 0.0))
    input = torch.randn(2, 2, 4, 4)
    loss = model(input).sum()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert len(offset_report(model, input)) == 1
    with pytest.raises(RuntimeError):
        offset_report(model, torch.ones(2, 3, 4, 4))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    loss.backward()


def test_report_of_nothing():
    assert str(offset_report(nn.ReLU(), torch.ones(1))) == "No deformable layer ran."
    (entry,) = offset_report(shifted_layer(0.0, 0.0), torch.ones(0, 2, 4, 4))
    assert math.isnan(entry.mean_length) and entry.non_finite == 0


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_the_report_reads_an_aggregation_as_scaled_dx_dy():
    offset = torch.tensor([1.5, 0.0]).repeat(2, 4, 10, 2)  # 3 pixels to the right, once scaled.
    layer = Calls(
        lambda *tensors: deformkit.deform_aggregate2d(*tensors, 1, groups=2, offset_scale=2)
    )
    (entry,) = offset_report(layer, torch.randn(2, 4, 10, 6), offset, torch.ones(2, 4, 10, 2))
    assert entry[1:] == (3, 3, 0.3, 0)


@pytest.mark.parametrize("as_given", [list, torch.tensor])
def test_the_report_measures_attention_from_each_querys_mean_location(as_given):
    shapes = as_given([(2, 8), (4, 4)])
    # In pixels, the first level's x are 4 apart and the second's y 6, with one outside.
    locations = torch.tensor([[[0.25, 0.5], [0.75, 0.5]], [[0.5, 0.5], [0.5, 2.0]]])
    locations = locations.repeat(1, 3, 1, 1, 1, 1)
    layer, value = Calls(deformkit.multi_scale_deform_attn), torch.randn(1, 32, 1, 4)
    (entry,) = offset_report(layer, value, shapes, locations, torch.ones(1, 3, 1, 2, 2))
    assert entry[1:] == (2.5, 3, 0.25, 0)

    locations[0, 0, 0, 0, 0, 0] = math.inf
    (entry,) = offset_report(layer, value, shapes, locations, torch.ones(1, 3, 1, 2, 2))
    assert (entry.max_length, entry.non_finite) == (3, 1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_compiled_as_one_graph_is_reported_and_stays_compiled(in_place):
    torch.compiler.reset()
    model, input = nn.Sequential(deformkit.PackedDeformConv2d(2, 2, 1)), torch.ones(1, 2, 3, 3)
    nn.init.constant_(model[0].predictor.bias, 0.5)
    if in_place:
        model.compile(fullgraph=True, backend="eager")
    else:
        model = torch.compile(model, fullgraph=True, backend="eager")
    expected = model(input)
    (entry,) = deformkit.offset_report(model, input)
    assert entry.name == ("0" if in_place else "_orig_mod.0")
    assert entry.max_length == pytest.approx(0.5**0.5)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(model(input), expected)
