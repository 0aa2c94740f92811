"""Our kernels in ONNX Runtime's sessions."""

import sys
import weakref
from importlib import resources

import onnxruntime

_SUFFIXES = {"win32": "dll", "darwin": "dylib"}
# No session can be made with options that were given the library twice.
_registered: "weakref.WeakSet[onnxruntime.SessionOptions]" = weakref.WeakSet()


def library_path() -> str:
    """The path of the library with our kernels, for programs in other languages to load.

    Examples:
        >>> import os
        >>> os.path.isfile(library_path())
        True
    """
    name = f"libdeformkit_onnx.{_SUFFIXES.get(sys.platform, 'so')}"
    return str(resources.files("deformkit_onnx") / name)


def register(session_options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Gives our CPU kernels to the sessions that are made with these options, and returns them.

    Raises:
        TypeError: if `session_options` is anything else.

    Examples:
        >>> options = register(onnxruntime.SessionOptions())
    """
    if not isinstance(session_options, onnxruntime.SessionOptions):
        raise TypeError(
            "register: session_options must be an onnxruntime.SessionOptions but is of type "
            f"{type(session_options).__name__}. Register them, and then make the session."
        )
    if session_options not in _registered:
        session_options.register_custom_ops_library(library_path())
        _registered.add(session_options)
    return session_options


def frugal_session(model: bytes, with_kernels: bool) -> onnxruntime.InferenceSession:
    """Runs the nodes as they are written, and frees each tensor as soon as it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return cpu_session(model, options, with_kernels)


def cpu_session(
    model: bytes | str, options: onnxruntime.SessionOptions, with_kernels: bool
) -> onnxruntime.InferenceSession:
    options.log_severity_level = 4  # Errors are raised too, and reported once by the caller.
    if with_kernels:
        register(options)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
