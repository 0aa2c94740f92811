"""Times models in turns. Each has a process of its own, and so a peak of memory of its own."""

import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from deformkit_onnx._errors import ModelError
from deformkit_onnx._probe import declared_shape
from deformkit_onnx._sessions import cpu_session, first_line
from deformkit_onnx._sizes import Given, fed_inputs

Feed = dict[str, np.ndarray]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int


def example_feed(model: ir.Model, given: Given) -> Feed:
    """Real inputs are random, and the others are ones, which suit masks and token numbers alike."""
    random, feed = np.random.default_rng(0), {}
    for value in fed_inputs(model.graph):
        name = str(value.name)
        shape = given.get(name, declared_shape(value))
        sizes = [size for size in shape or () if size is not None]
        if value.dtype is None or shape is None or len(sizes) < len(shape):
            raise ModelError(
                f"{name} has the shape {value.shape}: to time it, add --shape {name}=..."
            )
        is_real = value.dtype.is_floating_point()
        elements = random.standard_normal(sizes, np.float32) if is_real else np.ones(sizes, np.int8)
        feed[name] = np.asarray(elements).astype(value.dtype.numpy())
    return feed


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":
        # getrusage would also count the peak of the process that started this one.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


# What a worker keeps between its turns.
_loaded: list[tuple[onnxruntime.InferenceSession, Feed]] = []


def _load_and_run(path: Path, with_kernels: bool, threads: int, feed: Feed) -> int | str:
    """The peak of memory, or what went wrong: ONNX Runtime's errors cannot be pickled."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would otherwise go on spinning during the next model's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # With it, a second run takes one more block as large as all of the first's, in every process.
    options.enable_mem_pattern = False
    try:
        _loaded.append((cpu_session(str(path), options, with_kernels), feed))
        _run()
    except Exception as error:
        return first_line(error)
    return _peak_bytes()


def _run() -> float:
    ((session, feed),) = _loaded
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


def time_in_turns(
    models: Sequence[tuple[Path, bool]], feed: Feed, threads: int, rounds: int
) -> list[Timing | str]:
    """For each path, with our kernels or without: the median time after a first run, and the peak
    of memory until the end of that first run. A model that cannot run gives the reason.
    """
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in models]
        peaks = [
            worker.submit(_load_and_run, *model, threads, feed).result()
            for worker, model in zip(workers, models, strict=True)
        ]
        seconds: list[list[float]] = [[] for _ in models]
        for _ in range(rounds):
            for worker, peak, times in zip(workers, peaks, seconds, strict=True):
                if isinstance(peak, int):
                    times.append(worker.submit(_run).result())
    return [
        Timing(statistics.median(times), peak) if isinstance(peak, int) else peak
        for peak, times in zip(peaks, seconds, strict=True)
    ]
