"""Full-size cases, and tensors of more than 2^31 elements. Each needs up to 11 GiB."""

import sys

import pytest
import torch

from conv_cases import Call, make_call
from support import run_python

pytestmark = pytest.mark.large

VIDEO_LAYER = {"channels": 160, "out_channels": 64, "size": (256, 256), "offset_groups": 8}


def test_23_frames_of_video(device):
    """A column buffer for this call has more than 2^31 elements."""
    last = make_call(device, batch=1, **VIDEO_LAYER)
    call = make_call(device, batch=0, **VIDEO_LAYER)
    call.tensors |= {name: last.tensors[name] for name in ("weight", "bias")}
    for name in ("input", "offset", "mask"):
        others = torch.randn(22, *last.tensors[name].shape[1:], device=device)
        call.tensors[name] = torch.cat([others, last.tensors[name]])
    # With no gradient for the other frames, the parameters' gradients are the last frame's.
    call.grad_output = torch.zeros(23, 64, 256, 256, device=device)
    call.grad_output[-1:] = last.grad_output
    found = call.run()
    assert not found["input"][:-1].any()
    last.check({name: t if name in ("weight", "bias") else t[-1:] for name, t in found.items()})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_23_frames_of_video_need_little_resident_memory():
    code = """
        import re, torch, deformkit

        def mebibytes(field):
            status = open("/proc/self/status").read()
            return int(re.search(field + r":\\s+(\\d+)", status)[1]) / 1024

        def scratch(step):
            before = mebibytes("VmRSS")
            results = step()
            print(mebibytes("VmHWM") - before - sum(t.nbytes for t in results) / 2**20)
            return results

        torch.set_num_threads(2)
        shapes = [(23, 160, 256, 256), (23, 144, 256, 256), (64, 160, 3, 3), (23, 72, 256, 256)]
        input, offset, weight, mask = leaves = [torch.randn(s, requires_grad=True) for s in shapes]
        grad_output = torch.randn(23, 64, 256, 256)
        # The first backward pass imports modules, whatever it differentiates.
        torch.autograd.grad(weight * 2, weight, weight)
        options = {"padding": 1, "mask": mask}
        (output,) = scratch(lambda: [deformkit.deform_conv2d(input, offset, weight, **options)])
        scratch(lambda: torch.autograd.grad(output, leaves, grad_output))
    """
    forward, backward = map(float, run_python(code).split())
    print(f"scratch: {forward:.1f} MiB forward, {backward:.1f} MiB backward")
    assert 0 < forward <= 96
    assert 0 < backward <= 160


# The tensor that passes 2^31 elements, the batch, and the layer.
HUGE_LAYERS = {
    "input": (2049, {"channels": 64, "size": (128, 128), "stride": 21}),
    "offset": (1340, {"channels": 1, "size": (128, 128), "kernel": 7, "padding": 3}),
    "output": (
        2049,
        {"channels": 1, "out_channels": 64, "size": (128, 128), "kernel": 1, "padding": 0},
    ),
}


@pytest.mark.parametrize("huge", HUGE_LAYERS)
def test_the_far_end_of_a_huge_batch(device, huge):
    batch, geometry = HUGE_LAYERS[huge]
    geometry = {"out_channels": 2, "offset_groups": 1, "mask": huge != "offset", **geometry}
    last = make_call(device, torch.bfloat16, batch=1, **geometry)

    def after_zeros(tensor):
        if tensor is None:
            return None
        whole = tensor.new_zeros(batch, *tensor.shape[1:])
        whole[-1:] = tensor
        return whole

    tensors = {name: after_zeros(last.tensors[name]) for name in ("input", "offset", "mask")}
    options = (last.stride, last.padding, last.dilation, True)
    found = Call(last.tensors | tensors, after_zeros(last.grad_output), *options).run()
    assert found[huge].numel() > 2**31
    assert not found["input"][0].any()
    last.check({name: t if name in ("weight", "bias") else t[-1:] for name, t in found.items()})
