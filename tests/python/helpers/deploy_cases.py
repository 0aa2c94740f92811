"""Small models of every operator, each with its inputs and the reference's output."""

import dataclasses

import torch
from torch import nn

import conv_cases
import gather_cases
from support import assert_near

CONVOLUTIONS = ["1d", "2d", "3d"]
KINDS = [*CONVOLUTIONS, *gather_cases.VARIANTS]
# Each form of `export_as`, with each kind that it can express.
SERVED = [("torchvision", "1d"), ("torchvision", "2d"), *(("grid_sample", kind) for kind in KINDS)]


class _Conv(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.function = conv_cases.FUNCTIONS[call.rank]
        self.options = (call.stride, call.padding, call.dilation)
        for name in ("weight", "bias"):
            tensor = call.tensors[name]
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor))

    def forward(self, input, offset, mask=None):
        return self.function(input, offset, self.weight, self.bias, *self.options, mask)


class _Gather(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, value, coordinates, weights):
        return self.call.function(value, coordinates, weights)


@dataclasses.dataclass
class Case:
    call: object
    model: nn.Module
    inputs: tuple
    # The axes of each input that `make_case` changes with `grow`.
    axes: tuple

    @property
    def dynamic_shapes(self):
        return [dict.fromkeys(self.axes, torch.export.Dim.DYNAMIC) for _ in self.inputs]

    def check(self, output):
        self.call.check({"output": torch.as_tensor(output)})


def make_case(kind, grow=0, **changes):
    """`grow` changes the sizes of the inputs, and nothing in the model."""
    changes = {"batch": 2 + grow, **changes}
    if kind in CONVOLUTIONS:
        rank = int(kind[0])
        size = [length + 2 * grow for length in (5, 7, 4)[:rank]]
        call = conv_cases.small_call(rank, **{"size": size, **changes})
        weights = conv_cases.small_call(rank, **{**changes, "batch": 1}).tensors
        call.tensors.update(weight=weights["weight"], bias=weights["bias"])
        given = (call.tensors[name] for name in ("input", "offset", "mask"))
        inputs = tuple(tensor for tensor in given if tensor is not None)
        return Case(call, _Conv(call).eval(), inputs, (0, *range(2, 2 + rank)))
    if kind == "aggregate":
        call = gather_cases.make_call(kind, size=(5 + grow, 7 + 2 * grow), **changes)
        return Case(call, _Gather(call).eval(), tuple(call.tensors), (0, 1, 2))
    call = gather_cases.make_call(kind, **changes)
    return Case(call, _Gather(call).eval(), tuple(call.tensors), (0,))


def network(**changes):
    """A convolution, a packed layer and a convolution, for inputs from `layer_input(2)`."""
    layers = nn.Conv2d(4, 4, 1), conv_cases.packed_layer(2, **changes), nn.Conv2d(6, 5, 1)
    return nn.Sequential(*layers).eval()


def check_network(model, input, output):
    """Against the model's own result in float64."""
    weights = {name: tensor.double() for name, tensor in model.state_dict().items()}
    expected = torch.func.functional_call(model, weights, input.double())
    assert_near(torch.as_tensor(output), expected)
