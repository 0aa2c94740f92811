"""The operators' kernels for CUDA tensors: the native ones where they work, else the portable path.

The CUDA library has the private operators `_{name}_cuda`, `_{name}_backward_cuda` and
`_{name}_plans_cuda`, which take the released operator's arguments and then the `Switches`.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deformkit._runtime import library
from deformkit._runtime.checks import fail
from deformkit._runtime.internals import dispatch_mode_count, dispatch_modes_disabled
from deformkit._runtime.operator import Operator
from deformkit._runtime.schemas import find_op as native_op
from deformkit._runtime.self_check import first_mismatch, run_apart
from deformkit._torch_version import allows_fp16_accumulation, allows_tf32

# PyTorch has CUDA on Windows too, but no compiler there builds our kernels for it.
CAN_BE_BUILT = sys.platform == "linux"


def load() -> None:
    """Other builds of PyTorch, ROCm's too, lack the symbols that the library needs."""
    if torch.version.cuda is not None and library.load_library("cuda"):
        # The kernels that it registered for LibTorch programs make way for `CudaKernels`.
        native_op("_cuda_hand_over")()


# "auto" leaves the choice to the planner.
ROUTES = ("auto", "columns", "direct", "fused")


class Switches(NamedTuple):
    """How a call runs. The private operators take each field as a keyword."""

    deterministic: bool = False
    allow_tf32: bool = False
    # PyTorch refuses float32 sums of float16 operands while `allow_fp16_accumulation` is on.
    widen_float16: bool = False
    route: str = "auto"
    chunk_bytes: int = 0  # 0 leaves this and the next to the planner.
    pass_images: int = 0


def switches() -> Switches:
    route = os.environ.get("DEFORMKIT_CUDA_ROUTE") or "auto"
    if route not in ROUTES:
        raise ValueError(
            f"DEFORMKIT_CUDA_ROUTE must be one of {', '.join(ROUTES)} but is {route!r}."
        )
    # cuBLAS itself obeys this variable, whatever PyTorch asks of it.
    override = os.environ.get("NVIDIA_TF32_OVERRIDE")
    return Switches(
        deterministic=torch.are_deterministic_algorithms_enabled(),
        allow_tf32=override != "0" if override else allows_tf32(),
        widen_float16=allows_fp16_accumulation(),
        route=route,
    )


def self_check_switches(flags: Switches) -> list[Switches]:
    """Small examples fill no GPU, chunk or pass, so the self-check forces what large calls do."""
    return [
        flags._replace(route="auto"),
        flags._replace(route="columns", chunk_bytes=128 << 10, pass_images=3),
        flags._replace(route="fused", pass_images=1),
    ]


@cache
def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on this GPU, and what to do about it."""
    if not CAN_BE_BUILT:
        return "its CUDA kernels are for Linux. On Windows, run the program under WSL 2 to get them"
    if failure := library.load_failure("cuda"):
        return (
            f"{failure}. To build the CUDA kernels, put nvcc on PATH and install from source with "
            "DEFORMKIT_CUDA=ON"
        )
    return native_op("_cuda_obstacle")(torch.empty(0, device=device)) or None


def _self_check_is_on() -> bool:
    value = os.environ.get("DEFORMKIT_SELF_CHECK") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"DEFORMKIT_SELF_CHECK must be 0 or 1 but is {value!r}.")
    return value == "1"


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class CudaKernels:
    """One operator's kernels at the CUDA dispatch key."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        # By (device, dtype, switches): what the self-check found wrong, or None.
        self._mismatches: dict[tuple[Any, ...], str | None] = {}
        self._trusted: set[tuple[Any, ...]] = set()

    def forward(self, *arguments: Any) -> Any:
        flags = switches()
        if not self._is_trusted(arguments[0], flags):
            self._operator.check(*arguments)
            if not self._may_run(arguments[0].device, arguments[0].dtype, flags):
                return self._operator.portable_forward(*arguments)
        self._check_capture(arguments)
        return self._launch("", flags, *arguments)

    def backward(self, *arguments: Any) -> Any:
        flags = switches()
        if not self._is_trusted(arguments[1], flags):
            self._operator.check_backward(*arguments)
            if not self._may_run(arguments[1].device, arguments[1].dtype, flags):
                return self._operator.portable_backward(*arguments)
        self._check_capture(arguments[1:])
        return self._launch("_backward", flags, *arguments)

    def explain(self, *arguments: Any) -> str:
        """For checked arguments."""
        name, device, flags = self._operator.name, arguments[0].device, switches()
        if cause := obstacle(device) or self._mismatches.get((device, arguments[0].dtype, flags)):
            return f"{name} takes the portable path on {device}, because {cause}."
        return str(self._launch("_plans", flags, *arguments)[0])

    def _launch(self, part: str, flags: Switches, *arguments: Any) -> Any:
        try:
            return native_op(f"_{self._operator.name}{part}_cuda")(*arguments, **flags._asdict())
        except RuntimeError as error:
            # The stable ABI drops the type, by which programs that shrink their batch know this.
            if "out of memory" in str(error):
                hint = "If memory is free, the cause is an earlier CUDA error."
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. {error} {hint}") from None
            raise

    def _is_trusted(self, first: Tensor | None, flags: Switches) -> bool:
        return first is not None and (first.device, first.dtype, flags) in self._trusted

    def _check_capture(self, arguments: Sequence[Any]) -> None:
        """The host reads attention's sizes from a CPU tensor, and a replay skips the host."""
        shapes = arguments[len(self._operator.tensor_names)]
        if isinstance(shapes, Tensor) and shapes.is_cpu and is_capturing(arguments[0].device):
            fail(
                self._operator.name,
                "spatial_shapes is a tensor on the CPU, so the CUDA graph that is being captured "
                "would freeze its present sizes. Move it with .to(value.device), or give a list.",
            )

    def _may_run(self, device: torch.device, dtype: torch.dtype, flags: Switches) -> bool:
        """For checked arguments. It warns if the answer is no."""
        setting = (device, dtype, flags)
        if cause := obstacle(device):
            _announce_fallback("cuda", cause, device)
            return False
        if setting not in self._mismatches and _self_check_is_on():
            if is_capturing(device):
                return True
            kernels = [
                (partial(self._launch, "", each), partial(self._launch, "_backward", each))
                for each in self_check_switches(flags)
            ]
            check = partial(
                first_mismatch, self._operator, kernels, device, dtype, flags.allow_tf32
            )
            mismatch = run_apart(check, device)
            self._mismatches[setting] = mismatch and (
                f"its kernels gave WRONG RESULTS in the self-check: {mismatch}. Please report "
                "this, with the output of `python -m deformkit doctor`"
            )
        if cause := self._mismatches.get(setting):
            _announce_fallback(f"{device} for {self._operator.name} in {dtype}", cause, device)
            return False
        self._trusted.add(setting)
        return True


def _announce_fallback(where: str, cause: str, device: torch.device) -> None:
    if is_capturing(device):
        # It copies tables from the host, and differentiates inside the backward kernel.
        raise RuntimeError(
            f"A CUDA graph cannot capture the portable path, which deformkit runs on {where} "
            f"because {cause}. Remove that cause, or run without CUDA graphs."
        )
    library.warn_fallback(where, cause)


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


def register(registry: torch.library.Library, operator: Operator) -> None:
    # ROCm's tensors have the CUDA key too, and keep the portable kernels.
    if torch.version.cuda is None:
        return
    kernels = KERNELS[operator.name] = CudaKernels(operator)
    registry.impl(operator.name, kernels.forward, "CUDA")
    registry.impl(f"{operator.name}_backward", kernels.backward, "CUDA")
