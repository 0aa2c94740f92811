"""Makes the calls and times them, in the process that it lives in."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.contestants import Contestant
from deformkit._cli.bench import timer
from deformkit._cli.bench.cases import Case, Settings, Tensors
from deformkit._cli.bench.timer import Step

_ROUTE_VARIABLE = "DEFORMKIT_CUDA_ROUTE"
_COMPARED_ELEMENTS = 16384


class CaptureFailure(RuntimeError):
    """A pass that runs eagerly failed in a graph's capture."""


@dataclass(frozen=True)
class Setup(Settings):
    """The settings, and the switches that only these benchmarks have."""

    avx2_only: bool = False
    # The folder of the build that runs. If empty, it is the installed one.
    build: str = ""
    # The route that our convolution takes on a GPU wherever it can. If empty, the planner chooses.
    route: str = ""
    # Replays a CUDA graph of the pass, which leaves out the host's time.
    graph: bool = False


@dataclass(frozen=True)
class Job:
    """One pass of one contestant."""

    case: Case
    contestant: Contestant
    setup: Setup
    timed_pass: str


@contextlib.contextmanager
def applied(setup: Setup) -> Iterator[None]:
    """Sets the process's switches. Jobs that share a process need this for each of their turns."""
    timer.apply(setup)
    users_route = os.environ.get(_ROUTE_VARIABLE, "")
    _set_route(setup.route or users_route)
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
    prepare = functools.partial(job.contestant.prepare, job.case)
    draw_gradient = functools.partial(_pattern_like, dtype=job.setup.torch_dtype)
    return timer.make_step(prepare, tensors, job.timed_pass, draw_gradient)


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


class Runner:
    """Keeps jobs ready between their turns, and their tensors until `release`."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Case, str, bool], Tensors] = {}
        self._steps: dict[Job, Step] = {}

    def tensors(self, job: Job) -> Tensors:
        key = job.case, job.setup.dtype, job.setup.channels_last
        if key not in self._tensors:
            self._tensors[key] = job.case.tensors(job.setup)
        return self._tensors[key]

    def start(self, job: Job) -> tuple[float, Tensors]:
        """Prepares the job. Returns the time of a first call, and excerpts of its results."""
        with applied(job.setup):
            step = make_step(job, self.tensors(job))
            if job.setup.graph and job.setup.device != "cpu":
                step = _as_graph(step)
            seconds, results = timer.warm_up(step, job.setup.device)
        self._steps[job] = step
        return seconds, _excerpts(results)

    def take_turn(self, job: Job) -> float:
        with applied(job.setup):
            return timer.one_turn(self._steps[job], job.setup.device)

    def reference(self, job: Job) -> Tensors:
        """Excerpts of what the portable path makes of our job's arguments, in float64."""
        # Not at the top, as an earlier build's worker imports this module too.
        from benchmarks.portable_path import force_portable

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

    def release(self) -> None:
        self._tensors.clear()
