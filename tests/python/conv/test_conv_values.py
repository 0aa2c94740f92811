"""The output and all five gradients, against the reference and against other implementations."""

import functools
import itertools

import pytest
import torch
import torchvision

from benchmarks.portable_path import force_portable
from conv_cases import FUNCTIONS, LAYER_KINDS, NAMES, RANKS, make_call, random_geometry, small_call
from deformkit._conv.portable import portable_conv
from deformkit._runtime import portable
from support import DTYPES, OperatorLog, assert_near

SEEDS = {1: 15, 2: 40, 3: 15}
GEOMETRIES = [(rank, seed) for rank, count in SEEDS.items() for seed in range(count)]
NARROW_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@functools.cache
def random_case(rank, seed, dtype, device):
    call = make_call(device, dtype, **random_geometry(rank, seed))
    if seed % 3 == 0:
        # Halves and whole numbers land on cell borders and on the image's edge.
        call.tensors["offset"] = (2 * call.tensors["offset"]).round() / 2
    return call, call.reference()


@pytest.mark.parametrize(("rank", "seed"), GEOMETRIES)
def test_random_geometry(backend, device, rank, seed):
    for dtype in (torch.float32, DTYPES[1 + seed // 5 % 3]):
        call, expected = random_case(rank, seed, dtype, device)
        call.check(expected=expected)


@pytest.mark.large
@pytest.mark.parametrize("rank", RANKS)
def test_many_more_random_geometries(backend, device, rank):
    for seed in range(100, 200):
        call, expected = random_case(rank, seed, DTYPES[seed % 4], device)
        call.check(expected=expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_every_dtype_in_every_kind_of_layer(backend, device, kind, dtype):
    make_call(device, dtype, **LAYER_KINDS[kind]).check()


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_offset_and_mask_have_dtypes_of_their_own(backend, device, dtype):
    pairs = itertools.product(NARROW_DTYPES, repeat=2)
    for rank, (offset_dtype, mask_dtype) in zip(itertools.cycle(RANKS), pairs):
        small_call(rank, device, dtype, offset_dtype=offset_dtype, mask_dtype=mask_dtype).check()


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_every_subset_of_the_gradients(backend, device, kind):
    call = make_call(device, **LAYER_KINDS[kind])
    expected = call.reference()
    for count in range(1, len(NAMES)):
        for wanted in itertools.combinations(NAMES, count):
            call.check(call.run(wanted), expected)


def test_gradients_that_nobody_asked_for_are_empty(backend, device):
    call = make_call(device, bias=False)
    gradients = call.backward_op(call.grad_output, *call.op_arguments, [0, 1, 0, 1, 0])
    shapes = [(0,), call.tensors["offset"].shape, (0,), (0,), (0,)]
    assert [gradient.shape for gradient in gradients] == shapes


@pytest.mark.parametrize("step", [None, 1.0, 0.5, 100.0], ids=["any", "whole", "half", "zero"])
@pytest.mark.parametrize("seed", range(5))
def test_matches_torchvision(backend, device, seed, step):
    call = make_call(device, torch.float64, **{**random_geometry(2, seed), "edge_gradient": True})
    if step:
        call.tensors["offset"] = (call.tensors["offset"] / step).round() * step

    def peer(input, offset, weight, bias, mask):
        options = (call.stride, call.padding, call.dilation)
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, *options, mask)

    call.check(expected=call.run(function=peer))


@pytest.mark.parametrize("rank", RANKS)
def test_zero_offsets_give_an_ordinary_convolution(backend, device, rank):
    call = small_call(rank, device, torch.float64, spread=0.0, mask=False)

    def dense(input, _offset, weight, bias, _mask):
        options = (call.stride, call.padding, call.dilation)
        return getattr(torch, f"conv{rank}d")(input, weight, bias, *options, 2)

    wanted = ("input", "weight", "bias")
    call.check(call.run(wanted), call.run(wanted, dense))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("padding", "kernel"), [("same", 3), ("same", (4, 2, 3)), ("valid", 2)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_padding_is_that_of_an_ordinary_convolution(backend, device, rank, padding, kernel):
    kernel, dilation = kernel if isinstance(kernel, int) else kernel[:rank], (1, 3, 2)[:rank]
    input, _, weight, bias, _ = make_call(device, size=(8,) * rank, kernel=kernel).leaves()
    # In float32, cuDNN's fast algorithms lose more digits than the tolerance has to spare.
    exact = [tensor.double() for tensor in (input, weight, bias)]
    expected = getattr(torch, f"conv{rank}d")(*exact, 1, padding, dilation)
    offset = input.new_zeros(2, rank * weight[0, 0].numel(), *expected.shape[2:])
    found = FUNCTIONS[rank](input, offset, weight, bias, 1, padding, dilation)
    assert_near(found, expected)
    upstream = torch.randn_like(found)
    ours = torch.autograd.grad(found, (input, weight), upstream)
    dense = torch.autograd.grad(expected, exact[:2], upstream.double())
    for gradient, dense_gradient in zip(ours, dense, strict=True):
        assert_near(gradient, dense_gradient)


@pytest.mark.parametrize("rank", RANKS)
def test_gradcheck(backend, device, rank):
    size = ((6,), (3, 4), (2, 3, 2))[rank - 1]
    geometry = {"size": size, "kernel": 2, "padding": (1, 0, 0)[:rank], "offset_groups": 1}
    call = make_call(device, torch.float64, batch=1, channels=2, out_channels=2, **geometry)
    assert torch.autograd.gradcheck(call.function, call.leaves(), nondet_tol=1e-12)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("chunk", [50, 1500])
def test_portable_path_works_in_chunks(device, monkeypatch, rank, chunk):
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", chunk)
    with force_portable():
        make_call(device, size=(3, 4, 2)[:rank], batch=5, kernel=2).check()


def test_portable_path_keeps_no_samples_for_its_backward_pass(device, monkeypatch):
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", 4000)
    call = make_call(device, channels=16, size=(12, 12))
    leaves, saved = call.leaves(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda _: 0):
        portable_conv(*leaves, *call.op_arguments[5:])
    assert 0 < sum(saved) < 2 * sum(leaf.numel() for leaf in leaves)


def test_the_switch_forces_the_portable_path_only_while_it_is_on(device):
    def uses_plain_operations():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            make_call(device).run()
        return any(event.name == "aten::index_select" for event in profile.events())

    with force_portable():
        assert uses_plain_operations()
    assert not uses_plain_operations()


def test_a_plain_backward_pass_stays_fused_and_saves_only_the_inputs(device):
    call = make_call(device)
    leaves = call.leaves()
    with OperatorLog() as log:
        output = call.function(*leaves)
        saved = output.grad_fn.saved_tensors
        output.backward(call.grad_output)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in leaves]
    work = [name for name in log.names if name not in ("aten::detach", "aten::is_same_size")]
    assert work == ["deformkit::deform_conv2d", "deformkit::deform_conv2d_backward"]
