"""Teaches fvcore, thop and ptflops the multiply-adds of our operators and layers.

Each has a table of counting functions, to which this adds. As in PyTorch's own FlopCounterMode, the
multiply counts and the sampling does not.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from deformkit._runtime.operator import OPERATORS, Operator
from deformkit.compat._conv_layer import ConvLayer
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.switches import Function
from deformkit.layers.conv import DeformConvBase
from deformkit.layers.predictor import Predictor


def _count_traced(operator: Operator, values: Sequence[Any], _outputs: Any) -> int:
    """fvcore gives the values of a traced graph."""
    arguments = [v.type().sizes() if v.isCompleteTensor() else v.toIValue() for v in values]
    return operator.flops(*arguments) // 2


def _call_counter(operator: Operator) -> Function:
    """No partial, as ptflops makes a deep copy of its table."""

    def count(arguments: Sequence[Any], _outputs: Any) -> int:
        return operator.flops(*[a.shape if isinstance(a, Tensor) else a for a in arguments]) // 2

    return count


def _count_layer(total: str, layer: Any, _inputs: Any, result: Any) -> None:
    """A forward hook, which adds to the layer's attribute named `total`."""
    outputs = result if isinstance(result, tuple) else [result]
    count = layer.weight[0].numel() * sum(part.numel() for part in outputs if part is not None)
    # These tools do not look inside a layer that they know, so it takes over its predictor's count.
    for part in layer.modules():
        if part is not layer and hasattr(part, total):
            count += int(getattr(part, total))
            setattr(part, total, getattr(part, total) * 0)
    setattr(layer, total, getattr(layer, total) + count)


def _family(base: type[nn.Module]) -> Iterator[type[nn.Module]]:
    """The tools look up a layer's exact class. A user's subclass may compute anything."""
    if base.__module__.partition(".")[0] == "deformkit":
        yield base
        for subclass in base.__subclasses__():
            yield from _family(subclass)


def _layer_hooks(total: str) -> dict[type[nn.Module], Function]:
    # No partial, as thop prints the hook's name.
    def count_deformable(layer: nn.Module, inputs: Any, result: Any) -> None:
        _count_layer(total, layer, inputs, result)

    layers = [*_family(DeformConvBase), *_family(ConvLayer), Predictor]
    return dict.fromkeys(layers, count_deformable)


def _extend(table_name: str, counters: Mapping[Any, Function], changes: Changes) -> None:
    table = getattr(changes.module, table_name)
    # An entry that the user has made stays.
    for key in counters.keys() - table.keys():
        table[key] = counters[key]
        changes.undo.callback(table.pop, key, None)
    changes.note(table_name)


def _rule(table_name: str, counters: Mapping[Any, Function]) -> Rule:
    return Rule(also=functools.partial(_extend, table_name, counters))


FVCORE = _rule(
    "_DEFAULT_SUPPORTED_OPS",
    {f"deformkit::{name}": functools.partial(_count_traced, op) for name, op in OPERATORS.items()},
)
THOP = _rule("register_hooks", _layer_hooks("total_ops"))
PTFLOPS_LAYERS = _rule("MODULES_MAPPING", _layer_hooks("__flops__"))
PTFLOPS_OPERATORS = _rule(
    "ATEN_OPS_MAPPING",
    {op.forward_op.overloadpacket: _call_counter(op) for op in OPERATORS.values()},
)
