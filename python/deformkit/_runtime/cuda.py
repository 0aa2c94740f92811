"""The operators' kernels for CUDA tensors: the native ones where they work, else the portable path.

The CUDA library has the private operators `_{name}_cuda`, `_{name}_backward_cuda` and
`_{name}_plans_cuda`, which take the released operator's arguments and then a list of `Switches`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deformkit._runtime import library
from deformkit._runtime.internals import dispatch_mode_count, dispatch_modes_disabled
from deformkit._runtime.operator import Operator
from deformkit._runtime.self_check import Passes, find_mismatch

_BUILD_ADVICE = (
    "To build the CUDA kernels, put nvcc on PATH and install from source with DEFORMKIT_CUDA=ON"
)


def load() -> None:
    """Other builds of PyTorch, ROCm's too, lack the symbols that the library needs."""
    if torch.version.cuda is not None and library.load_library("cuda"):
        # The kernels that it registered for LibTorch programs make way for `CudaKernels`.
        native_op("_cuda_hand_over")()


# In the order of `Route` in src/cuda/conv/plan.h. The first leaves the choice to the planner.
ROUTES = ("auto", "columns", "direct", "fused")


class Switches(NamedTuple):
    """How a call runs, as integers in the order of `Switch` in src/torch/cuda_runtime.cpp."""

    deterministic: bool = False
    allow_tf32: bool = False
    # PyTorch refuses float32 sums of float16 operands while `allow_fp16_accumulation` is on.
    widen_float16: bool = False
    route: int = 0  # An index of ROUTES.
    chunk_bytes: int = 0  # 0 leaves this and the next to the planner.
    pass_images: int = 0


def switches() -> Switches:
    route = os.environ.get("DEFORMKIT_CUDA_ROUTE") or "auto"
    if route not in ROUTES:
        raise ValueError(
            f"DEFORMKIT_CUDA_ROUTE must be one of {', '.join(ROUTES)} but is {route!r}."
        )
    matmul = torch.backends.cuda.matmul
    # cuBLAS itself obeys this variable, whatever PyTorch asks of it.
    override = os.environ.get("NVIDIA_TF32_OVERRIDE")
    return Switches(
        torch.are_deterministic_algorithms_enabled(),
        # Reading `allow_tf32` raises once a program has used the newer setting.
        override != "0" if override else matmul.fp32_precision == "tf32",
        matmul.allow_fp16_accumulation,
        ROUTES.index(route),
    )


def self_check_switches(flags: Switches) -> list[Switches]:
    """Small examples fill no GPU, chunk or pass, so the self-check forces what large calls do."""
    return [
        flags._replace(route=0),
        flags._replace(route=ROUTES.index("columns"), chunk_bytes=128 << 10, pass_images=3),
        flags._replace(route=ROUTES.index("fused"), pass_images=1),
    ]


def native_op(name: str) -> Callable[..., Any]:
    return getattr(torch.ops.deformkit, name).default  # type: ignore[no-any-return]


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this GPU, and what to do about it."""
    if failure := library.load_failure("cuda"):
        return f"{failure}. {_BUILD_ADVICE}"
    return native_op("_cuda_obstacle")(torch.empty(0, device=device)) or None


def _self_check_is_on() -> bool:
    value = os.environ.get("DEFORMKIT_SELF_CHECK") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"DEFORMKIT_SELF_CHECK must be 0 or 1 but is {value!r}.")
    return value == "1"


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class CudaKernels:
    """One operator's kernels at the CUDA dispatch key."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        # By (device, dtype, switches): what the self-check found wrong, or None.
        self._mismatches: dict[tuple[Any, ...], str | None] = {}
        self._trusted: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def _native_forward(self) -> Callable[..., Tensor]:
        return native_op(f"_{self._operator.name}_cuda")

    @functools.cached_property
    def _native_backward(self) -> Callable[..., Sequence[Tensor]]:
        return native_op(f"_{self._operator.name}_backward_cuda")

    def forward(self, *arguments: Any) -> Any:
        setting = (arguments[0].device, arguments[0].dtype, switches())
        if setting not in self._trusted:
            self._operator.check(*arguments)
            if not self._may_run(*setting):
                return self._operator.portable_forward(*arguments)
        return _launch(self._native_forward, arguments, setting[2])

    def backward(self, *arguments: Any) -> Any:
        setting = (arguments[1].device, arguments[1].dtype, switches())
        if setting not in self._trusted:
            self._operator.empty_gradients(*arguments[:-1], [False] * len(arguments[-1]))
            if not self._may_run(*setting):
                return self._operator.portable_backward(*arguments)
        return _launch(self._native_backward, arguments, setting[2])

    def explain(self, *arguments: Any) -> str:
        """For checked arguments."""
        name, device, flags = self._operator.name, arguments[0].device, switches()
        if cause := obstacle(device) or self._mismatches.get((device, arguments[0].dtype, flags)):
            return f"{name} takes the portable path on {device}, because {cause}."
        return str(native_op(f"_{name}_plans_cuda")(*arguments, flags)[0])

    def _switched(self, flags: Switches) -> Passes:
        return Passes(
            lambda *arguments: _launch(self._native_forward, arguments, flags),
            lambda *arguments: _launch(self._native_backward, arguments, flags),
        )

    def _may_run(self, device: torch.device, dtype: torch.dtype, flags: Switches) -> bool:
        """For checked arguments. It warns if the answer is no."""
        if cause := obstacle(device):
            library.warn_fallback("cuda", cause)
            return False
        setting = (device, dtype, flags)
        if setting not in self._mismatches and _self_check_is_on():
            if _is_capturing(device):
                return True
            kernels = [self._switched(variant) for variant in self_check_switches(flags)]
            mismatch = find_mismatch(self._operator, kernels, device, dtype, flags.allow_tf32)
            self._mismatches[setting] = mismatch and (
                f"its kernels gave WRONG RESULTS in the self-check: {mismatch}. Please report "
                "this, with the output of `python -m deformkit doctor`"
            )
        if cause := self._mismatches.get(setting):
            library.warn_fallback(f"{device} for {self._operator.name} in {dtype}", cause)
            return False
        self._trusted.add(setting)
        return True


KERNELS: dict[str, CudaKernels] = {}


def has_working_kernels(device: torch.device) -> bool:
    """False where the operators would take the portable path, so that a patch can hold back."""
    if device.type != "cuda":
        return device.type == "meta" or (device.type == "cpu" and not library.load_failure("cpu"))
    if torch.version.cuda is None:
        return False
    # With no GPU the tensor is a compiler's fake, and there is nothing to ask.
    if torch.cuda.is_available():
        with dispatch_modes_disabled() if dispatch_mode_count() else contextlib.nullcontext():
            if obstacle(device):
                return False
    return not any(any(kernels._mismatches.values()) for kernels in KERNELS.values())


def _launch(op: Callable[..., Any], arguments: Sequence[Any], flags: Switches) -> Any:
    try:
        return op(*arguments, flags)
    except RuntimeError as error:
        # The stable ABI drops the type, by which programs that shrink their batch know this error.
        if "out of memory" in str(error):
            hint = "If memory is free, the cause is an earlier CUDA error."
            raise torch.OutOfMemoryError(f"CUDA out of memory. {error} {hint}") from None
        raise


def register(registry: torch.library.Library, operator: Operator) -> None:
    # ROCm's tensors have the CUDA key too, and keep the portable kernels.
    if not operator.has_cuda_kernels or torch.version.cuda is None:
        return
    kernels = KERNELS[operator.name] = CudaKernels(operator)
    registry.impl(operator.name, kernels.forward, "CUDA")
    registry.impl(f"{operator.name}_backward", kernels.backward, "CUDA")
