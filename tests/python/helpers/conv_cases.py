"""Builds convolution calls with random data, and holds their results against the reference."""

import dataclasses
import math
import random

import torch

import deformkit
from conv_reference import reference_conv
from support import assert_near

NAMES = ("input", "offset", "weight", "bias", "mask")
FUNCTIONS = {1: deformkit.deform_conv1d, 2: deformkit.deform_conv2d, 3: deformkit.deform_conv3d}
RANKS = list(FUNCTIONS)


@dataclasses.dataclass
class Call:
    """The arguments of one call, and a gradient for its output."""

    tensors: dict
    grad_output: torch.Tensor
    stride: tuple
    padding: tuple
    dilation: tuple
    edge_gradient: bool

    @property
    def rank(self):
        return len(self.stride)

    @property
    def op(self):
        return getattr(torch.ops.deformkit, f"deform_conv{self.rank}d").default

    @property
    def backward_op(self):
        return getattr(torch.ops.deformkit, f"deform_conv{self.rank}d_backward").default

    @property
    def op_arguments(self):
        options = (list(self.stride), list(self.padding) * 2, list(self.dilation))
        return (*self.tensors.values(), *options, self.edge_gradient)

    def function(self, input, offset, weight, bias, mask):
        options = (self.stride, self.padding, self.dilation)
        return FUNCTIONS[self.rank](input, offset, weight, bias, *options, mask, self.edge_gradient)

    def leaves(self, wanted=NAMES):
        return [
            None if tensor is None else tensor.detach().requires_grad_(name in wanted)
            for name, tensor in self.tensors.items()
        ]

    def run(self, wanted=NAMES, function=None):
        """The output and the wanted gradients, by name."""
        leaves = self.leaves(wanted)
        output = (function or self.function)(*leaves)
        named = zip(NAMES, leaves, strict=True)
        sources = {name: leaf for name, leaf in named if leaf is not None and name in wanted}
        gradients = torch.autograd.grad(output, list(sources.values()), self.grad_output)
        return {"output": output.detach(), **dict(zip(sources, gradients, strict=True))}

    def reference(self):
        options = (self.stride, self.padding, self.dilation, self.edge_gradient)
        return reference_conv(self.tensors, self.grad_output, *options)

    def check(self, found=None, expected=None):
        found, expected = found or self.run(), expected or self.reference()
        input, offset, weight = (self.tensors[name] for name in NAMES[:3])
        taps = math.prod(weight.shape[2:])
        fan_out = weight.shape[0] * weight.shape[1] // input.shape[1]
        shared_channels = input.shape[1] * self.rank * taps // offset.shape[1]
        positions = self.grad_output[:, 0].numel()
        # A sum of n unit terms has the scale sqrt(n), even where they happen to cancel.
        terms = {
            "output": weight[0].numel(),
            "input": fan_out,
            "offset": fan_out * shared_channels,
            "mask": fan_out * shared_channels,
            "weight": positions,
            "bias": positions,
        }
        for name, result in found.items():
            model = self.tensors.get(name, input)
            assert (result.dtype, result.device) == (model.dtype, model.device), name
            coarser = max(model.dtype, input.dtype, key=lambda dtype: torch.finfo(dtype).eps)
            assert_near(result, expected[name], name, math.sqrt(terms[name]), coarser)


def make_call(
    device="cpu",
    dtype=torch.float32,
    *,
    batch=2,
    channels=4,
    out_channels=6,
    size=(6, 7),
    kernel=3,
    stride=1,
    padding=1,
    dilation=1,
    groups=1,
    offset_groups=2,
    bias=True,
    mask=True,
    edge_gradient=True,
    spread=1.5,
    offset_dtype=None,
    mask_dtype=None,
    seed=0,
):
    kernel, stride, padding, dilation = (
        (value,) * len(size) if isinstance(value, int) else tuple(value)
        for value in (kernel, stride, padding, dilation)
    )
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    out_size = [len(range(d * (k - 1), n + 2 * p, s)) for n, k, s, p, d in axes]
    samples = offset_groups * math.prod(kernel)
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape, dtype=dtype, scale=1.0):
        values = torch.randn(shape, generator=generator, dtype=torch.float64) * scale
        return values.to(device, dtype)

    tensors = {
        "input": draw(batch, channels, *size),
        "offset": draw(
            batch, samples * len(size), *out_size, dtype=offset_dtype or dtype, scale=spread
        ),
        "weight": draw(out_channels, channels // groups, *kernel),
        "bias": draw(out_channels) if bias else None,
        "mask": draw(batch, samples, *out_size, dtype=mask_dtype or dtype) if mask else None,
    }
    grad_output = draw(batch, out_channels, *out_size)
    return Call(tensors, grad_output, stride, padding, dilation, edge_gradient)


def small_call(rank, device="cpu", dtype=torch.float32, **changes):
    """A call in which no two sizes are alike, so that swapped axes show."""
    geometry = {
        "size": (5, 7, 4)[:rank],
        "kernel": (3, 2, 1)[:rank],
        "stride": (1, 2, 1)[:rank],
        "padding": (1, 0, 2)[:rank],
        "dilation": (1, 2, 1)[:rank],
        "groups": 2,
    }
    return make_call(device, dtype, **{**geometry, **changes})


def _random_channels(rng, kind):
    """(groups, input channels per group, output channels per group)"""
    if kind == "wide":
        return 1, rng.choice([64, 72, 96, 129, 136]), rng.choice([33, 64, 75, 130])
    if kind == "depthwise":
        return rng.choice([3, 16, 24, 37, 80, 132]), 1, rng.choice([1, 1, 2])
    if kind == "small groups":
        return rng.choice([2, 5, 8, 18]), rng.choice([2, 3, 4, 8]), rng.choice([1, 2, 4, 8])
    if kind == "wide groups":
        return rng.choice([2, 3]), rng.choice([16, 20, 48]), rng.choice([7, 16, 40])
    return 1, rng.randint(1, 36), rng.randint(1, 20)


def random_geometry(rank, seed):
    """Arguments for `make_call`. Five seeds in a row cover every kind of grouping."""
    rng = random.Random(f"{rank}-{seed}")
    kind = ("narrow", "wide", "depthwise", "small groups", "wide groups")[seed % 5]
    groups, per_group, out_per_group = _random_channels(rng, kind)
    channels = groups * per_group
    largest_kernel, largest_size = {1: (7, 150), 2: (4, 15), 3: (3, 6)}[rank]
    kernel = [rng.randint(1, largest_kernel) for _ in range(rank)]
    dilation = [rng.choice([1, 1, 2, 3]) for _ in range(rank)]
    padding = [rng.randint(0, 3 if rank < 3 else 1) for _ in range(rank)]
    axes = zip(kernel, dilation, padding, strict=True)
    divisors = [n for n in range(1, 19) if channels % n == 0]
    return {
        "batch": rng.randint(1, 3),
        "channels": channels,
        "out_channels": groups * out_per_group,
        "size": [max(rng.randint(1, largest_size), d * (k - 1) + 1 - 2 * p) for k, d, p in axes],
        "kernel": kernel,
        "stride": [rng.choice([1, 1, 2, 3]) for _ in range(rank)],
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "offset_groups": rng.choice([1, *divisors]),
        "bias": rng.random() < 0.5,
        "mask": rng.random() < 0.6,
        "edge_gradient": rng.random() < 0.5,
        "spread": rng.choice([0.3, 1.0, 1.0, 4.0]),
        "seed": seed,
    }


# One layer for each kind of kernel, for the tests that must reach them all.
LAYER_KINDS = {
    "dense": {"channels": 20, "out_channels": 19, "offset_groups": 1},
    "offset groups": {"channels": 32, "out_channels": 16, "offset_groups": 4},
    "straddling": {"channels": 12, "out_channels": 9, "groups": 3, "offset_groups": 2},
    "depthwise": {"channels": 18, "out_channels": 18, "groups": 18, "offset_groups": 1},
}


def packed_layer(rank, device="cpu", **changes):
    """A layer of 4 to 6 channels whose predictor is no longer zero."""
    options = {"stride": (2, 1, 1)[:rank], "padding": 1, "groups": 2, "offset_groups": 2, **changes}
    layer = getattr(deformkit, f"PackedDeformConv{rank}d")(4, 6, (3, 2, 2)[:rank], **options)
    for parameter in layer.predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer.to(device)


def layer_input(rank, device="cpu", batch=3, grow=0):
    return torch.randn(batch, 4, *(size + grow for size in (9, 7, 5)[:rank]), device=device)


def layer_results(layer, input):
    """The output, and the gradients of the input and of the parameters."""
    input = input.detach().requires_grad_()
    output = layer(input)
    parameters = [parameter for _, parameter in sorted(layer.named_parameters())]
    return output, *torch.autograd.grad(output.square().sum(), [input, *parameters])


def assert_same_results(layer, other, input):
    pairs = zip(layer_results(layer, input), layer_results(other, input), strict=True)
    for found, expected in pairs:
        assert_near(found, expected)
