"""mmcv's own Python on our kernels, and the boxes that tests give it."""

import functools
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from deformkit.compat._detection import MMCV_KERNELS

# Inside, across every border, outside, a point, turned inside out along one axis and along both,
# and with samples on whole pixels. Image 1 has none.
ROIS = torch.tensor(
    [
        [2, 3.25, 2.5, 15.5, 11.25],
        [0, -7, -5.5, 31, 25],
        [2, 40, 40, 45, 47],
        [0, 4.25, 4.25, 4.25, 4.25],
        [0, 0.25, 0.25, 3, 2.75],
        [2, 2, 2, 14, 10],
        [2, 15, 3, 2.25, 8],
        [0, 15, 12, 2.25, 1],
    ],
    dtype=torch.float64,
)
UPRIGHT_ROIS = ROIS[:-2]


@functools.cache
def on_our_kernels(name):
    """A private copy of the module `mmcv.ops.NAME`, which other tests' imports never meet."""
    import mmcv.utils
    import mmengine.model
    import mmengine.registry

    extension = ModuleType("mmcv._ext")
    file = Path(mmcv.__file__).parent / "ops" / f"{name}.py"
    # The module also asks for functions that no test calls.
    vars(extension).update(
        dict.fromkeys(re.findall(r"'([a-z]\w+)'", file.read_text())), **MMCV_KERNELS
    )
    spec = importlib.util.spec_from_file_location(f"mmcv.ops.{name}", file)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as changes:
        changes.setitem(sys.modules, "mmcv._ext", extension)
        changes.setattr(mmengine.registry, "MODELS", mmengine.registry.Registry("scratch"))
        spec.loader.exec_module(module)
    assert module.ext_module is extension
    return module


def crowded_boxes(count, levels=None):
    """Boxes and their scores, exact in every dtype. With few `levels`, many scores are equal."""
    corners, sides = torch.randint(-8, 24, (count, 2)), torch.randint(4, 24, (count, 2))
    scores = torch.randint(levels, (count,)) if levels else torch.randperm(count)
    return torch.cat([corners, corners + sides], 1).float(), (scores + 1) / 256
