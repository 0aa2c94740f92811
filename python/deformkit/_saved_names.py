"""The module paths by which pickles and torch.fx programs name our classes and functions.

A path that a release has written into a file must import for ever, wherever the code has moved.
"""

import inspect
import linecache
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from deformkit import compat
from deformkit._conv.packed_layers import _checked_guide, _Predictor
from deformkit._tools.offset_report import LayerOffsets, OffsetReport

_OLD_PATHS = {
    "deformkit._checks": ["ArgumentError"],
    "deformkit._conv": ["deform_conv1d", "deform_conv2d", "deform_conv3d"],
    "deformkit._convert": ["convert"],
    "deformkit._explain": ["explain"],
    "deformkit._gather": ["deform_aggregate2d", "multi_scale_deform_attn"],
    "deformkit._library": ["FallbackWarning"],
    "deformkit._modules": ["DeformConv1d", "DeformConv2d", "DeformConv3d"],
    "deformkit._offset_report": ["offset_report", "LayerOffsets", "OffsetReport"],
    "deformkit._packed_modules": [
        *("PackedDeformConv1d", "PackedDeformConv2d", "PackedDeformConv3d"),
        *("_Predictor", "_checked_guide"),
    ],
    "deformkit._points": ["offset_from_flow", "sampling_points"],
    "deformkit.compat._legacy_view": ["legacy_offset_view"],
    "deformkit.compat._mmcv_attention": [
        "MultiScaleDeformableAttention",
        "MultiScaleDeformableAttnFunction",
    ],
    "deformkit.compat._patch_mmcv": ["patch_mmcv"],
    "deformkit.compat._patch_torchvision": ["patch_torchvision"],
    "deformkit.compat._patch_transformers": ["patch_transformers"],
    "deformkit.compat.dcnv3": ["_ChannelsToLastAxis"],
}
# These have no public path, so new files go on naming them by their old one.
_PRIVATE = (
    _Predictor,
    _checked_guide,
    LayerOffsets,
    OffsetReport,
    compat.dcnv3._ChannelsToLastAxis,
)


def _move(member: Any, path: str) -> None:
    """Gives the member another `__module__`, and keeps its source within `inspect`'s reach.

    `inspect` looks for a class in its module's file, so the cached lines of that file get the
    source of the class's real file appended. The cache never drops an entry that has no time.
    """
    if not isinstance(member, type) or member.__module__ == path:
        member.__module__ = path
        return
    home, first_line = inspect.getfile(member), vars(member).get("__firstlineno__")
    file = vars(sys.modules[path]).setdefault("__file__", home)
    before = [] if file == home else linecache.getlines(file)
    linecache.cache[file] = (0, None, before + linecache.getlines(home), file)
    member.__module__ = path
    # From Python 3.13 on, `inspect` goes by this number and not by the class's name.
    if first_line is not None:
        setattr(member, "__firstlineno__", len(before) + first_line)  # noqa: B010


def install(top_level: Mapping[str, Any]) -> None:
    """Makes the old paths import, and new files name public paths. It takes the public names."""
    public = {
        "deformkit.compat.mmcv": {
            name: getattr(compat.mmcv, name)
            for name in _OLD_PATHS["deformkit.compat._mmcv_attention"]
        },
        "deformkit.compat": {"legacy_offset_view": compat.legacy_offset_view},
        "deformkit": {name: member for name, member in top_level.items() if callable(member)},
    }
    members: dict[str, Any] = {member.__name__: member for member in _PRIVATE}
    for path, names in public.items():
        members |= names
        for member in names.values():
            _move(member, path)

    for path, old_names in _OLD_PATHS.items():
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in old_names:
            member = members[name]
            setattr(module, name, member)
            if member in _PRIVATE:
                _move(member, path)
            elif isinstance(member, type) and issubclass(member, torch.nn.Module):
                # torch.load knows a class that the user allows only by its present path.
                torch.serialization.add_safe_globals([(member, f"{path}.{name}")])
