"""Every private or deprecated PyTorch name that deformkit uses, each with its reason.

Those that only older releases need are in `_torch_version.py`. A new PyTorch that renames one
breaks no other file, which tools/check_internals.py sees to.
"""

import contextlib
import ctypes
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.onnx
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from deformkit._torch_version import HAS_CACHE_TAG

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The dispatcher ----------------------------------------------------------------------------------

# The type of `torch.ops.namespace.name.default`, which has no public name.
OpOverload = torch._ops.OpOverload
# Sends a call on from our autograd kernel to the device's. `no_grad` would call that kernel again.
below_autograd = torch._C._AutoDispatchBelowAutograd
# The documented way to see every operator that runs, though its module is private.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
# Not 0 while such a mode watches, as the tracers of torch.compile and torch.export do.
dispatch_mode_count = torch._C._len_torch_dispatch_stack

# The modes that see every function of PyTorch's Python.
function_modes = torch.overrides._get_current_function_mode_stack
# Hides operators from dispatch modes, so that they run on real tensors and leave no trace.
dispatch_modes_disabled = _python_dispatch._disable_current_modes
# Whether an operator has a kernel of its own at a dispatch key. It takes both by name.
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def direct_call(op: OpOverload) -> Callable[..., Any]:
    """Calls the dispatcher without a search for `__torch_function__`, which a small layer feels."""
    handle = torch._C._dispatch_find_schema_or_throw(op.name(), "")
    return functools.partial(torch._C._dispatch_call_boxed, handle)


def is_watched() -> bool:
    """Whether a dispatch mode or the profiler must see every operator."""
    return dispatch_mode_count() > 0 or torch._C._autograd._profiler_enabled()


def add_tags(op: OpOverload, tags: Sequence[torch.Tag]) -> None:
    """Tags an operator for torch.compile. The stable ABI can do that only from PyTorch 2.12 on."""
    op._tags = [*op._tags, *tags]


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Lets a device's kernel use autograd, whose dispatch keys are off by the time that it runs."""
    # Leaving inference mode turns on all of them but the one that tracks views.
    # It restores all keys as it ends.
    with torch.inference_mode(False):
        torch._C._dispatch_tls_set_dispatch_key_excluded("ADInplaceOrView", False)
        yield


def openmp_entry_points() -> list[Any]:
    """Those of PyTorch's thread pool, which its extension module links. Some builds have none."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    # As in the dynamic linker's search, a preloaded runtime comes before the linked one.
    for path in (None, torch._C.__file__) if sys.platform == "linux" else (torch._C.__file__,):
        scope = ctypes.CDLL(path)
        if all(hasattr(scope, name) for name in names):
            return [scope[name] for name in names]
    return []


def frames_being_compiled() -> list[traceback.FrameSummary]:
    """The calls that torch.compile is tracing, innermost first. They are on no stack."""
    return torch._guards.TracingContext.extract_stack()[::-1]


# Autocast: the public forms serve one type of device at a time, and refuse some types -------------

autocast_disabled = torch._C._DisableAutocast

# torch.func and forward AD -----------------------------------------------------------------------

# Nothing public says whether one of them is at work.
is_in_torch_func = torch._C._are_functorch_transforms_active


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


# torch.func runs a call through its transforms one *level* at a time, and each level of `grad`
# calls our autograd kernel. The public `Function.apply` would start again from the innermost level,
# which fails inside a kernel. The next two do what PyTorch's own operators do in C++.


class AutogradFunction:
    """An autograd Function, which under torch.func serves the present level."""

    def __init__(self, name: str, forward: Callable[..., Any], backward: Callable[..., Any]):
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._plain: Any = type(name, (torch.autograd.Function,), methods)
        self._one_level: Any = type(name, (torch.autograd.function._SingleLevelFunction,), methods)

    def apply(self, *arguments: Any) -> Any:
        if not is_in_torch_func():
            return self._plain.apply(*arguments)
        with enable_single_level_autograd_function():
            return self._one_level.apply(*arguments)


def call_at_next_level(op: Callable[..., Any], *arguments: Any) -> Any:
    """For a Function's `forward`, which turns off the two modes that the outer levels need."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), below_autograd():
        return op(*arguments)


# While a transform is at work, even a plain tensor gives results whose values cannot be read.
torch_func_disabled = torch._C._DisableFuncTorch


def without_ended_levels(tensor: Tensor) -> Tensor:
    """Drops the wrappers of transforms that have returned. A new `vjp` fails on nested ones."""
    while _functorch.is_dead_tensor_wrapper(tensor):  # type: ignore[attr-defined]
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that holds the data inside torch.func's wrappers. Axes of vmap come first."""
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inner = _functorch.get_unwrapped(tensor)
    plain = unwrapped(inner)
    if not _functorch.is_batchedtensor(tensor):
        return plain
    outer_axes = plain.dim() - inner.dim()
    with torch_func_disabled():
        return plain.movedim(outer_axes + _functorch.maybe_get_bdim(tensor), outer_axes)


def storage_owner(tensor: Tensor) -> Tensor | None:
    """The tensor whose storage holds this one's values, if there is one. It runs no operator."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
    return tensor if is_plain and torch._C._has_storage(tensor) else None


# torch.compile and torch.export ------------------------------------------------------------------


def assume_constant_result(function: _Function) -> _Function:
    """As in torch.compiler, but without the second that it takes to import the compiler."""
    # An older Dynamo stores the result as a global of the code's name, over the function itself.
    function.__code__ = function.__code__.replace(co_name=f"result_of_{function.__name__}")
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Strict export traces with torch.compile's tracer, which cannot follow frames.
@assume_constant_result
def requested_opset() -> int | None:
    """Neither ONNX exporter tells the model its opset, so it is read from the call to `export`."""
    frame = inspect.currentframe()
    while frame is not None:
        is_exporter = frame.f_globals.get("__name__", "").startswith("torch.onnx")
        if is_exporter and isinstance(opset := frame.f_locals.get("opset_version"), int):
            return opset
        frame = frame.f_back
    return None


def example_value(value: Any) -> Any:
    """A symbol's value in the example that is being traced. Unlike `int`, this adds no guard."""
    if isinstance(value, torch.SymInt) and (value := value.node.hint) is None:
        raise ValueError("The symbol depends on data.")
    return value


def extend_compiler_cache_tag(mark: str, detail: Callable[[], str]) -> None:
    """Appends to the tag in torch.compile's cache keys. To set it would serve one thread only."""
    if not HAS_CACHE_TAG:
        return
    from torch.compiler import config

    def tag(module: Any) -> str:
        return module.__getattr__("cache_key_tag").partition(mark)[0] + mark + detail()

    # Each of PyTorch's configuration modules has a class of its own.
    type(config).cache_key_tag = property(tag)  # type: ignore[attr-defined]


# Modules -----------------------------------------------------------------------------------------
# `compat` also overrides `_version` and `_load_from_state_dict`, which are meant for subclasses.


def has_hooks(module: nn.Module) -> bool:
    """PyTorch has public ways to add hooks, and none to list them."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, as they are at any later time, without a hold on the module."""
    return module._parameters


# TorchScript, which is deprecated. Without it, nothing is ever scripted or traced ----------------


def _never(*_: Any) -> bool:
    return False


# Its compiler knows these functions by identity, so they must be aliases and not wrappers.
_jit = getattr(torch, "jit", None)
is_scripting: Callable[[], bool] = getattr(_jit, "is_scripting", _never)
is_tracing: Callable[[], bool] = getattr(_jit, "is_tracing", _never)
script_isinstance: Callable[[Any, Any], bool] = getattr(_jit, "isinstance", _never)
# `is_tracing` with no Python in between, for the path of every eager call.
is_tracer_on: Callable[[], bool] = getattr(torch._C, "_is_tracing", _never)


@contextlib.contextmanager
def tracer_paused() -> Iterator[None]:
    """Under the tracer, sizes are tensors and testing one warns. In here they are integers."""
    if not is_tracer_on():
        yield
        return
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(_jit, "ScriptModule", ()))


# The older ONNX exporter (dynamo=False), which is deprecated --------------------------------------
# A "symbolic" turns a traced call into ONNX nodes. It is given values of the traced graph, which
# only private helpers can read.

# The lowest opset that this exporter writes. A symbolic serves from its opset upwards.
_FIRST_OPSET = 9


def register_symbolic(op: str, symbolic: Callable[..., Any]) -> Callable[[], None]:
    """Does nothing where that exporter is gone. It returns the way to undo the registration."""
    if not hasattr(torch.onnx, "register_custom_op_symbolic"):
        return lambda: None
    # Under Python 3.10, an old exporter fails on a first parameter whose annotation is `Any`.
    torch.onnx.register_custom_op_symbolic(op, lambda *given: symbolic(*given), _FIRST_OPSET)
    return lambda: torch.onnx.unregister_custom_op_symbolic(op, _FIRST_OPSET)


def traced_constant(value: Any, kind: Literal["i", "is", "b"]) -> Any:
    """The Python value of a constant: `kind` is "i" for an integer, "is" for a list, "b" a bool."""
    return torch.onnx.symbolic_helper._parse_arg(value, kind)


def traced_sizes(value: Any) -> list[Any] | None:
    """A tensor's sizes, with None for each that is unknown. It is None if even the rank is."""
    return torch.onnx.symbolic_helper._get_tensor_sizes(value)


def is_traced_none(value: Any) -> bool:
    return torch.onnx.symbolic_helper._is_none(value)


def traced_none(graph: Any) -> Any:
    return torch.onnx.symbolic_helper._optional_input_placeholder_tensor(graph)
