"""The module paths by which pickles and torch.fx programs name our classes and functions.

A path that a release has written into a file must import for ever, wherever the code has moved.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from deformkit import compat
from deformkit._tools.offset_report import LayerOffsets, OffsetReport
from deformkit._torch_version import add_safe_globals
from deformkit.layers.packed_conv import _checked_guide
from deformkit.layers.predictor import Predictor

_CONVS = ["DeformConv1d", "DeformConv2d", "DeformConv3d"]
_PACKED_CONVS = [f"Packed{name}" for name in _CONVS]
_OLD_PATHS = {
    "deformkit": [*_CONVS, *_PACKED_CONVS, "DeformAggregate2d", "MultiScaleDeformAttn"],
    "deformkit._conv": ["deform_conv1d", "deform_conv2d", "deform_conv3d"],
    "deformkit._convert": ["convert"],
    "deformkit._explain": ["explain"],
    "deformkit._gather": ["deform_aggregate2d", "multi_scale_deform_attn"],
    "deformkit._modules": _CONVS,
    "deformkit._offset_report": ["offset_report", "LayerOffsets", "OffsetReport"],
    "deformkit._packed_modules": [*_PACKED_CONVS, "_Predictor", "_checked_guide"],
    "deformkit._points": ["offset_from_flow", "sampling_points"],
    "deformkit.compat._mmcv_attention": [
        "MultiScaleDeformableAttention",
        "MultiScaleDeformableAttnFunction",
    ],
    "deformkit.compat._patch_mmcv": ["patch_mmcv"],
    "deformkit.compat._patch_torchvision": ["patch_torchvision"],
    "deformkit.compat._patch_transformers": ["patch_transformers"],
}


def install(public: Mapping[str, Any]) -> None:
    """Makes the old paths import, and new files name public ones. It takes the top-level names."""
    for member in public.values():
        # A layer keeps its own module, in which TorchScript and `inspect` look for its source.
        if callable(member) and not member.__module__.startswith("deformkit.layers."):
            member.__module__ = "deformkit"
    compat.legacy_offset_view.__module__ = "deformkit.compat"

    members = {**vars(compat.mmcv), **public, "_Predictor": Predictor}
    members |= {member.__name__: member for member in (_checked_guide, LayerOffsets, OffsetReport)}
    for path, names in _OLD_PATHS.items():
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names:
            setattr(module, name, member := members[name])
            if isinstance(member, type):
                # torch.load knows a class that the user allows only by its present path.
                add_safe_globals([(member, f"{path}.{name}")])
