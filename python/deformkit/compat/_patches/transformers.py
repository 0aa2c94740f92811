"""Gives Hugging Face's models our deformable attention. Each model's file has its own copy."""

import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from deformkit.compat._attention_call import attend
from deformkit.compat._patches.handle import Patch, Undo, import_library, replace

_LAYER, _FUNCTION = "MultiScaleDeformableAttention", "multi_scale_deformable_attention"


def _layer_forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Sequence[tuple[int, int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _function(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def _function_v2(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of RT-DETRv2 and D-FINE, in which each level has its own number of points."""

    def function(
        value: Tensor,
        value_spatial_shapes: Any,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        num_points_list: list[int],
        method: str = "default",
    ) -> Tensor:
        tensors = (sampling_locations, attention_weights)
        if method != "default":
            return original(value, value_spatial_shapes, *tensors, num_points_list, method)
        most = max(num_points_list)
        if min(num_points_list) < most:
            # A level with too few points repeats its last, with a weight of zero.
            picks, is_repeat, first = [], [], 0
            for count in num_points_list:
                picks += [first + min(point, count - 1) for point in range(most)]
                is_repeat += [point >= count for point in range(most)]
                first += count
            sampling_locations = sampling_locations[:, :, :, picks]
            repeats = attention_weights.new_tensor(is_repeat).bool()
            attention_weights = attention_weights[:, :, :, picks].masked_fill(repeats, 0)
        shape = (*attention_weights.shape[:3], len(num_points_list), most)
        tensors = (sampling_locations.reshape(*shape, 2), attention_weights.reshape(shape))
        return attend(value, value_spatial_shapes, *tensors)

    return function


def _model_modules(transformers: ModuleType) -> Iterator[ModuleType]:
    """Imports the models that use deformable attention. To import them all would take minutes."""
    marks = (f"class {_LAYER}(".encode(), f"def {_FUNCTION}".encode())
    for path in sorted(Path(transformers.__path__[0]).glob("models/*/modeling_*.py")):
        source = path.read_bytes()
        if any(mark in source for mark in marks):
            try:
                yield importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            except ImportError:
                # It lacks an optional package, so the user cannot have this model either.
                continue


def _replacements(module: ModuleType) -> Iterator[tuple[Any, str, Callable[..., Tensor]]]:
    """Each owner, attribute and replacement."""
    if hasattr(module, _LAYER):
        yield getattr(module, _LAYER), "forward", _layer_forward
    if hasattr(module, _FUNCTION):
        yield module, _FUNCTION, _function
    if hasattr(module, name := f"{_FUNCTION}_v2"):
        yield module, name, _function_v2(getattr(module, name))


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _install(undo: Undo) -> None:
    transformers = import_library("transformers", "transformers")
    switched, unknown = [], []
    for module in _model_modules(transformers):
        model = module.__name__.split(".")[2]
        for owner, name, replacement in _replacements(module):
            if _parameters(getattr(owner, name)) == _parameters(replacement):
                replace(undo, owner, name, replacement)
                switched.append(model)
            else:
                unknown.append(model)
    if unknown or not switched:
        left = f"left {', '.join(unknown)} alone" if switched else "found nothing to patch"
        warnings.warn(
            f"patch_transformers {left} in transformers {transformers.__version__}: it knows no "
            "deformable attention in that form. Those models keep their own code. A newer "
            "transformers or deformkit may help.",
            RuntimeWarning,
            stacklevel=4,
        )


def patch_transformers() -> Patch:
    """Switches the deformable attention in Hugging Face's models to deformkit's kernels.

    It reaches existing models, and warns if it finds nothing to patch. Calling it again changes
    nothing.

    Returns:
        A handle that has `undo()` and is a context manager.
    """
    return Patch("transformers", _install)
