"""Helpers for the tests of the patches and of deformkit.compat."""

import torch

from support import OperatorLog


def our_operators(function, *arguments):
    """The names of our operators that a call runs."""
    with OperatorLog() as log:
        function(*arguments)
    prefix = "deformkit::"
    return [name.removeprefix(prefix) for name in log.names if name.startswith(prefix)]


def randomise(module, scale=0.2):
    """Fresh predictors give zero offsets, which would hide a wrong channel order."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, scale)
    return module


def results(function, *tensors, **options):
    """A call's output, and the gradients of its float tensors and its parameters, by name."""
    leaves = [t.detach().clone().requires_grad_(t.is_floating_point()) for t in tensors]
    output = function(*leaves, **options)
    sources = {f"argument {i}": leaf for i, leaf in enumerate(leaves) if leaf.requires_grad}
    if isinstance(function, torch.nn.Module):
        parameters = getattr(function, "_orig_mod", function).named_parameters()
        sources |= {name: parameter for name, parameter in parameters if parameter.requires_grad}
    # Every dtype holds these values exactly.
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    upstream = upstream.to(output)
    gradients = torch.autograd.grad(output, list(sources.values()), upstream, allow_unused=True)
    found = zip(sources, gradients, strict=True)
    return {"output": output.detach(), **{name: g for name, g in found if g is not None}}


def assert_same(found, expected):
    """For the `results` of two float64 calls."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensor.dtype == torch.float64, name
        tolerance = 1e-10 * max(tensor.abs().max().item(), 1e-3)
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=tolerance, msg=name)
