"""Which path each kind of derivative takes, its values across chunks, and its memory."""

import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import conv_cases
import gather_cases
from deformkit._runtime import portable
from deformkit._runtime.operator import OPERATORS
from support import OperatorLog, assert_near, run_python

every_kind = pytest.mark.parametrize("kind", ["conv", *gather_cases.VARIANTS])


class Case:
    """A float64 call of any operator, with a loss whose second derivatives are all there."""

    def __init__(self, kind, device, batch=3, **sizes):
        if kind == "conv":
            self.call = conv_cases.small_call(2, device, torch.float64, batch=batch, **sizes)
            self.tensors, self.name = tuple(self.call.tensors.values()), "deform_conv2d"
        else:
            self.call = gather_cases.make_call(kind, device, torch.float64, batch=batch)
            self.tensors, self.name = tuple(self.call.tensors), self.call.name
        self.every = tuple(range(len(self.tensors)))
        self.directions = tuple(map(torch.randn_like, self.tensors))
        options = self.call.op_arguments[5:] if kind == "conv" else self.call.op_options
        self.samples_per_image = OPERATORS[self.name].samples_per_image(*self.tensors, *options)

    def loss(self, *tensors):
        return self.call.function(*tensors).square().sum()

    def gradients(self, *tensors, create_graph=True):
        return torch.autograd.grad(self.loss(*tensors), tensors, create_graph=create_graph)

    def along(self, gradients):
        return sum((g * d).sum() for g, d in zip(gradients, self.directions, strict=True))

    def differenced_hessian_product(self, step=1e-7):
        """From the kernels' first gradients, which other tests hold to the reference."""

        def moved(by):
            pairs = zip(self.tensors, self.directions, strict=True)
            leaves = [(tensor + by * direction).requires_grad_() for tensor, direction in pairs]
            return self.gradients(*leaves, create_graph=False)

        return [(a - b) / (2 * step) for a, b in zip(moved(step), moved(-step), strict=True)]


def by_autograd(case):
    leaves = case.call.leaves()
    return torch.autograd.grad(case.along(case.gradients(*leaves)), leaves)


def by_checkpointed_autograd(case):
    leaves = case.call.leaves()
    loss = checkpoint(case.loss, *leaves, use_reentrant=False)
    return torch.autograd.grad(
        case.along(torch.autograd.grad(loss, leaves, create_graph=True)), leaves
    )


def by_batched_autograd(case):
    leaves, pulls = case.call.leaves(), [direction[None] for direction in case.directions]
    rows = torch.autograd.grad(case.gradients(*leaves), leaves, pulls, is_grads_batched=True)
    return [row[0] for row in rows]


def by_grad_of_grad(case):
    first = grad(case.loss, case.every)
    return grad(lambda *tensors: case.along(first(*tensors)), case.every)(*case.tensors)


def by_jacrev_of_grad(case):
    first = grad(case.loss, case.every)
    return jacrev(lambda *tensors: case.along(first(*tensors)), case.every)(*case.tensors)


def by_autograd_of_grad(case):
    leaves = case.call.leaves()
    return torch.autograd.grad(case.along(grad(case.loss, case.every)(*leaves)), leaves)


def by_vjp_of_grad(case):
    return vjp(grad(case.loss, case.every), *case.tensors)[1](case.directions)


def by_jvp_of_vjp_of_grad(case):
    """Both inner transforms have returned by the time that their saved tensors are used."""
    gradients, backward = vjp(grad(case.loss, case.every), *case.tensors)
    return jvp(backward, (gradients,), (case.directions,))[1]


def by_jvp_of_grad(case):
    return jvp(grad(case.loss, case.every), case.tensors, case.directions)[1]


def by_grad_of_jvp(case):
    slope = lambda *tensors: jvp(case.loss, tensors, case.directions)[1]  # noqa: E731
    return grad(slope, case.every)(*case.tensors)


def by_vmap_of_grad_of_grad(case):
    first = grad(case.loss, case.every)
    second = grad(lambda *tensors: case.along(first(*tensors)), case.every)
    return [rows[1] for rows in vmap(second)(*(torch.stack([2 * t, t]) for t in case.tensors))]


WAYS = [way for name, way in globals().items() if name.startswith("by_")]


@pytest.mark.parametrize("kind", ["conv", "aggregate", "attention-tensor"])
@pytest.mark.parametrize("images_per_chunk", [0.6, 2, 3])
def test_every_way_to_a_second_derivative_agrees(device, monkeypatch, kind, images_per_chunk):
    case = Case(kind, device)
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", int(case.samples_per_image * images_per_chunk))
    expected = case.differenced_hessian_product()
    for way in WAYS:
        for found, right in zip(way(case), expected, strict=True):
            # The differences have float32's precision.
            assert_near(found, right, way.__name__, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["conv", "attention-list"])
def test_third_derivatives_through_chunks(device, monkeypatch, kind):
    case = Case(kind, device, batch=2)
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", int(case.samples_per_image * 0.6))
    options = {"fast_mode": True, "nondet_tol": 1e-9}
    assert torch.autograd.gradgradcheck(case.gradients, case.call.leaves(), **options)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_the_backward_operator_keeps_its_arguments_tangents(device, grad_mode):
    case = Case("conv", device)
    options = (*case.call.op_arguments[5:], [True] * 5)
    with torch.set_grad_enabled(grad_mode), forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, case.tensors, case.directions))
        grad_output = 2 * case.call.function(*duals)
        gradients = torch.ops.deformkit.deform_conv2d_backward(grad_output, *duals, *options)
        tangents = [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]
    for found, right in zip(tangents, case.differenced_hessian_product(), strict=True):
        assert_near(found, right, dtype=torch.float32)


@pytest.mark.parametrize("name", conv_cases.NAMES)
def test_a_penalty_on_one_gradient_alone(device, name):
    call = conv_cases.small_call(2, device, torch.float64)

    def function(tensor):
        return call.function(**{**call.tensors, name: tensor})

    leaf = call.tensors[name].clone().requires_grad_()
    assert torch.autograd.gradgradcheck(function, leaf, fast_mode=True, nondet_tol=1e-12)


@every_kind
@pytest.mark.parametrize("how", ["create_graph", "grad", "vjp"])
def test_the_first_gradient_runs_on_the_kernels(device, kind, how):
    case = Case(kind, device)
    with OperatorLog() as log:
        if how == "create_graph":
            found = case.gradients(*case.call.leaves())
        elif how == "grad":
            found = grad(case.loss, case.every)(*case.tensors)
        else:
            loss, backward = vjp(case.loss, *case.tensors)
            found = backward(torch.ones_like(loss))
    ours = [name for name in log.names if name.startswith("deformkit::")]
    assert ours == [f"deformkit::{case.name}", f"deformkit::{case.name}_backward"]
    assert "aten::index_select" not in log.names
    plain = case.gradients(*case.call.leaves(), create_graph=False)
    for gradient, expected in zip(found, plain, strict=True):
        assert_near(gradient, expected)


def test_no_grad_inside_and_outside_a_transform(device):
    case = Case("conv", device)
    input, *others = case.call.leaves()

    def constant_loss(input):
        with torch.no_grad():
            loss = case.loss(input, *others)
        return loss + input.sum()

    assert torch.equal(grad(constant_loss)(input), torch.ones_like(input))
    with torch.no_grad():
        found = grad(case.loss)(input, *others)
    assert not found.requires_grad
    assert_near(found, case.gradients(input, *others)[0])


@pytest.mark.needs("torch.compile over torch.func")
def test_a_compiled_func_grad(device):
    case = Case("conv", device)
    compiled = torch.compile(grad(case.loss, case.every), fullgraph=True, backend="aot_eager")
    pairs = zip(compiled(*case.tensors), case.gradients(*case.call.leaves()), strict=True)
    for found, expected in pairs:
        assert_near(found, expected)


class PeakMemory(OperatorLog):
    """The most bytes that the operators' results held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.storages[StorageWeakRef(storage)] = storage.nbytes()
        self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.storages.values()))
        return result


@pytest.mark.parametrize("way", [by_autograd, by_grad_of_grad])
def test_a_second_derivative_holds_no_samples_of_other_images(device, monkeypatch, way):
    # Samples far outweigh the tensors, as the kernel is large and all channels share its offsets.
    sizes = {"channels": 64, "out_channels": 2, "offset_groups": 1, "groups": 1}
    sizes |= {"kernel": 5, "padding": 2, "stride": 1, "dilation": 1}
    cases, peaks = [Case("conv", device, batch, **sizes) for batch in (2, 4)], []
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", cases[0].samples_per_image)
    for case in cases:
        with PeakMemory() as memory:
            way(case)
        peaks.append(memory.peak)
    bytes_of_two_images_samples = 2 * cases[0].samples_per_image * 8
    assert 0 < peaks[1] - peaks[0] < bytes_of_two_images_samples


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gradient_penalty_needs_little_more_memory_than_a_backward_pass():
    code = """
        import re, sys, torch, deformkit

        torch.set_num_threads(2)
        layer = deformkit.DeformConv2d(64, 64, 3, padding=1)
        shapes = [(20, channels, 64, 64) for channels in (64, 18, 9)]
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        loss = layer(*tensors).square().sum()
        if sys.argv[1] == "penalty":
            loss = torch.autograd.grad(loss, tensors[0], create_graph=True)[0].square().sum()
        loss.backward()
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    plain, penalty = (int(run_python(code, mode)) / 1024 for mode in ("plain", "penalty"))
    print(f"the penalty needs {penalty - plain:.0f} MiB more")
    assert 0 < penalty - plain < 600
