"""Compares an operator's kernels with the portable path, on the operator's own examples."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.operator import Noise, Operator

# Kernels to check. They act as an operator and its backward operator.
Passes = tuple[Callable[..., Tensor], Callable[..., Sequence[Tensor]]]
# As a share of a result's largest value: six roundings of a 16-bit type, and room for long sums in
# the others. A fault in a kernel is far larger.
_TOLERANCES = {
    torch.float16: 6 * 2.0**-11,
    torch.bfloat16: 6 * 2.0**-8,
    torch.float32: 1e-4,
    torch.float64: 1e-11,
}


def exact_noise(seed: int) -> Noise:
    """Makes float64 tensors of odd sixteenths between -2 and 2, without the global generator.

    They are exact in every dtype, and as offsets they avoid the places where a gradient jumps.
    """
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        steps = torch.randint(-16, 16, shape, generator=generator, device="cpu")
        return (2 * steps + 1).double() / 16

    return noise


def moved(argument: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """An example's argument, for a call on `device` in `dtype`."""
    if not isinstance(argument, Tensor):
        return argument
    return argument.to(device, dtype if argument.is_floating_point() else argument.dtype)


def _typed_arguments(
    operator: Operator, example: Sequence[Any], device: torch.device, dtype: torch.dtype
) -> Iterator[list[Any]]:
    """The example in `dtype`; and for 16 bits with float32 coordinates too, as under autocast."""
    yield [moved(argument, device, dtype) for argument in example]
    if dtype.itemsize == 2:
        yield [
            moved(argument, device, dtype if place in operator.lowered_places else torch.float32)
            for place, argument in enumerate(example)
        ]


def first_mismatch(
    operator: Operator,
    kernels: Sequence[Passes],
    device: torch.device,
    dtype: torch.dtype,
    allows_tf32: bool,
) -> str | None:
    """Describes the first wrong result of any of the kernels."""
    uses_tf32 = dtype == torch.float32 and allows_tf32
    tolerance = _TOLERANCES[torch.float16 if uses_tf32 else dtype]
    names = ["the output", *(f"the gradient of {name}" for name in operator.tensor_names)]
    wanted = [True] * len(operator.tensor_names)
    noise = exact_noise(0)
    for example in operator.examples(noise):
        output = operator.portable_forward(*example)
        grad_output = noise(*output.shape)
        expected = [output, *operator.portable_backward(grad_output, *example, wanted)]
        grad_output = moved(grad_output, device, dtype)
        typed = _typed_arguments(operator, example, device, dtype)
        for arguments, (forward, backward) in itertools.product(typed, kernels):
            found = [forward(*arguments), *backward(grad_output, *arguments, wanted)]
            for name, result, right in zip(names, found, expected, strict=True):
                if right.numel() == 0:
                    continue
                error = ((result.cpu().double() - right).abs().max() / right.abs().max()).item()
                if not error <= tolerance:
                    return f"for sizes {tuple(example[0].shape)}, {name} is off by {error:.2g}"
    return None


def run_apart(work: Callable[[], str | None], device: torch.device) -> str | None:
    """Runs `work` on the caller's stream, but in a thread free of the caller's modes and hooks.

    It must not differentiate on the GPU, whose autograd thread may be the one that waits here.
    """
    stream, debug_mode = torch.cuda.current_stream(device), torch.cuda.get_sync_debug_mode()

    outcome: Future[str | None] = Future()

    def on_the_stream() -> None:
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                found = work()
            outcome.set_result(found)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(0)
        # An executor would refuse the work once the main thread has returned.
        thread = threading.Thread(target=on_the_stream)
        thread.start()
        thread.join()
        return outcome.result()
    finally:
        if debug_mode:
            torch.cuda.set_sync_debug_mode(debug_mode)
