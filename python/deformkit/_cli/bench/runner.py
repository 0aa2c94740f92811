"""Makes the calls and times them, in the process that it lives in."""

import contextlib
import functools
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from deformkit._cli.bench.case import FORWARD, OURS, Case, Contestant, Settings, Tensors
from deformkit._runtime.library import FallbackWarning
from deformkit._runtime.registration import force_portable

# Long enough for a quick call to run with warm caches, short enough to interleave finely.
_TURN_SECONDS = 0.02
# A GPU's turn is one queue of calls, about this long. The wait at its end takes some 10 us.
_QUEUE_SECONDS = 0.004
_ROUTE_VARIABLE = "DEFORMKIT_CUDA_ROUTE"
_COMPARED_ELEMENTS = 16384

# One pass. It returns the output and any gradients, by name.
Step = Callable[[], Tensors]


class CaptureFailure(RuntimeError):
    """A pass that runs eagerly failed in a graph's capture."""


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
    excerpts: Tensors
    planned_scratch: int | None


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Sets the process's switches. Jobs that share a process need this for each of their turns."""
    warnings.simplefilter("error", FallbackWarning)
    if torch.get_num_threads() != settings.threads:
        torch.set_num_threads(settings.threads)
    if settings.device != "cpu":
        # cuDNN alone rounds to TF32 by default, which would make it a different computation.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.tf32
        torch.backends.cudnn.benchmark = True
    users_route = os.environ.get(_ROUTE_VARIABLE, "")
    _set_route(settings.route or users_route)
    try:
        yield
    finally:
        _set_route(users_route)


def _set_route(route: str) -> None:
    if route:
        os.environ[_ROUTE_VARIABLE] = route
    else:
        os.environ.pop(_ROUTE_VARIABLE, None)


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
            grad_output = _pattern_like(output, job.settings.torch_dtype)
        gradients = torch.autograd.grad(output, leaves, grad_output, allow_unused=True)
        named = {k: v for k, v in zip(names, gradients, strict=True) if v is not None}
        return {"output": output, "incoming gradient": grad_output, **named}

    return step


def _pattern_like(output: Tensor, dtype: torch.dtype) -> Tensor:
    """Noise that is the same whatever the output's layout and dtype, as it is rounded to `dtype`.

    If the output has that dtype, it needs no temporary of the output's size.
    """
    seeded = torch.Generator().manual_seed(1)
    pattern = torch.ones_like(output, dtype=dtype)
    for axis, size in enumerate(output.shape):
        noise = torch.randn(size, *[1] * (output.dim() - 1 - axis), generator=seeded)
        pattern.mul_((noise + noise.sign()).div(2).to(pattern))
    return pattern.to(output.dtype)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, because PyTorch keeps a cuBLAS workspace for each stream."""
    return torch.cuda.Stream()


def _as_graph(step: Step) -> Step:
    """For the current GPU. A first call does what a capture forbids, such as cuDNN's search."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        step()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=_capture_stream()):
            results = step()
    except RuntimeError as error:
        raise CaptureFailure(f"a CUDA graph cannot capture the pass: {error}") from error

    def replay() -> Tensors:
        graph.replay()
        return results

    # The graph reads the step's tensors, which must live as long.
    return functools.update_wrapper(replay, step)


def _excerpts(results: Tensors) -> Tensors:
    def excerpt(tensor: Tensor) -> Tensor:
        seeded = torch.Generator().manual_seed(2)
        places = torch.randint(tensor.numel(), (_COMPARED_ELEMENTS,), generator=seeded)
        return tensor.detach().take(places.to(tensor.device)).cpu().double()

    return {name: excerpt(tensor) for name, tensor in results.items()}


def _seconds(step: Callable[[], object], device: str, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


class Runner:
    """Keeps jobs ready between their turns, and their tensors until `release`."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Case, str, bool], Tensors] = {}
        self._steps: dict[Job, Step] = {}
        self._queue_lengths: dict[Job, int] = {}

    def tensors(self, job: Job) -> Tensors:
        key = job.case, job.settings.dtype, job.settings.channels_last
        if key not in self._tensors:
            self._tensors[key] = job.case.tensors(job.settings)
        return self._tensors[key]

    def start(self, job: Job) -> FirstCall:
        """Prepares the job and warms it up with one call."""
        device = job.settings.device
        results: Tensors = {}
        with applied(job.settings):
            step = make_step(job, self.tensors(job))
            if device != "cpu":
                step = _as_graph(step) if job.settings.graph else step
                # A GPU's first call loads modules and tries algorithms, however quick the rest are.
                _seconds(step, device, 1)
            seconds = _seconds(lambda: results.update(step()), device, 1)
        self._steps[job], self._queue_lengths[job] = step, math.ceil(_QUEUE_SECONDS / seconds)
        return FirstCall(seconds, _excerpts(results), self._planned_scratch(job))

    def _planned_scratch(self, job: Job) -> int | None:
        if job.contestant_name != OURS or job.settings.device != "cpu":
            return None
        planned = job.case.planned_scratch(self.tensors(job))
        if planned is None:
            return None
        return planned[0] if job.timed_pass == FORWARD else max(planned)

    def take_turn(self, job: Job) -> float:
        """The seconds of one call: the median of a short burst, or on a GPU a queue's mean."""
        step, device = self._steps[job], job.settings.device
        with applied(job.settings):
            if device != "cpu":
                _seconds(step, device, 1)  # It pays for the switch from another process.
                return _seconds(step, device, self._queue_lengths[job])
            deadline = time.perf_counter() + _TURN_SECONDS
            times = [_seconds(step, device, 1)]
            while time.perf_counter() < deadline:
                times.append(_seconds(step, device, 1))
        return statistics.median_low(times)

    def reference(self, job: Job) -> Tensors:
        """Excerpts of what the portable path makes of our job's arguments, in float64."""
        tensors = {name: tensor.double() for name, tensor in self.tensors(job).items()}
        with force_portable():
            return _excerpts(make_step(job, tensors)())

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
        self._queue_lengths.pop(job, None)

    def release(self) -> None:
        self._tensors.clear()
