"""Aggregation and attention against the float64 reference, on every back end."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import deformkit
from benchmarks.portable_path import force_portable
from deformkit._runtime import portable
from gather_cases import VARIANTS, aggregate_call, attention_call, make_call, random_call
from support import DTYPES, OperatorLog, assert_near

every_variant = pytest.mark.parametrize("variant", VARIANTS)


@every_variant
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_calls_match_the_reference(backend, device, variant, dtype):
    for seed in range(8):
        random_call(variant, device, dtype, seed + 8 * DTYPES.index(dtype)).check()


@every_variant
def test_coordinates_and_weights_have_their_own_dtypes(backend, device, variant):
    narrow = [torch.float32, torch.float16, torch.bfloat16]
    for dtype, *others in itertools.permutations(narrow):
        make_call(variant, device, dtype, coordinate_dtypes=others).check()


@every_variant
def test_each_choice_of_gradients(backend, device, variant):
    call = make_call(variant, device, channels=19)
    expected = call.reference()
    for wanted in ((0,), (1,), (2,), (0, 1), (0, 2), (1, 2)):
        call.check(call.run(wanted), expected)


def _reversed_axes(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _cut_from_larger(tensor):
    larger = tensor.new_full([size + 2 for size in tensor.shape], math.nan)
    return larger[tuple(slice(1, -1) for _ in tensor.shape)].copy_(tensor)


def _expanded(axis):
    return lambda tensor: tensor.narrow(axis, 0, 1).expand_as(tensor)


@every_variant
@pytest.mark.parametrize(
    "restride", [_reversed_axes, _cut_from_larger, *map(_expanded, (0, 1, -1))]
)
def test_any_strides(backend, device, variant, restride):
    call = make_call(variant, device, channels=18)
    call.tensors = [restride(tensor) for tensor in call.tensors]
    call.grad_output = restride(call.grad_output)
    before = [tensor.clone() for tensor in call.tensors]
    found = call.run()
    call.check(found)
    assert found["output"].is_contiguous()
    assert all(map(torch.equal, before, call.tensors))


def test_a_packed_offset_and_mask_is_read_in_place(backend, device):
    call = aggregate_call(device, kernel_size=(3, 3), groups=3)
    input, offset, mask = call.tensors
    packed = torch.cat([offset.unflatten(3, (3, 18)), mask.unflatten(3, (3, 9))], 4).flatten(3)
    views = F.pad(packed, (0, 7), value=math.nan)[..., :81].unflatten(3, (3, 27)).split([18, 9], 4)
    call.tensors = [input, *views]
    call.check()
    with OperatorLog() as log:
        call.function(*call.tensors)
    assert log.names == ["deformkit::deform_aggregate2d"]


def test_zero_offsets_and_a_shared_mask_give_a_depthwise_convolution(backend, device):
    input = torch.randn(2, 6, 9, 4, device=device)
    kernel = torch.randn(4, 1, 3, 2, device=device)
    mask = kernel.transpose(2, 3).flatten().expand(2, 6, 9, 24)
    offset = torch.zeros(2, 6, 9, 48, device=device)
    found = deformkit.deform_aggregate2d(input, offset, mask, (3, 2), 1, "same", (1, 3), groups=4)
    padded = F.pad(input.movedim(3, 1).double(), (1, 2, 1, 1))
    assert_near(found, F.conv2d(padded, kernel.double(), dilation=(1, 3), groups=4).movedim(1, 3))


def test_attention_on_one_level_is_grid_sample(backend, device):
    def through_grid_sample(value, locations, weights):
        maps = value[:, :, 0].mT.unflatten(2, (5, 8))
        samples = F.grid_sample(maps, 2 * locations[:, :, 0, 0] - 1, align_corners=False)
        return (samples * weights[:, None, :, 0, 0]).sum(3).mT

    call = attention_call(device, torch.float64, shapes=[(5, 8)], groups=1)
    call.check(expected=call.run(function=through_grid_sample))


@every_variant
def test_samples_on_the_edge_follow_edge_gradient(backend, device, variant):
    gradients = []
    for edge_gradient in (True, False):
        if variant == "aggregate":
            call = make_call(variant, device, offset_scale=1.0, edge_gradient=edge_gradient)
            call.tensors[1].round_()
        else:
            call = make_call(variant, device, shapes=[(2, 2)], edge_gradient=edge_gradient)
            call.tensors[1].mul_(4).round_().div_(4).sub_(0.25)
        found = call.run()
        call.check(found)
        gradients.append(found["grad_coordinates"])
    assert not torch.equal(*gradients)


@every_variant
@pytest.mark.parametrize("dtype", DTYPES)
def test_runaway_coordinates(backend, device, variant, dtype):
    call = make_call(variant, device, dtype, channels=17)
    values = [65000.0, -1e30, 2.0**31, -(2.0**63), 3e38, math.inf, -math.inf, math.nan]
    call.tensors[1].view(-1)[: 23 * len(values) : 23] = torch.tensor(values).to(device, dtype)
    found = call.run()
    call.check(found)
    assert found["output"].isnan().sum() == 17
    assert found["grad_value"].isfinite().all()


@every_variant
def test_samples_outside_read_no_pixel(backend, device, variant):
    call = make_call(variant, device)
    call.tensors[0].fill_(math.nan)
    call.tensors[1].fill_(-40.0)
    call.tensors[2].fill_(math.inf)
    assert not any(result.any() for result in call.run().values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_offsets_keep_their_fraction_on_a_wide_image(backend, device, dtype):
    call = aggregate_call(device, dtype, batch=1, size=(2, 1920), offset_scale=1.0)
    call.tensors[1].fill_(0.25)
    call.check()


def test_a_geometry_beyond_32_bits(backend, device):
    far = 2**33
    call = aggregate_call(device, kernel_size=(3, 3), dilation=(far, 1), padding=(far, 1))
    call.check()


@every_variant
def test_empty_calls(backend, device, variant):
    for changes in [{"batch": 0}] + ([] if variant == "aggregate" else [{"queries": 0}]):
        call = make_call(variant, device, **changes)
        found = call.run()
        call.check(found)
        assert found["output"].numel() == 0


@every_variant
@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_results_repeat_bit_for_bit(native, device, variant, threads, set_threads, request):
    set_threads(threads)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    sizes = {"size": (60, 50)} if variant == "aggregate" else {"queries": 2000}
    call = make_call(variant, device, batch=1, groups=3, channels=16, **sizes)
    first = call.run()
    call.check(first)
    for _ in range(2):
        assert all(map(torch.equal, first.values(), call.run().values()))


@every_variant
def test_concurrent_callers(device, variant):
    calls = [make_call(variant, device, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for call, found in zip(calls, pool.map(lambda call: call.run(), calls), strict=True):
            call.check(found)


@every_variant
def test_the_portable_path_in_chunks(device, variant, monkeypatch):
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", 200)
    with force_portable():
        make_call(variant, device).check()


@pytest.mark.large
def test_the_far_end_of_a_value_beyond_32_bits(device):
    pixels, heads, channels = 2**16 + 2, 2**10, 32
    call = attention_call(
        device, torch.bfloat16, batch=1, shapes=[(1, 2)], groups=heads, channels=32
    )
    tail, locations, weights = call.tensors
    value = tail.new_zeros(1, pixels, heads, channels)
    value[:, -2:] = tail
    value.requires_grad_()
    both = [torch.cat([torch.zeros_like(tensor), tensor], 3) for tensor in (locations, weights)]
    output = deformkit.multi_scale_deform_attn(value, [(256, 256), (1, 2)], *both)
    (gradient,) = torch.autograd.grad(output, value, call.grad_output)
    assert value[:, :-2].numel() >= 2**31
    call.check({"output": output, "grad_value": gradient[:, -2:]})
