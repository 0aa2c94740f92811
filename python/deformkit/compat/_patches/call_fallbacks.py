"""Finds the code that goes its own way when a call of an extension fails.

Mask2Former's layer does, and so do its forks, which may have edited that way. Without the patch it
is what runs wherever the extension cannot, so there the call must go on failing.
"""

import ast
import builtins
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from deformkit._runtime.internals import assume_constant_result, frames_being_compiled
from deformkit._torch_version import is_dynamo_compiling
from deformkit.compat._patches.rule import trusted_names
from deformkit.compat._patches.source import guarded_blocks, loaded_modules, syntax_tree
from deformkit.compat._patches.table import PLAIN_FUNCTIONS

# What a missing extension raises, or one that lacks a device, and what else catches that.
_ERRORS = ("NotImplementedError", "RuntimeError", "NameError", "AttributeError")
# A layer may call `apply` through a helper. A kernel has that function's `forward` above it too.
APPLY_DEPTH, KERNEL_DEPTH = 2, 3
_LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
# A file and a line, with the code that is running there, which changes if the file is reloaded.
_Place = tuple[str, int, CodeType | None]


def _project_frames(frame: FrameType | None) -> Iterator[tuple[_Place, str]]:
    """Each with its function's name, up to the innermost layer's own call."""
    for summary in frames_being_compiled():
        if not summary.filename.startswith(_LIBRARY_FOLDERS):
            yield (summary.filename, summary.lineno or 0, None), summary.name
    while frame and (module := str(frame.f_globals.get("__name__"))) != "torch.nn.modules.module":
        if not module.startswith(("deformkit.", "torch.", "contextlib")):
            yield (frame.f_code.co_filename, frame.f_lineno, frame.f_code), frame.f_code.co_name
        frame = frame.f_back


def _callers(frame: FrameType | None) -> Iterator[_Place]:
    """Those in the file that makes the call. A test runner or a notebook catches errors too."""
    file = None
    for place, function in _project_frames(frame):
        if file not in (None, place[0]):
            return
        yield place
        # An autograd function is often in another file than its caller.
        file = None if function == "forward" else place[0]


def _goes_on(block: list[ast.stmt], handler: list[ast.stmt]) -> bool:
    """A handler that only reports the failure is no other way to a result."""
    parts = [part for node in handler for part in ast.walk(node)]
    return (
        all(isinstance(node, ast.Pass) for node in handler)
        or any(isinstance(part, (ast.Assign, ast.Return)) for part in parts)
        or isinstance(block[-1], ast.Return)
    )


@functools.lru_cache(1024)
def _fallback_at(file: str, line: int, _code: CodeType | None) -> tuple[str, str] | None:
    """The module's name, and the error that it catches."""
    for block, handler, _, error in guarded_blocks(syntax_tree(file, {}), _ERRORS):
        if block[0].lineno <= line <= (block[-1].end_lineno or 0) and _goes_on(block, handler):
            owners = (name for name, names in loaded_modules() if names.get("__file__") == file)
            return next(owners, "__main__"), error
    return None


@functools.cache
def _warn_once(module: str, file: str) -> None:
    # A known function that the file calls is switched itself, or has had its own warning.
    source = ast.unparse(syntax_tree(file, {}))
    if not any(f"{name}(" in source for name in PLAIN_FUNCTIONS):
        warnings.warn(
            f"deformkit left {module} alone: it has a fallback for a call of the extension, which "
            "runs as it does without the patch. If that computes the same, call "
            f'deformkit.patch(trusted=["{module}"]).',
            RuntimeWarning,
            stacklevel=1,
        )


@assume_constant_result
def _caught_error(depth: int) -> str:
    for place in itertools.islice(_callers(sys._getframe()), depth):
        if (found := _fallback_at(*place)) and found[0] not in trusted_names:
            _warn_once(found[0], place[0])
            return found[1]
    return ""


@assume_constant_result
def _is_caller_traced() -> bool:
    return any(not f.filename.startswith(_LIBRARY_FOLDERS) for f in frames_being_compiled())


def error_that_caller_catches(depth: int) -> str:
    """The exception's name, or nothing if none of the nearest `depth` callers has a fallback."""
    # After a graph break our own frame is compiled, once for all callers, so it must ask each time.
    if is_dynamo_compiling() and not _is_caller_traced():
        return str(torch.compiler.disable(lambda: _caught_error(depth))())
    return _caught_error(depth)


def missing_kernel(error: str) -> Exception:
    return getattr(builtins, error)("The extension is not compiled.")


@functools.cache
def yielding_to_fallbacks(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a stand-in's forward kernel, which stays one function under all its names."""

    @functools.wraps(kernel)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if error := error_that_caller_catches(KERNEL_DEPTH):
            raise missing_kernel(error)
        return kernel(*arguments, **keywords)

    return function
