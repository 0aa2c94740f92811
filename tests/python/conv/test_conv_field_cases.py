"""Calls that failed in other libraries. test_conv_large.py has those that need much memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conv_cases import LAYER_KINDS, make_call
from deformkit import DeformConv2d, PackedDeformConv2d, deform_conv2d
from support import jit

BATCHES = [1, 31, 33, 64, 80, 97]


class Block(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.body = nn.Sequential()
        for source in (channels, width, width):
            conv = nn.Conv2d(source, width, 3, padding=1, bias=False)
            self.body.extend([conv, nn.BatchNorm2d(width), nn.LeakyReLU(0.1)])
        self.shortcut = nn.Conv2d(channels, width, 1, bias=False)

    def forward(self, input):
        return F.max_pool2d(self.body(input) + self.shortcut(input), 2)


def few_shot_networks(widths):
    """A ResNet-12, and a copy whose last three blocks are deformable."""
    blocks = map(Block, (3, *widths), widths)
    dense = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 5))
    deformable = copy.deepcopy(dense)
    for block in deformable[1:4]:
        for index in (0, 3, 6):
            block.body[index] = PackedDeformConv2d.from_conv(block.body[index], modulated=False)
    return dense, deformable


# In float32 a few pooling and ReLU decisions flip between the two networks.
@pytest.mark.parametrize(
    ("batch", "size", "widths", "dtype", "tolerance"),
    [
        *((batch, 16, (4, 6, 8, 10), torch.float64, 1e-9) for batch in BATCHES),
        pytest.param(64, 84, (64, 160, 320, 640), torch.float32, 2e-2, marks=pytest.mark.large),
    ],
)
def test_every_batch_size_trains(device, batch, size, widths, dtype, tolerance):
    dense, model = (network.to(device, dtype) for network in few_shot_networks(widths))
    images = torch.randn(batch, 3, size, size, device=device, dtype=dtype)
    labels = torch.randint(5, (batch,), device=device)
    for network in (dense, model):
        F.cross_entropy(network(images), labels).backward()
    for name, parameter in dense.named_parameters():
        error = model.get_parameter(name).grad - parameter.grad
        assert error.norm() < tolerance * parameter.grad.norm(), name

    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert model[3].body[6].predictor.weight.any()
    model.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    assert all(p.grad.any() and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("batch", BATCHES)
def test_a_samples_result_does_not_depend_on_its_batch(native, device, batch):
    call = make_call(device, batch=batch, channels=20, size=(5, 5), kernel=(1, 3), bias=False)
    together = call.run()
    if batch == 33:
        call.check(together)
    for name in ("input", "offset", "mask"):
        call.tensors[name] = call.tensors[name][-1:]
    call.grad_output = call.grad_output[-1:]
    call.check({name: together[name][-1:] for name in ("output", "input", "offset", "mask")})


def test_a_gradient_that_is_not_contiguous(backend, device):
    call = make_call(
        device,
        batch=32,
        channels=6,
        out_channels=16,
        size=(14, 14),
        kernel=4,
        offset_groups=1,
        bias=False,
        mask=False,
    )
    stem = nn.Sequential(nn.Conv2d(3, 6, 5), nn.MaxPool2d(2)).to(device)
    head = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(576, 10)).to(device)
    images = torch.randn(32, 3, 32, 32, device=device)
    call.tensors["input"] = 3 * stem(images).detach()
    output = call.function(**call.tensors).requires_grad_()
    (gradient,) = torch.autograd.grad(head(output).sum(), output)
    call.grad_output = (gradient / gradient.std()).to(memory_format=torch.channels_last)
    call.check()


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_the_gradient_of_a_sum_has_stride_zero(backend, device, kind):
    call = make_call(device, **LAYER_KINDS[kind])
    leaves = call.leaves()
    call.function(*leaves).sum().backward()
    call.grad_output = torch.ones_like(call.grad_output)
    call.check({name: leaf.grad for name, leaf in zip(call.tensors, leaves, strict=True)})


def test_a_predictor_that_lacks_the_stride_is_named(device):
    layer = DeformConv2d(128, 128, 3, stride=2, padding=1, device=device)
    input = torch.zeros((), device=device).expand(16, 128, 160, 160)
    wrong, right = input[:, :27], input[:, :27, :80, :80]
    for name, offsets, masks in (("offset", wrong, wrong), ("mask", right, wrong)):
        with pytest.raises(RuntimeError) as caught:
            layer(input, offsets[:, :18], masks[:, 18:])
        assert f"{name} is 160x160 but the output is 80x80" in str(caught.value)
        assert f"predicts the {name} probably needs stride=2" in str(caught.value)
        assert "legacy_offset_view" in str(caught.value)


@pytest.mark.parametrize(
    ("batch", "size"), [(2, 12), pytest.param(16, 160, marks=pytest.mark.large)]
)
def test_offset_and_mask_may_be_slices_of_one_tensor(device, batch, size):
    call = make_call(
        device,
        batch=batch,
        channels=128,
        out_channels=128,
        size=(size, size),
        stride=2,
        offset_groups=1,
    )
    packed = torch.cat([call.tensors["offset"], call.tensors["mask"]], 1)
    call.tensors["offset"], call.tensors["mask"] = packed[:, :18], packed[:, 18:]
    call.check()


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("mask", [True, False])
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_the_optional_mask_passes_gradcheck_in_torchscript(device, contiguous, mask):
    call = make_call(
        device,
        torch.float64,
        batch=1,
        channels=2,
        out_channels=2,
        size=(3, 4),
        kernel=2,
        padding=0,
        mask=mask,
    )
    if not contiguous:
        call.tensors = {
            n: t if t is None or t.dim() == 1 else t.mT.contiguous().mT
            for n, t in call.tensors.items()
        }
    scripted = jit.script(deform_conv2d)

    def function(input, offset, weight, bias, mask):
        return scripted(input, offset, weight, bias, mask=mask)

    call.check(call.run(function=function))
    assert torch.autograd.gradcheck(function, call.leaves(), nondet_tol=1e-12)


def test_scratch_for_23_frames_of_video_is_small_and_the_same_for_230(set_threads):
    def scratch(batch, threads):
        set_threads(threads)
        shapes = [
            (batch, 160, 256, 256),
            (batch, 144, 256, 256),
            (64, 160, 3, 3),
            (64,),
            (batch, 72, 256, 256),
        ]
        tensors = [torch.zeros(()).expand(shape) for shape in shapes]
        plans = torch.ops.deformkit._deform_conv2d_plans_cpu
        return plans(*tensors, [1, 1], [1] * 4, [1, 1], True)[1:]

    forward, backward = scratch(23, 2)
    assert 0 < forward <= 96 * 2**20
    assert 0 < backward <= 160 * 2**20
    padded_image, weights = 4 * 160 * 258 * 258, 4 * 64 * 160 * 9
    assert max(scratch(23, 64)) <= 3 * padded_image + 2 * weights + 64 * 2 * 2**20
    assert scratch(230, 2) == scratch(23, 2)
