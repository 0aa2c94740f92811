"""deformkit.explain."""

import re

import pytest
import torch

from conv_cases import LAYER_KINDS, RANKS, make_call, small_call
from deformkit import explain
from support import OperatorLog


def explained(call):
    options = {"stride": call.stride, "padding": call.padding, "dilation": call.dilation}
    return explain(**call.tensors, **options)


@pytest.mark.parametrize("rank", RANKS)
def test_it_states_the_scratch_that_the_call_takes(set_threads, rank):
    set_threads(3)
    call = small_call(rank)
    text = explained(call)
    _, *needed = getattr(torch.ops.deformkit, f"_deform_conv{rank}d_plans_cpu")(*call.op_arguments)
    assert re.findall(r"scratch: (\d+) KiB", text) == [str(-(-size // 1024)) for size in needed]
    assert "of 3 threads" in text
    assert "tile" in text


def test_it_names_the_kernel(native, device):
    if device.type != "cpu":
        pytest.skip("the wording is that of the CPU kernels")
    for kind, kernel in (("dense", "dense"), ("depthwise", "depthwise")):
        assert f"{kernel} kernel, {native}" in explained(make_call(**LAYER_KINDS[kind]))


@pytest.mark.parametrize(
    ("input", "offset", "weight", "words"),
    [
        ((1, 8, 32, 32), (1, 144, 32, 32), (8, 8, 3, 3), "pixel kernel.*?fills only 1 of"),
        ((1, 256, 2, 3), (1, 18, 2, 3), (256, 256, 3, 3), "unpacked kernel.*?not pay for 6 pixels"),
    ],
)
def test_it_says_why_a_layer_has_a_kernel_of_its_own(input, offset, weight, words):
    tensors = (torch.empty(shape, device="meta") for shape in (input, offset, weight))
    assert len(re.findall(words, explain(*tensors, padding=1), re.DOTALL)) == 2


def test_it_runs_nothing(device):
    call = make_call(device)
    with OperatorLog() as log:
        assert "scratch" in explained(call)
    ours = [name for name in log.names if "deform_conv" in name]
    assert ours == [f"deformkit::_deform_conv2d_plans_{device.type}"]


def test_meta_tensors_stand_for_the_cpu_at_any_size():
    assert explained(make_call("meta")) == explained(make_call())
    shapes = [(10**6, 64, 1080, 1920), (10**6, 18, 1080, 1920), (64, 64, 3, 3)]
    assert "scratch" in explain(*(torch.empty(s, device="meta") for s in shapes), padding="same")


def test_it_follows_autocast(device):
    with torch.autocast(device.type, torch.bfloat16):
        call = make_call(device)
        call.tensors["input"] = call.tensors["input"].bfloat16()
        found = explained(call)
    wide = {"offset_dtype": torch.float32, "mask_dtype": torch.float32}
    assert found == explained(make_call(device, torch.bfloat16, **wide))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [({"stride": 2}, "needs stride=2"), ({"weight": None}, "weight must be a tensor")],
)
def test_it_refuses_what_the_call_refuses(changes, pattern):
    with pytest.raises(ValueError, match=pattern):
        explain(**{**make_call().tensors, "padding": 1, **changes})
