"""mmengine applies `dcn_offset_lr_mult` only below the classes of `mmcv.ops`. This adds ours."""

import functools
from importlib.util import find_spec
from typing import Any

from torch import nn


@functools.cache
def teach_mmengine(layer: type[nn.Module]) -> None:
    if find_spec("mmengine") is None:
        return
    from mmengine.optim import DefaultOptimWrapperConstructor

    original = DefaultOptimWrapperConstructor.add_params

    @functools.wraps(original)
    def add_params(
        self: Any, params: Any, module: nn.Module, prefix: str = "", is_dcn_module: Any = None
    ) -> None:
        # The original calls this for each child, after it has called it for the parent.
        predictors = vars(self).setdefault("_deformkit_predictors", set())
        if isinstance(module, layer):
            predictors.update(map(id, module.children()))
        original(self, params, module, prefix, is_dcn_module or id(module) in predictors)

    DefaultOptimWrapperConstructor.add_params = add_params
