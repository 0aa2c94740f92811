"""Builds calls of aggregation and attention, and holds their results against the reference."""

import dataclasses
import math
import random

import torch

import deformkit
from gather_reference import reference_aggregate, reference_attention
from support import assert_near

AGGREGATE, ATTENTION = "deform_aggregate2d", "multi_scale_deform_attn"
OPERATORS = [AGGREGATE, ATTENTION]
# Attention takes two paths, by the form of its shapes.
VARIANTS = ["aggregate", "attention-list", "attention-tensor"]
RESULTS = ("output", "grad_value", "grad_coordinates", "grad_weights")


@dataclasses.dataclass
class Call:
    """The sampled tensor, its coordinates and their weights, with the other arguments by name."""

    name: str
    tensors: list
    options: dict
    grad_output: torch.Tensor

    @property
    def op(self):
        return getattr(torch.ops.deformkit, self.name).default

    @property
    def backward_op(self):
        return getattr(torch.ops.deformkit, f"{self.name}_backward").default

    @property
    def op_options(self):
        if self.name == AGGREGATE:
            kernel, stride, padding, dilation, *rest = self.options.values()
            return (list(kernel), list(stride), list(padding) * 2, list(dilation), *rest)
        shapes, edge_gradient = self.options.values()
        if isinstance(shapes, torch.Tensor):
            return (shapes, [], edge_gradient)
        return (None, [size for level in shapes for size in level], edge_gradient)

    def function(self, value, coordinates, weights):
        if self.name == AGGREGATE:
            return deformkit.deform_aggregate2d(value, coordinates, weights, **self.options)
        return deformkit.multi_scale_deform_attn(
            value, sampling_locations=coordinates, attention_weights=weights, **self.options
        )

    def leaves(self, wanted=(0, 1, 2)):
        return [t.detach().requires_grad_(i in wanted) for i, t in enumerate(self.tensors)]

    def run(self, wanted=(0, 1, 2), function=None):
        """The output and the wanted gradients, by name."""
        leaves = self.leaves(wanted)
        output = (function or self.function)(*leaves)
        gradients = torch.autograd.grad(output, [leaves[i] for i in wanted], self.grad_output)
        names = [RESULTS[i + 1] for i in wanted]
        return {"output": output.detach(), **dict(zip(names, gradients, strict=True))}

    def reference(self):
        reference = reference_aggregate if self.name == AGGREGATE else reference_attention
        found = reference(self.tensors, self.grad_output, self.options)
        return dict(zip(RESULTS, found, strict=True))

    def check(self, found=None, expected=None):
        found, expected = found or self.run(), expected or self.reference()
        models = dict(zip(RESULTS, (self.tensors[0], *self.tensors), strict=True))
        for name, result in found.items():
            assert (result.dtype, result.device) == (models[name].dtype, models[name].device), name
            assert_near(result, expected[name], name, least_scale=1.0)


def _drawing(device, seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(shape, dtype, scale=1.0, mean=0.0):
        values = torch.randn(shape, generator=generator, dtype=torch.float64) * scale + mean
        # On this grid float32 positions are exact, so they lie in the same cell as the reference's.
        return (values if dtype == torch.float64 else (values * 4096).round() / 4096).to(
            device, dtype
        )

    return draw


def aggregate_call(
    device="cpu",
    dtype=torch.float32,
    *,
    batch=2,
    size=(5, 7),
    groups=2,
    channels=3,
    kernel_size=(3, 2),
    stride=(1, 2),
    padding=(1, 2),
    dilation=(1, 3),
    offset_scale=1.5,
    remove_center=False,
    edge_gradient=True,
    spread=1.0,
    coordinate_dtypes=None,
    seed=0,
):
    """`channels` is per group. By default no two sizes are alike, so that swapped axes show."""
    axes = zip(size, kernel_size, stride, padding, dilation, strict=True)
    out = (batch, *(len(range(d * (k - 1), n + 2 * p, s)) for n, k, s, p, d in axes))
    samples, draw = groups * (math.prod(kernel_size) - remove_center), _drawing(device, seed)
    offset_dtype, mask_dtype = coordinate_dtypes or (dtype, dtype)
    tensors = [
        draw((batch, *size, groups * channels), dtype),
        draw((*out, 2 * samples), offset_dtype, spread),
        draw((*out, samples), mask_dtype),
    ]
    options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    options |= {"dilation": dilation, "groups": groups, "offset_scale": offset_scale}
    options |= {"remove_center": remove_center, "edge_gradient": edge_gradient}
    return Call(AGGREGATE, tensors, options, draw((*out, groups * channels), dtype))


def attention_call(
    device="cpu",
    dtype=torch.float32,
    *,
    batch=2,
    shapes=((4, 6), (3, 2)),
    groups=2,
    channels=5,
    queries=7,
    points=3,
    as_tensor=False,
    edge_gradient=True,
    spread=1.0,
    coordinate_dtypes=None,
    seed=0,
):
    samples, draw = (batch, queries, groups, len(shapes), points), _drawing(device, seed)
    location_dtype, weight_dtype = coordinate_dtypes or (dtype, dtype)
    tensors = [
        draw((batch, sum(map(math.prod, shapes)), groups, channels), dtype),
        draw((*samples, 2), location_dtype, 0.35 * spread, 0.5),
        draw(samples, weight_dtype),
    ]
    levels = torch.tensor(shapes, device=device) if as_tensor else list(shapes)
    options = {"spatial_shapes": levels, "edge_gradient": edge_gradient}
    return Call(ATTENTION, tensors, options, draw((batch, queries, groups * channels), dtype))


def make_call(variant, device="cpu", dtype=torch.float32, **changes):
    if variant == "aggregate":
        return aggregate_call(device, dtype, **changes)
    return attention_call(device, dtype, as_tensor=variant == "attention-tensor", **changes)


def random_call(variant, device, dtype, seed):
    rng = random.Random(f"{variant}-{seed}")

    def pair(least, most):
        return rng.randint(least, most), rng.randint(least, most)

    if variant == "aggregate":
        kernel, dilation, padding = pair(1, 4), pair(1, 3), pair(0, 3)
        axes = zip(kernel, dilation, padding, strict=True)
        changes = {
            "size": [max(rng.randint(1, 14), d * (k - 1) + 1 - 2 * p) for k, d, p in axes],
            "kernel_size": kernel,
            "stride": pair(1, 2),
            "padding": padding,
            "dilation": dilation,
            "offset_scale": rng.choice([1.0, 1.0, 0.5, 2.0, -1.25]),
            "remove_center": kernel != (1, 1) and rng.random() < 0.4,
        }
    else:
        shapes = [pair(1, 11) for _ in range(rng.randint(1, 4))]
        changes = {"shapes": shapes, "queries": rng.randint(1, 70), "points": rng.randint(1, 5)}
    changes |= {"batch": rng.randint(1, 3), "groups": rng.randint(1, 4), "seed": seed}
    changes |= {"channels": (1, 7, 16, 32, 24, 45, 64, 131)[seed % 8]}
    changes |= {"edge_gradient": rng.random() < 0.5, "spread": rng.choice([0.3, 1.0, 3.0])}
    return make_call(variant, device, dtype, **changes)
