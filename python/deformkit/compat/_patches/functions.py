"""The public patch functions."""

import contextlib
import importlib
import warnings
from pathlib import Path
from types import ModuleType

from deformkit.compat import mmcv as compat_mmcv
from deformkit.compat._patches.handle import Patch, patch_for_good
from deformkit.compat._patches.table import PROJECTS

# However such a layer is made or loaded, mmengine must know it, or drop its offsets' own rate.
compat_mmcv._on_new_layer.append(lambda: patch_for_good("mmengine"))


def _import_library(name: str, package: str) -> ModuleType:
    """Imports the library to patch, which `pip install package` provides."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"patch_{name}: {name} is not installed. Install it with `pip install {package}`.",
            name=name,
        ) from None


def patch() -> Patch:
    """Switches every project that deformkit knows to its kernels, and imports none of them.

    It reaches modules that are imported already, models that are built already, and later imports.
    A compiled extension that is missing or does not load gets a stand-in. Calling it again changes
    nothing. `python -m deformkit enable` does the same for every process of an environment.

    Returns:
        A handle that prints what it has switched, has `undo()` and is a context manager.

    Warns:
        RuntimeWarning: for a function that has changed since deformkit learned it. That one keeps
            its own code.

    Examples:
        >>> with patch():  # Without the block, it lasts until the process ends.
        ...     from MultiScaleDeformableAttention import ms_deform_attn_forward
    """
    return Patch(*PROJECTS)


def patch_torchvision() -> Patch:
    """Sends `torchvision.ops.deform_conv2d` and `DeformConv2d` to deformkit's kernels.

    It reaches earlier imports, existing modules and TorchScript programs. Calling it again changes
    nothing.

    Returns:
        A handle that has `undo()` and is a context manager.

    Raises:
        ModuleNotFoundError: if torchvision is not installed.

    Examples:
        >>> import torchvision
        >>> x = torch.ones(1, 2, 1, 1, dtype=torch.bfloat16)  # torchvision's own kernels lack it.
        >>> with patch_torchvision():
        ...     torchvision.ops.deform_conv2d(x, 0 * x, x).item()
        2.0
    """
    _import_library("torchvision", "torchvision").extension._assert_has_ops()
    return Patch("torchvision")


def patch_mmcv() -> Patch:
    """Switches mmcv's deformable operators to `deformkit.compat.mmcv`.

    Beyond what `patch` does for mmcv, it puts those classes in the place of mmcv's own: in the
    registry, and in `mmcv.ops` and its submodules. Calling it again changes nothing.

    Returns:
        A handle that has `undo()` and is a context manager.

    Raises:
        ImportError: if neither mmcv nor mmcv-lite is installed, or it is older than 2.0.

    Examples:
        >>> with patch_mmcv():
        ...     from mmcv.ops import DeformConv2dPack
        >>> DeformConv2dPack(4, 6, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 6, 6, 6])
    """
    mmcv = _import_library("mmcv", "mmcv-lite")
    if int(mmcv.__version__.split(".")[0]) < 2:
        raise ImportError(
            f"patch_mmcv: mmcv must be 2.0 or later but is {mmcv.__version__}. Call "
            "deformkit.patch() instead."
        )
    patch_for_good("mmengine")
    with contextlib.ExitStack() as on_failure:
        handle = on_failure.enter_context(Patch("mmcv", "mmcv_classes"))
        importlib.import_module("mmcv.ops")
        on_failure.pop_all()
    return handle


def patch_transformers() -> Patch:
    """Switches the deformable attention in Hugging Face's models to deformkit's kernels.

    It reaches existing models, and warns if it finds nothing to patch. Calling it again changes
    nothing.

    Returns:
        A handle that has `undo()` and is a context manager.

    Raises:
        ModuleNotFoundError: if transformers is not installed.

    Examples:
        >>> handle = patch_transformers()
        >>> handle.undo()
        >>> handle
        deformkit's patch is not in force.
    """
    transformers = _import_library("transformers", "transformers")
    marks = (b"class MultiScaleDeformableAttention(", b"def multi_scale_deformable_attention")
    paths = Path(transformers.__path__[0]).glob("models/*/modeling_*.py")
    if not any(mark in source for source in map(Path.read_bytes, paths) for mark in marks):
        warnings.warn(
            f"patch_transformers found nothing to patch in transformers {transformers.__version__}"
            ". Its models keep their own code. A newer transformers or deformkit may help.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Patch("transformers")
