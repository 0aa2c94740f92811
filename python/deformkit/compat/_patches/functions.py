"""The public patch functions."""

import contextlib
import importlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from deformkit._runtime.checks import fail
from deformkit.compat._patches.handle import Patch
from deformkit.compat._patches.table import PROJECTS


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


def patch(*, trusted: Sequence[str] = ()) -> Patch:
    """Switches every project that deformkit knows to its kernels, and imports none of them.

    It reaches modules that are imported already, models that are built already, and later imports.
    A compiled extension that is missing or does not load gets a stand-in. Calling it again changes
    nothing. `python -m deformkit enable` does the same for every process of an environment.

    Args:
        trusted: dotted names of functions and modules that deformkit would leave alone, and that
            compute what their originals do. Each is imported, compared on examples, forward and
            backward, and switched if it agrees. The examples cannot show an edit that acts only at
            other sizes or in another mode.

    Returns:
        A handle that prints what it has switched, has `undo()` and is a context manager.

    Raises:
        ArgumentError: if `trusted` is not a list of names of functions and modules.

    Warns:
        RuntimeWarning: for a function that is not a version that deformkit has checked. That one
            keeps its own code.

    Examples:
        >>> with patch():  # Without the block, it lasts until the process ends.
        ...     from MultiScaleDeformableAttention import ms_deform_attn_forward
    """
    if not isinstance(trusted, (list, tuple)) or not all(isinstance(n, str) for n in trusted):
        fail(
            "patch", f'trusted must be a list such as ["ops.attention.sample"] but is {trusted!r}.'
        )
    return Patch(*PROJECTS, trusted=tuple(trusted))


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
    """Switches mmcv's deformable operators to deformkit's kernels, as `patch` does.

    Where mmcv lacks its extension, as mmcv-lite does, that makes `mmcv.ops` importable. Calling it
    again changes nothing.

    Returns:
        A handle that has `undo()` and is a context manager.

    Raises:
        ModuleNotFoundError: if neither mmcv nor mmcv-lite is installed.

    Examples:
        >>> with patch_mmcv():
        ...     from mmcv.ops import DeformConv2dPack
        >>> DeformConv2dPack(4, 6, 3)(torch.randn(1, 4, 8, 8)).shape
        torch.Size([1, 6, 6, 6])
    """
    _import_library("mmcv", "mmcv-lite")
    with contextlib.ExitStack() as on_failure:
        handle = on_failure.enter_context(Patch("mmcv"))
        # This puts its layers into mmengine's registry.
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
