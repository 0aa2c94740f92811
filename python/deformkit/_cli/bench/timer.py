"""The timer. Contestants take short turns, so that a busy machine slows them all alike."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deformkit import FallbackWarning
from deformkit._cli.bench.cases import Call, Settings, Tensors

FORWARD, TRAINING = PASSES = ("forward", "forward+backward")
# Long enough for a quick call to run with warm caches, short enough to interleave finely.
_TURN_SECONDS = 0.02
# A GPU's turn is one queue of calls, about this long. The wait at its end takes some 10 us.
_QUEUE_SECONDS = 0.004
# A rival's first call this long hides its own warming up, so it is the measurement.
SLOW_CALL_SECONDS = 2.0

# One pass. It returns the output and any gradients, by name.
Step = Callable[[], Tensors]


def apply(settings: Settings) -> None:
    warnings.simplefilter("error", FallbackWarning)
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    if settings.device != "cpu":
        # cuDNN alone rounds to TF32 by default, which would make it a different computation.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.tf32
        torch.backends.cudnn.benchmark = True


def make_step(
    prepare: Callable[[Tensors], Call],
    tensors: Tensors,
    timed_pass: str,
    draw_gradient: Callable[[Tensor], Tensor] = torch.randn_like,
) -> Step:
    training = timed_pass == TRAINING
    tensors = {name: tensor.detach().requires_grad_(training) for name, tensor in tensors.items()}
    call = prepare(tensors)
    if not training:
        return lambda: {"output": call()}
    leaves, names = list(tensors.values()), [f"{name} gradient" for name in tensors]
    incoming: Tensor | None = None

    def step() -> Tensors:
        nonlocal incoming
        output = call()
        if incoming is None:
            incoming = draw_gradient(output)
        gradients = torch.autograd.grad(output, leaves, incoming, allow_unused=True)
        named = {k: v for k, v in zip(names, gradients, strict=True) if v is not None}
        return {"output": output, "incoming gradient": incoming, **named}

    return step


def seconds_per_call(step: Callable[[], object], device: str = "cpu", calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def warm_up(step: Step, device: str) -> tuple[float, Tensors]:
    """The time and the results of a first call."""
    if device != "cpu":
        # A GPU's very first call loads modules and tries algorithms, however quick the rest are.
        seconds_per_call(step, device)
    results: Tensors = {}
    return seconds_per_call(lambda: results.update(step()), device), results


def one_turn(step: Step, device: str) -> float:
    """The seconds of one call: the median of a short burst, or on a GPU a queue's mean."""
    deadline = time.perf_counter() + _TURN_SECONDS
    times = [seconds_per_call(step, device)]
    if device != "cpu":
        # The first call has paid for the switch from another process.
        calls = math.ceil(_QUEUE_SECONDS / seconds_per_call(step, device))
        return seconds_per_call(step, device, calls)
    while time.perf_counter() < deadline:
        times.append(seconds_per_call(step))
    return statistics.median_low(times)


@dataclass(frozen=True)
class Effort:
    """A contestant stops at `turns`, or once it has had `seconds` and three turns."""

    turns: int
    seconds: float


FULL, QUICK = Effort(turns=15, seconds=1.0), Effort(turns=7, seconds=0.25)


def take_turns(players: Sequence[Callable[[], float | None]], effort: Effort) -> list[list[float]]:
    """Each player's times. One that returns None has failed that turn."""
    seats: list[tuple[Callable[[], float | None], list[float]]] = [(turn, []) for turn in players]
    for number in range(effort.turns):
        # Back and forth, so that nobody always inherits the same contestant's caches.
        for turn, times in seats[:: -1 if number % 2 else 1]:
            if (number < 3 or sum(times) < effort.seconds) and (seconds := turn()):
                times.append(seconds)
    return [times for _, times in seats]
