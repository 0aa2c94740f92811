"""Makes the calls and times them, in the process that it lives in."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from deformkit._cli.bench.case import FORWARD, OURS, Case, Contestant, Settings, Tensors
from deformkit._runtime.library import FallbackWarning

# Long enough for a quick call to run with warm caches, short enough to interleave finely.
_TURN_SECONDS = 0.02
# Calls queued between two synchronisations, so that a GPU's time is not the launches'.
_GPU_QUEUE = 10
_COMPARED_ELEMENTS = 16384

# One pass. It returns the output and any gradients, by name.
Step = Callable[[], Tensors]
Excerpts = dict[str, list[float]]


@dataclass(frozen=True)
class Job:
    """One pass of one contestant."""

    case: Case
    contestant_name: str
    settings: Settings
    timed_pass: str

    @property
    def contestant(self) -> Contestant:
        return next(c for c in self.case.contestants() if c.name == self.contestant_name)


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    excerpts: Excerpts
    planned_scratch: int | None


def apply_settings(settings: Settings) -> None:
    warnings.simplefilter("error", FallbackWarning)
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    if settings.device != "cpu":
        # cuDNN alone rounds to TF32 by default, which would make it a different computation.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True


def make_step(job: Job, tensors: Tensors) -> Step:
    training = job.timed_pass != FORWARD
    tensors = {
        name: tensor.detach().requires_grad_(training and tensor.is_floating_point())
        for name, tensor in tensors.items()
    }
    call = job.contestant.prepare(job.case, tensors, job.settings)
    if not training:
        return lambda: {"output": call()}

    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    names = [f"{name} gradient" for name, tensor in tensors.items() if tensor.requires_grad]
    grad_output: Tensor | None = None

    def step() -> Tensors:
        nonlocal grad_output
        output = call()
        if grad_output is None:
            grad_output = _pattern_like(output)
        gradients = torch.autograd.grad(output, leaves, grad_output, allow_unused=True)
        named = {k: v for k, v in zip(names, gradients, strict=True) if v is not None}
        return {"output": output, "incoming gradient": grad_output, **named}

    return step


def _pattern_like(output: Tensor) -> Tensor:
    """Noise that is the same whatever the layout, and needs no temporary of the output's size."""
    seeded = torch.Generator().manual_seed(1)
    pattern = torch.ones_like(output)
    for axis, size in enumerate(output.shape):
        noise = torch.randn(size, *[1] * (output.dim() - 1 - axis), generator=seeded)
        pattern.mul_((noise + noise.sign()).div(2).to(output))
    return pattern


def _excerpt(tensor: Tensor) -> list[float]:
    seeded = torch.Generator().manual_seed(2)
    places = torch.randint(tensor.numel(), (_COMPARED_ELEMENTS,), generator=seeded)
    return tensor.detach().take(places.to(tensor.device)).tolist()


def _seconds(step: Callable[[], object], device: str, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


class Runner:
    """Keeps jobs ready between their turns."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Case, Settings], Tensors] = {}
        self._steps: dict[Job, Step] = {}

    def start(self, job: Job) -> FirstCall:
        """Prepares the job and warms it up with one call."""
        apply_settings(job.settings)
        key = job.case, job.settings
        if key not in self._tensors:
            self._tensors[key] = job.case.tensors(job.settings)
        step = self._steps[job] = make_step(job, self._tensors[key])
        if job.settings.device != "cpu":
            # A GPU's first call loads modules and tries algorithms, however long the others take.
            _seconds(step, job.settings.device, 1)
        results: Tensors = {}
        seconds = _seconds(lambda: results.update(step()), job.settings.device, 1)
        excerpts = {name: _excerpt(tensor) for name, tensor in results.items()}
        return FirstCall(seconds, excerpts, self._planned_scratch(job))

    def _planned_scratch(self, job: Job) -> int | None:
        if job.contestant_name != OURS or job.settings.device != "cpu":
            return None
        planned = job.case.planned_scratch(self._tensors[job.case, job.settings])
        if planned is None:
            return None
        return planned[0] if job.timed_pass == FORWARD else max(planned)

    def take_turn(self, job: Job) -> float:
        """The median seconds of a short burst of calls."""
        step, device = self._steps[job], job.settings.device
        calls = 1 if device == "cpu" else _GPU_QUEUE
        deadline = time.perf_counter() + _TURN_SECONDS
        times = [_seconds(step, device, calls)]
        while time.perf_counter() < deadline:
            times.append(_seconds(step, device, calls))
        return statistics.median_low(times)

    def settle(self) -> None:
        """Waits for idle threads to stop spinning, as they would take the next process's cores."""
        nap = 0.005
        for _ in range(100):
            before = time.process_time()
            time.sleep(nap)
            if time.process_time() - before < nap / 10:
                return

    def finish(self, job: Job) -> None:
        self._steps.pop(job, None)
        self._tensors.clear()
