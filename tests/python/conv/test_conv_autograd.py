"""Higher derivatives, forward AD and torch.func."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from conv_cases import NAMES, RANKS, layer_input, make_call, packed_layer, small_call
from deformkit._runtime import portable
from support import OperatorLog, assert_near


def double_call(rank, device, **changes):
    return small_call(rank, device, torch.float64, **changes)


def reference_slope(call, tangents):
    """The inner product of grad_output and the output's tangent, from the reference's gradients."""
    expected = call.reference()
    return sum((expected[name] * tangent.cpu()).sum() for name, tangent in tangents.items())


@pytest.mark.parametrize("rank", RANKS)
def test_second_derivatives(device, rank):
    call = double_call(rank, device)
    options = {"fast_mode": True, "check_fwd_over_rev": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradgradcheck(call.function, call.leaves(), **options)


def test_second_derivatives_through_chunks(device, monkeypatch):
    monkeypatch.setattr(portable, "CHUNK_SAMPLES", 200)
    call = double_call(2, device)
    assert torch.autograd.gradgradcheck(
        call.function, call.leaves(), fast_mode=True, nondet_tol=1e-12
    )


def test_a_gradient_penalty_through_offsets_that_depend_on_the_input(device):
    layer, input = packed_layer(2, device).double(), layer_input(2, device).double()

    def gradient(input, create_graph=True):
        return torch.autograd.grad(layer(input).square().sum(), input, create_graph=create_graph)[0]

    assert_near(gradient(input.requires_grad_()), gradient(input, create_graph=False))
    penalty = lambda input: gradient(input).square().mean()  # noqa: E731
    assert torch.autograd.gradcheck(penalty, input, fast_mode=True, nondet_tol=1e-9)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("name", NAMES)
def test_forward_ad_and_jvp(device, rank, name):
    call = double_call(rank, device)
    primal, tangent = call.tensors[name], torch.randn_like(call.tensors[name])

    def function(tensor):
        return call.function(**{**call.tensors, name: tensor})

    output, by_jvp = torch.func.jvp(function, (primal,), (tangent,))
    call.check({"output": output})
    with forward_ad.dual_level(), torch.no_grad():
        by_dual = forward_ad.unpack_dual(function(forward_ad.make_dual(primal, tangent))).tangent
    for found in (by_jvp, by_dual):
        slope = (found * call.grad_output).sum()
        assert_near(slope, reference_slope(call, {name: tangent}), least_scale=100)


def test_a_tangent_on_the_incoming_gradient_alone(device):
    call = double_call(2, device)
    leaves = call.leaves()
    output = call.function(*leaves)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.zeros_like(output), call.grad_output)
        gradients = torch.autograd.grad(output, leaves, dual)
        tangents = [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]
    call.check(dict(zip(NAMES, tangents, strict=True)))


@pytest.mark.parametrize("rank", RANKS)
def test_func_grad(device, rank):
    call = double_call(rank, device)
    loss = torch.func.grad(lambda tensors: (call.function(**tensors) * call.grad_output).sum())
    call.check(loss(call.tensors))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("mapped", [NAMES, ["input"], ["offset", "mask"], ["weight"]], ids=str)
def test_vmap_equals_a_loop(device, rank, mapped):
    call = double_call(rank, device)
    stacks = {
        name: torch.randn(3, *call.tensors[name].shape).to(call.grad_output) for name in mapped
    }
    stacks = {name: stack.movedim(0, -1).requires_grad_() for name, stack in stacks.items()}

    def function(tensors):
        return call.function(**{**call.tensors, **tensors})

    found = torch.vmap(function, in_dims=-1)(stacks)
    slices = ({name: stack[..., index] for name, stack in stacks.items()} for index in range(3))
    expected = torch.stack([function(tensors) for tensors in slices])
    assert_near(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), stacks.values()) for y in (found, expected))
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert_near(gradient, expected_gradient)


def test_vmap_over_inputs_is_one_fused_call(device):
    call = make_call(device, mask=False)
    input, *others = call.tensors.values()
    with OperatorLog() as log:
        torch.vmap(lambda x: call.function(x, *others))(torch.stack([input] * 3))
    assert log.names.count("deformkit::deform_conv2d") == 1


@pytest.mark.parametrize("rank", RANKS)
def test_per_sample_gradients(device, rank):
    layer, inputs = packed_layer(rank, device).double(), layer_input(rank, device).double()
    parameters = dict(layer.named_parameters())

    def loss(parameters, input):
        return torch.func.functional_call(layer, parameters, input[None]).square().sum()

    found = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, inputs)
    for index, input in enumerate(inputs):
        expected = torch.autograd.grad(loss(parameters, input), list(parameters.values()))
        for name, gradient in zip(parameters, expected, strict=True):
            assert_near(found[name][index], gradient, name)


def test_every_way_to_a_jacobian_agrees(device):
    call = double_call(1, device)
    input, offset, *others = call.tensors.values()

    def function(offset):
        return call.function(input, offset, *others)

    expected = torch.autograd.functional.jacobian(function, offset)
    assert expected.any()
    assert_near(torch.autograd.functional.jacobian(function, offset, vectorize=True), expected)
    assert_near(torch.func.jacrev(function)(offset), expected)
    assert_near(torch.func.jacfwd(function)(offset), expected)
    output = function(offset.requires_grad_())
    basis = torch.eye(output.numel()).to(output).view(-1, *output.shape)
    rows = torch.vmap(lambda row: torch.autograd.grad(output, offset, row, retain_graph=True)[0])
    assert_near(rows(basis).view_as(expected), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    call = make_call(device)
    leaves = call.leaves()
    checkpoint(call.function, *leaves, use_reentrant=use_reentrant).backward(call.grad_output)
    call.check({name: leaf.grad for name, leaf in zip(NAMES, leaves, strict=True)})


def test_the_output_may_be_changed_in_place_but_a_saved_input_may_not(backend, device):
    call = make_call(device)
    call.check(call.run(function=lambda *tensors: call.function(*tensors).mul_(1)))
    leaves = call.leaves(["weight"])
    output = call.function(*leaves)
    leaves[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
