"""Finds and loads the compiled libraries, and reports it when a device has to do without."""

import sys
import warnings
from pathlib import Path

import torch

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")

_loaded: dict[str, Path] = {}
_load_failures: dict[str, str] = {}
_warned_devices: set[str] = set()


class FallbackWarning(RuntimeWarning):
    """A device that should have native kernels runs the much slower portable path.

    It comes once for each device, and names the cause.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", FallbackWarning)  # Fail, and do not run slowly.
        ...     output = PackedDeformConv2d(4, 6, 3)(torch.randn(1, 4, 8, 8))
    """


def find_library(library: str) -> Path:
    """The binding's "cpu" or "cuda", or "c"."""
    name = f"libdeformkit_{library}{_SUFFIX}"
    # An editable install keeps the sources and the libraries in different folders.
    for folder in sys.modules["deformkit"].__path__:
        if (path := Path(folder, name)).is_file():
            return path.absolute()
    raise FileNotFoundError(f"this installation lacks {name}: reinstall deformkit")


def load_library(library: str) -> bool:
    """A failure is reported when the library is first missed."""
    path = None
    try:
        torch.ops.load_library(str(path := find_library(library)))
    except OSError as error:
        cause = f"{path} does not load ({error.__cause__ or error})" if path else str(error)
        _load_failures[library] = cause
        return False
    _loaded[library] = path
    return True


def load_c_library() -> Path | None:
    """Loads the library that serves both devices where the other two cannot."""
    _load_failures["binding"] = _load_failures.pop("cpu", "")
    if load_library("c"):
        return _loaded.pop("c")
    cause = _load_failures["binding"] or _load_failures["c"]
    _load_failures.update(cpu=cause, cuda=cause)
    return None


def note_failure(device_type: str, cause: str) -> None:
    _load_failures[device_type] = cause


def loaded_libraries() -> list[Path]:
    """The binding's, in the order in which they were loaded."""
    return list(_loaded.values())


def load_failure(device_type: str) -> str | None:
    """Why `load_library` failed, if it did."""
    return _load_failures.get(device_type)


def warn_fallback(device_type: str, cause: str) -> None:
    """Warns once per device type, or raises every time if the warning is filtered as an error."""
    if device_type not in _warned_devices:
        warnings.warn(
            f"deformkit runs its slow portable path on {device_type}, because {cause}.",
            FallbackWarning,
            stacklevel=2,
        )
        _warned_devices.add(device_type)


def warn_if_kernels_expected(device: torch.device) -> None:
    """Devices for which no kernels exist, ROCm among them, take the portable path in silence."""
    if device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None):
        cause = load_failure(device.type) or "its library has no kernel for this operator"
        warn_fallback(device.type, cause)
