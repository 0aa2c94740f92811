"""mmengine applies `dcn_offset_lr_mult` only below the two classes that `mmcv.ops` has just then.

This widens that to the layers of `compat.mmcv`, and to those of mmcv's that they have displaced.
"""

import functools
from typing import Any

from torch import nn

from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.switches import parameters


def _is_deformable(module: nn.Module) -> bool:
    return any(
        base.__name__ in ("DeformConv2d", "ModulatedDeformConv2d")
        and base.__module__.startswith(("mmcv.ops.", "deformkit.compat.mmcv"))
        for base in type(module).__mro__
    )


def _recognise_our_layers(changes: Changes) -> None:
    constructor = changes.module.DefaultOptimWrapperConstructor
    original = constructor.add_params

    def add_params(
        self: Any, params: Any, module: nn.Module, prefix: str = "", is_dcn_module: Any = None
    ) -> None:
        # The original calls this for each child, after it has called it for the parent.
        predictors = vars(self).setdefault("_deformkit_predictors", set())
        if _is_deformable(module):
            predictors.update(map(id, module.children()))
        original(self, params, module, prefix, is_dcn_module or id(module) in predictors)

    if parameters(original) == parameters(add_params):
        changes.set(constructor, "add_params", functools.wraps(original)(add_params))
    else:
        changes.warn("add_params has other arguments, so dcn_offset_lr_mult may be ignored")


OPTIMIZER = Rule(also=_recognise_our_layers)
