"""The contract on runaway offsets, non-finite values, edges and precision."""

import math

import numpy as np
import pytest
import torch

from conv_cases import LAYER_KINDS, RANKS, make_call, small_call
from support import DTYPES

RUNAWAYS = [65000.0, 2.0**30, 2.0**31, 2.0**32, 2.0**62, 2.0**63, 2.0**64, 1e30, math.inf]
RUNAWAYS += [-value for value in RUNAWAYS]
LAYERS = {**LAYER_KINDS, "1d": {"size": (40,)}, "3d": {"size": (3, 4, 5), "kernel": 2}}


def scatter_into(tensor, values, share):
    places = torch.randperm(tensor.numel())[: max(int(share * tensor.numel()), 1)]
    values = torch.tensor(values, dtype=torch.float64)[torch.arange(len(places)) % len(values)]
    tensor.view(-1)[places] = values.to(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_runaway_offsets_sample_zero(backend, device, layer, dtype):
    call = make_call(device, dtype, **LAYERS[layer])
    scatter_into(call.tensors["offset"], RUNAWAYS, 0.2)
    found = call.run()
    assert all(result.isfinite().all() for result in found.values())
    call.check(found)


@pytest.mark.parametrize("layer", LAYERS)
def test_an_outside_sample_is_zero_whatever_its_mask_and_the_image(backend, device, layer):
    call = make_call(device, bias=False, **LAYERS[layer])
    scatter_into(call.tensors["offset"], RUNAWAYS, 1)
    scatter_into(call.tensors["mask"], [math.nan, math.inf], 1)
    call.tensors["input"].fill_(math.nan)
    for name, result in call.run().items():
        assert not result.any(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mask", [False, True])
def test_a_nan_offset_reaches_only_what_uses_it(backend, device, layer, dtype, mask):
    call = make_call(device, dtype, mask=mask, **LAYERS[layer])
    offset = call.tensors["offset"].flatten(2)
    offset[0, 0, 5] = math.nan
    # NaN wins over another axis that is out of range.
    offset[1, -call.rank :, -1] = math.inf
    offset[1, -1, -1] = math.nan
    found = call.run()
    call.check(found)
    assert found["output"].isnan().any(1).sum() == 2
    assert found["offset"].isnan().sum() == 2 * call.rank
    assert found["input"].isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_non_finite_pixel_reaches_only_samples_that_touch_it(backend, device, layer, value):
    call = make_call(device, **LAYERS[layer])
    pixels = call.tensors["input"].flatten(2)
    pixels[0, 0, 0] = pixels[1, -1, -1] = pixels[1, 1, 6] = value
    with np.errstate(invalid="ignore"):
        expected = call.reference()
    found = call.run()
    assert 0 < expected["output"].isfinite().sum() < expected["output"].numel()
    for results in (found, expected):
        for name, result in results.items():
            results[name] = result.where(result.isfinite(), math.nan)
    call.check(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_quarter_pixel_survives_at_width_1920(backend, device, dtype):
    call = make_call(device, dtype, batch=1, size=(3, 1920))
    call.tensors["offset"].fill_(0.25)
    call.check()


def test_a_fraction_survives_where_float32_has_none(backend, device):
    geometry = {"size": (4,), "kernel": 1, "padding": 2**25, "stride": 2**25 + 1}
    call = make_call(device, **geometry)
    call.tensors["offset"][..., 0] = 2.0**25
    call.tensors["offset"][..., 1] = 0.3
    call.check()


@pytest.mark.parametrize("rank", RANKS)
def test_edge_gradient_decides_the_slope_at_minus_one(backend, device, rank):
    found = {}
    for edge_gradient in (True, False):
        call = make_call(device, size=(4,) * rank, spread=0.0, edge_gradient=edge_gradient)
        found[edge_gradient] = call.run()
        call.check(found[edge_gradient])
    # The first tap of the first row lies at -1 on the first axis.
    assert found[True]["offset"][:, 0, 0].any()
    assert not found[False]["offset"][:, 0, 0].any()
    assert torch.equal(found[True]["output"], found[False]["output"])


@pytest.mark.parametrize("layer", LAYERS)
def test_all_samples_may_land_on_one_pixel(backend, device, layer):
    call = make_call(device, **{**LAYERS[layer], "kernel": 1, "padding": 0})
    offset = call.tensors["offset"]
    grid = torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing="ij")
    offset.unflatten(1, (-1, call.rank)).copy_(1.25 - torch.stack(grid))
    call.check()


@pytest.mark.parametrize("rank", RANKS)
def test_a_map_smaller_than_the_kernel(backend, device, rank):
    make_call(device, size=(1, 2, 1)[:rank], kernel=4, padding=2, stride=(1, 2, 1)[:rank]).check()


@pytest.mark.parametrize("rank", RANKS)
def test_an_empty_batch_has_zero_parameter_gradients(backend, device, rank):
    call = small_call(rank, device, batch=0)
    found = call.run()
    assert found["output"].shape == call.grad_output.shape
    assert found["input"].shape == call.tensors["input"].shape
    for name in ("weight", "bias"):
        assert torch.equal(found[name], torch.zeros_like(call.tensors[name]))


def test_depthwise_with_512_groups(backend, device):
    make_call(device, batch=1, channels=512, out_channels=512, groups=512, offset_groups=1).check()


def test_one_offset_group_for_each_channel(backend, device):
    layer = {"channels": 40, "out_channels": 40, "groups": 40, "offset_groups": 40}
    make_call(device, kernel=1, padding=0, **layer).check()


def test_a_change_through_weight_data_is_seen(backend, device):
    call = make_call(device)
    call.run()
    call.tensors["weight"].data.mul_(-2)
    call.check()
