"""A layer's ordinary parts: their initial values, and the check of what it passes to them."""

from typing import Any, Optional, cast

import torch
from torch import Tensor, nn

from deformkit._runtime.autocast import autocast_dtype
from deformkit._runtime.checks import check_tensor, dtype_name, fail, sizes_are_comparable
from deformkit._runtime.internals import has_hooks, parameter_table
from deformkit._torch_version import add_safe_globals
from deformkit.layers.predictor import Predictor


def _sharded_like(parameter: Any, values: Tensor) -> Tensor:
    """Under `fully_shard`, each process has a part of a parameter."""
    if not hasattr(parameter, "device_mesh"):
        return values
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(values.to(parameter.dtype), mesh, placements, src_data_rank=None)


class InitialValues:
    """Takes the place of one projection's `reset_parameters`.

    FSDP resets only the modules that have parameters of their own, and so not the layer around a
    projection. A subclass would be missed by tools that go by exact class, as quantisation does.
    """

    def __init__(self, projection: nn.Module, is_drawn: bool, bias: Optional[Tensor]) -> None:
        # To hold the projection itself would keep its memory until the next garbage collection.
        self.parameters, self.is_drawn, self.bias = parameter_table(projection), is_drawn, bias

    def __call__(self) -> None:
        for name, parameter in self.parameters.items():
            if name == "bias" and self.bias is not None:
                parameter.detach().copy_(_sharded_like(parameter, self.bias))
            elif name == "weight" and self.is_drawn:
                nn.init.xavier_uniform_(parameter)
            elif parameter is not None:
                nn.init.zeros_(parameter)


# It is in every model that holds such a projection, and a user allows only the modules' classes.
add_safe_globals([InitialValues])


def initialise(*projections: nn.Module, is_drawn: bool = False, bias: Tensor | None = None) -> None:
    """Now and at every reset: Xavier's weights if `is_drawn`, this `bias`, and otherwise zeros."""
    for part in (part for projection in projections for part in projection.modules()):
        reset = vars(part)["reset_parameters"] = InitialValues(part, is_drawn, bias)
        reset()


def check_layer_input(layer: str, name: str, tensor: Tensor, projection: nn.Module | None) -> None:
    """Refuses by name what is no tensor, or has a dtype that the projection would refuse."""
    if not sizes_are_comparable() or isinstance(tensor, torch.fx.Proxy):
        return
    if not isinstance(tensor, Tensor):
        check_tensor(layer, name, tensor, name, tensor)
    # A quantised, wrapped or hooked projection may convert its input or its weight itself.
    if projection is None or type(projection) not in (nn.Linear, nn.Conv2d, Predictor):
        return
    if has_hooks(projection) or "forward" in vars(projection):
        return
    weight = cast(Tensor, projection.weight)
    if tensor.dtype == weight.dtype:
        return
    device = tensor.device.type
    if autocast_dtype(tensor, device) == autocast_dtype(weight, device):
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
