"""A layer's ordinary parts: their initial values, and the check of what it passes to them."""

import torch
from torch import Tensor, nn

from deformkit._runtime.checks import dtype_name, fail
from deformkit._runtime.internals import has_hooks, is_autocasting
from deformkit._runtime.operator import autocast_dtype


def zero_(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def reset_projection(layer: nn.Linear) -> None:
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def check_projected_dtype(layer: str, name: str, tensor: Tensor, projection: nn.Module) -> None:
    # A quantised, wrapped or hooked projection may convert its input or its weight itself.
    if type(projection) is not nn.Linear or has_hooks(projection) or "forward" in vars(projection):
        return
    weight, device = projection.weight, tensor.device.type
    if tensor.dtype == weight.dtype:
        return
    if (
        is_autocasting()
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
        and autocast_dtype(tensor, device) == autocast_dtype(weight, device)
    ):
        return
    if tensor.dtype == torch.float64:
        cause = "Data from NumPy is float64 by default, and autocast leaves float64 alone."
    elif weight.dtype == torch.float64:
        cause = "The layer was probably converted with .double(), which autocast does not undo."
    else:
        cause = "Probably only one of them was converted, or the call is outside torch.autocast."
    fail(
        layer,
        f"{name} is {dtype_name(tensor)} but must be {dtype_name(weight)}, as the layer's "
        f"parameters are. {cause} Convert {name} with .to({weight.dtype}).",
    )
