"""A tensor whose memory was freed gets the kernels' error on every path, and never a crash."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import conv_cases
import deformkit
import gather_cases
from benchmarks.portable_path import force_portable
from deformkit._runtime.operator import OPERATORS
from spoilers import freed


def on_the_portable_path(function, tensor):
    with force_portable():
        function(tensor)


def under_autocast(function, tensor):
    with torch.autocast(tensor.device.type, torch.bfloat16):
        function(tensor)


PATHS = {
    "portable": on_the_portable_path,
    "autocast": under_autocast,
    "grad": lambda function, tensor: grad(lambda t: function(t).sum())(tensor),
    "jvp": lambda function, tensor: jvp(function, (tensor,), (torch.ones_like(tensor),)),
}


def case(name, device):
    if name == "deform_conv2d":
        call = conv_cases.make_call(device)
        return call, list(call.tensors.values())
    call = gather_cases.make_call("aggregate" if "aggregate" in name else "attention-list", device)
    return call, call.tensors


every_family = pytest.mark.parametrize("name", ["deform_conv2d", *gather_cases.OPERATORS])


@every_family
@pytest.mark.parametrize("path", [*PATHS, "vmap"])
def test_each_tensor_on_each_path(device, name, path):
    call, tensors = case(name, device)
    for place, argument in enumerate(OPERATORS[name].tensor_names):
        given = [*tensors[:place], freed(tensors[place], 1024), *tensors[place + 1 :]]
        # Another tensor is the transform's, as PyTorch itself would touch the freed one.
        other = 0 if place else 1

        def function(tensor, given=given, other=other):
            return call.function(*given[:other], tensor, *given[other + 1 :])

        with pytest.raises(RuntimeError, match=f"{name}: {argument} reaches element .* freed"):
            if path == "vmap":
                vmap(function)(torch.stack([tensors[other]] * 2))
            else:
                PATHS[path](function, tensors[other])


@every_family
@pytest.mark.parametrize("order", [1, 2])
def test_memory_that_is_freed_before_a_backward_pass(backend, device, name, order):
    call, tensors = case(name, device)
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    loss = call.function(*leaves).sum()
    if order == 2:
        loss = torch.autograd.grad(loss, leaves[0], create_graph=True)[0].sum()
    leaves[2].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="reaches element .* freed"):
        loss.backward()


def test_freed_spatial_shapes(backend, device):
    call = gather_cases.make_call("attention-tensor", device)
    call.options["spatial_shapes"] = freed(call.options["spatial_shapes"], 1024)
    with pytest.raises(RuntimeError, match="spatial_shapes reaches element .* freed"):
        call.function(*call.tensors)


def test_the_inspection_tools_refuse_it_too():
    with pytest.raises(deformkit.ArgumentError, match="offset reaches element"):
        deformkit.sampling_points(freed(torch.ones(1, 18, 4, 4), 1024), 3)
