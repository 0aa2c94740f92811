"""Every difference between the releases of PyTorch that deformkit serves.

Each section goes when its release becomes the oldest. The stand-ins lean on private names, which
is safe only because these releases will never change. Importing this refuses an older PyTorch.
"""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from operator import or_
from types import SimpleNamespace
from typing import Any

import torch

# As numbers, so that a pre-release such as 2.1.0a0 in NVIDIA's containers passes.
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
if VERSION < (2, 1):
    raise ImportError(
        f"deformkit needs PyTorch 2.1 or later, but this is PyTorch {torch.__version__}. "
        f"Upgrade it: {sys.executable} -m pip install 'torch>=2.1'"
    )

from torch._subclasses import FakeTensor  # noqa: E402
from torch.utils import flop_counter  # noqa: E402

Kernel = Callable[..., Any]

# What an older PyTorch cannot have. docs/install.md lists these, and PyTorch's own gaps.
LIBTORCH = "linking a LibTorch program"
DYNAMO_ONNX = "ONNX export with dynamo=True"
OPSET_20 = "ONNX opset 20, for 3D convolutions"
FEATURES = {LIBTORCH: (2, 10), DYNAMO_ONNX: (2, 8), OPSET_20: (2, 4)}


def shortfall(feature: str) -> str | None:
    """Why this PyTorch cannot have the feature, if it cannot."""
    major, minor = FEATURES[feature]
    if (major, minor) <= VERSION:
        return None
    return f"{feature} needs PyTorch {major}.{minor} or later, and this is {torch.__version__}"


def require(feature: str) -> None:
    if cause := shortfall(feature):
        raise RuntimeError(f"deformkit: {cause}.")


# 2.10 --------------------------------------------------------------------------------------------

HAS_STABLE_ABI = VERSION >= (2, 10)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether others have the same type, layout and dispatch keys, the thread's included."""
    guards = torch._C._dynamo.guards  # type: ignore[attr-defined]
    is_recording = torch.is_grad_enabled()
    # A kernel runs below autograd. This brings back the keys that its caller had.
    with torch.inference_mode(torch.is_inference_mode_enabled()):
        torch.set_grad_enabled(is_recording)
        guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard.check


def may_be_exporting() -> bool:
    """A quick test for every eager call of a patch, where `is_exporting` would walk the stack."""
    if VERSION >= (2, 10) or getattr(torch._guards._TLS, "tracing_context", None) is not None:
        return True
    return getattr(torch.compiler, "_is_compiling_flag", False)


def is_exporting() -> bool:
    """It is for functions that torch.compile's tracer runs and does not trace."""
    # 2.7 has this function too, but it is false while a strict export traces.
    if VERSION >= (2, 10):
        return torch.compiler.is_exporting()
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("torch.export", "torch._export")) for name in callers)


# 2.9 ---------------------------------------------------------------------------------------------


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading `allow_tf32` raises once a program has used the newer setting.
    return bool(matmul.fp32_precision == "tf32" if VERSION >= (2, 9) else matmul.allow_tf32)


def present_kernel(name: str, key: str) -> Kernel:
    """What the dispatcher runs at this key, before `override`. It takes the call's keys first."""
    if VERSION >= (2, 9):
        return torch.library.get_kernel(name, key).call_boxed
    # This call takes a key literally, so autograd's kernel is under the key for all devices.
    return functools.partial(_call_at, name, "Autograd" if "Autograd" in key else key)


def override(library: torch.library.Library, kernels: dict[tuple[str, str], Kernel]) -> None:
    """Registers kernels, by operator and key, that can call the `present_kernel` of their place."""
    for (name, key), kernel in kernels.items():
        short_name = name.partition("::")[2]
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if VERSION >= (2, 9):
            library.impl(short_name, kernel, key, with_keyset=True, allow_override=True)
        # A kernel that is replaced is out of reach here. A device's is overtaken one key earlier,
        # and the others stay, as they only call the operator again.
        elif key == "CPU":
            library.impl(short_name, _untraced(_select, name, kernels), "BackendSelect")
        elif key not in ("CUDA", "FuncTorchBatched") and not has_kernel(key):
            library.impl(short_name, _untraced(kernel, None), key)


def _untraced(kernel: Kernel, *leading: Any) -> Kernel:
    """Where the operator breaks a graph, torch.compile would trace its kernel, and fail."""
    return torch.compiler.disable(lambda *arguments: kernel(*leading, *arguments))


def _call_at(name: str, key: str, _keys: Any, *arguments: Any) -> Any:
    if key in ("CPU", "CUDA") and torch._C._meta_in_tls_dispatch_include():
        key = "Meta"  # The tensors are fake, which only the thread's own keys show.
    namespace, short_name = name.split("::")
    op = getattr(getattr(torch.ops, namespace), short_name).default
    return op._op_dk(torch._C._dispatch_key_parse(key), *arguments)


def _select(name: str, kernels: dict[tuple[str, str], Kernel], *arguments: Any) -> Any:
    keys = (torch._C._dispatch_keys(a) for a in arguments if isinstance(a, torch.Tensor))
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    key = torch._C._dispatch_key_name((functools.reduce(or_, keys) & later).highestPriorityTypeId())
    return kernels.get((name, key), functools.partial(_call_at, name, key))(None, *arguments)


# 2.8 ---------------------------------------------------------------------------------------------


def sliced(
    tensor: torch.Tensor, axis: int, start: int = 0, end: int = sys.maxsize, step: int = 1
) -> torch.Tensor:
    """An index's bare colon would keep torch.export from leaving that axis without a bound."""
    # pnnx misreads an end of None.
    return torch.ops.aten.slice(tensor, axis, start, end, step)


# 2.7 ---------------------------------------------------------------------------------------------


# Before this, torch.compile kept on disk only graphs that name the operators which really run.
HAS_CACHE_TAG = VERSION >= (2, 7)


def allows_fp16_accumulation() -> bool:
    return VERSION >= (2, 7) and torch.backends.cuda.matmul.allow_fp16_accumulation


# 2.6 ---------------------------------------------------------------------------------------------


def add_safe_globals(classes: list[Any]) -> None:
    """An entry is a class, or a class and another path to it. Before 2.4 none can be allowed."""
    if VERSION >= (2, 4):
        known = [entry for entry in classes if VERSION >= (2, 6) or isinstance(entry, type)]
        torch.serialization.add_safe_globals(known)


def register_flop_formula(op: Any, formula: Callable[..., int]) -> None:
    if VERSION >= (2, 6):
        flop_counter.register_flop_formula(op.overloadpacket)(formula)
    elif VERSION >= (2, 2):
        # The decorator files it under a key that the counter never looks up.
        flop_counter.flop_registry[op.overloadpacket] = flop_counter.shape_wrapper(formula)
    else:
        flop_counter.flop_mapping[op.overloadpacket] = formula  # type: ignore[attr-defined]


@contextlib.contextmanager
def compiler_bypassed() -> Iterator[None]:
    """Compiled models run their Python in here."""
    if VERSION >= (2, 6):
        with torch.compiler.set_stance("force_eager"):
            yield
        return
    from unittest import mock

    from torch._dynamo import eval_frame

    # A compiled model turns the compiler on through this function.
    name = "_maybe_set_eval_frame" if VERSION >= (2, 5) else "set_eval_frame"
    turn_on, thread = getattr(eval_frame, name), threading.get_ident()
    with mock.patch.object(
        eval_frame, name, lambda how: turn_on(None if threading.get_ident() == thread else how)
    ):
        yield


# 2.5 ---------------------------------------------------------------------------------------------

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps") if VERSION >= (2, 5) else ("cpu", "cuda", "xpu")


def register_vmap(op: Any, rule: Kernel, lib: torch.library.Library) -> None:
    if VERSION >= (2, 5):
        torch.library.register_vmap(op, rule, lib=lib)
    else:
        lib.impl(op, functools.partial(_run_vmap_rule, op, rule), "FuncTorchBatched")


def _run_vmap_rule(op: Any, rule: Kernel, *given: Any) -> Any:
    from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

    functorch, vmap = torch._C._functorch, retrieve_current_functorch_interpreter()
    level, info = vmap.level(), SimpleNamespace(batch_size=vmap.batch_size())  # type: ignore
    pairs = [
        functorch._unwrap_batched(a, level) if torch.is_tensor(a) else (a, None) for a in given
    ]
    arguments, in_dims = zip(*pairs, strict=True)
    batched = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
    with torch._C._ExcludeDispatchKeyGuard(batched):
        if all(dim is None for dim in in_dims):
            return op(*given)
        results, _ = rule(info, in_dims, *arguments)
    # Our rules put the mapped axis first.
    if torch.is_tensor(results):
        return functorch._add_batch_dim(results, 0, level)
    return tuple(functorch._add_batch_dim(result, 0, level) for result in results)


# 2.4 ---------------------------------------------------------------------------------------------


def register_fake(op: Any, rule: Kernel, lib: torch.library.Library) -> None:
    if VERSION >= (2, 4):
        torch.library.register_fake(op, rule, lib=lib)
    else:
        lib.impl(op, rule, "Meta")


def active_autocast_dtype(device_type: str) -> torch.dtype | None:
    """None while autocast is off for this type of device."""
    if VERSION >= (2, 4):
        is_on = device_type in AUTOCAST_DEVICES and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if is_on else None
    if device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    if device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None


def _is_autocasting() -> bool:
    return torch.is_autocast_cpu_enabled() or torch.is_autocast_enabled()


# On any device. An older torch.compile cannot trace the function that asks that at once.
is_autocasting = torch._C._is_any_autocast_enabled if VERSION >= (2, 4) else _is_autocasting

# 2.3 ---------------------------------------------------------------------------------------------

# The tracer knows these functions by identity, so they must be aliases and not wrappers.
is_compiling = torch.compiler.is_compiling if VERSION >= (2, 3) else torch._utils.is_compiling
is_dynamo_compiling = torch.compiler.is_dynamo_compiling if VERSION >= (2, 3) else is_compiling


def _is_exported_or_overridden(arguments: Sequence[Any]) -> bool:
    """A non-strict export sets no function mode yet."""
    return isinstance(arguments[0], STAND_IN_TENSORS) or _has_torch_function(arguments)


_has_torch_function = torch.overrides.has_torch_function
has_torch_function = _is_exported_or_overridden if VERSION == (2, 2) else _has_torch_function


def statically_known_true(condition: Any) -> bool:
    """Only this experimental function can test symbolic sizes without adding a guard."""
    # Imported late, because it loads SymPy.
    from torch.fx.experimental import symbolic_shapes

    if VERSION >= (2, 3):
        return symbolic_shapes.statically_known_true(condition)
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    node: Any = condition.node
    return bool(node.shape_env._maybe_evaluate_static(node.expr))


# 2.2 ---------------------------------------------------------------------------------------------

# The types of the tensors that torch.export traces with.
STAND_IN_TENSORS: tuple[type, ...] = (FakeTensor,)
if VERSION >= (2, 2):
    from torch._subclasses.functional_tensor import FunctionalTensor

    STAND_IN_TENSORS += (FunctionalTensor,)

# What torch.compile is told of our operators.
TAGS = [torch.Tag.pt2_compliant_tag] if VERSION >= (2, 2) else []
