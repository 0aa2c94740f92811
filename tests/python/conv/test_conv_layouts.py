"""Strides and memory formats of every tensor that goes in or comes out."""

import itertools

import pytest
import torch

from conv_cases import LAYER_KINDS, NAMES, RANKS, make_call, small_call

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def reversed_axes(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    """A view among NaNs, so that reading a neighbour shows."""
    storage = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return storage[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def channel_slice(tensor):
    if tensor.dim() == 1:
        return every_other(tensor)
    border = torch.full_like(tensor[:, :1], torch.nan)
    return channels_last(torch.cat([border, tensor, border], 1))[:, 1:-1]


def expanded_batch(tensor):
    return tensor[:1].expand_as(tensor)


def expanded_last_axis(tensor):
    return tensor[..., :1].expand_as(tensor)


def one_value(tensor):
    return tensor.flatten()[0].expand_as(tensor)


def overlapping(tensor):
    return tensor.as_strided(tensor.shape, [1] * tensor.dim())


def negated_view(tensor):
    return torch._neg_view(-tensor)


PATTERNS = [
    channels_last,
    reversed_axes,
    every_other,
    channel_slice,
    expanded_batch,
    expanded_last_axis,
    one_value,
    overlapping,
    negated_view,
]


def rearrange(call, pattern, names):
    for name in names:
        if name == "grad_output":
            call.grad_output = pattern(call.grad_output)
        else:
            call.tensors[name] = pattern(call.tensors[name])
    return call


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)
def test_any_strides_for_each_tensor(backend, device, pattern):
    for name in (*NAMES, "grad_output"):
        rearrange(small_call(2, device), pattern, [name]).check()


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)
def test_any_strides_for_all_tensors_at_once(backend, device, pattern):
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float64])
    calls = [small_call(rank, device, next(dtypes)) for rank in RANKS]
    calls += [make_call(device, next(dtypes), **layer) for layer in LAYER_KINDS.values()]
    for call in calls:
        rearrange(call, pattern, (*NAMES, "grad_output"))
        before = [tensor.clone() for tensor in (*call.tensors.values(), call.grad_output)]
        call.check()
        assert all(map(torch.equal, before, (*call.tensors.values(), call.grad_output)))


@pytest.mark.parametrize("rank", CHANNELS_LAST)
@pytest.mark.parametrize("names", [[], ["input"], ["weight"], ["offset", "mask"]], ids=str)
def test_output_has_the_memory_format_of_an_ordinary_convolutions(backend, device, rank, names):
    call = rearrange(small_call(rank, device), channels_last, names)
    follows = "input" in names or "weight" in names
    memory_format = CHANNELS_LAST[rank] if follows else torch.contiguous_format
    assert call.function(**call.tensors).is_contiguous(memory_format=memory_format)
    arguments = tuple(call.tensors.values())
    transformed, _ = torch.func.vjp(call.function, *arguments)
    assert transformed.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("pattern", PATTERNS[:-1], ids=lambda pattern: pattern.__name__)
def test_fake_rule_predicts_the_native_strides(device, rank, pattern):
    def layouts(call):
        output = call.op(*call.op_arguments)
        gradients = call.backward_op(output, *call.op_arguments, [True] * 5)
        return [(result.shape, result.stride(), result.dtype) for result in (output, *gradients)]

    def on_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")

    single_values = {"channels": 1, "out_channels": 1, "groups": 1, "offset_groups": 1}
    for changes in ({}, {"batch": 1}, single_values, {"size": (1,) * rank, "kernel": 1}):
        call = rearrange(small_call(rank, device, **changes), pattern, NAMES)
        assert layouts(call) == layouts(rearrange(call, on_meta, NAMES))
