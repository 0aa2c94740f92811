"""The peak memory that a pass needs beyond its arguments and results."""

import importlib
import multiprocessing
import re
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.layers import miniature
from benchmarks.runner import Job, Runner, applied, make_step
from deformkit._cli.bench.cases import Settings, Tensors

# With a fixed threshold glibc gives freed blocks back, so that no call can reuse them unseen.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


def can_measure(settings: Settings) -> bool:
    return settings.device != "cpu" or sys.platform == "linux"


def extra_bytes(runner: Runner, job: Job) -> int:
    """On a CPU, call this in a process that has computed nothing: it forks a fresh one from it."""
    if job.setup.device != "cpu":
        with applied(job.setup):
            return _allocated_on_gpu(job, runner.tensors(job))
    # PyTorch imports the first at a backward pass, which would cost each child half a second.
    for module in ("torch.fx.experimental.symbolic_shapes", *job.contestant.preloads):
        importlib.import_module(module)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_resident, args=(job, sender), daemon=True)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise RuntimeError("the process that measures memory died") from None
    finally:
        child.join()


def _bytes(results: Tensors) -> int:
    return sum(tensor.nbytes for tensor in results.values())


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    return int(kibibytes) * 1024


def _send_resident(job: Job, sender: Connection) -> None:
    with applied(job.setup):
        sender.send(_resident(job))


def _resident(job: Job) -> int:
    small = miniature(job.case)
    make_step(replace(job, case=small), small.tensors(job.setup))()
    tensors = job.case.tensors(job.setup)

    Path("/proc/self/clear_refs").write_text("5")  # Lowers the recorded peak to the present size.
    resident, code = _status_bytes("VmRSS"), _status_bytes("RssFile")
    step = make_step(job, tensors)
    results = step()
    growth = _status_bytes("VmHWM") - resident
    code_loaded = _status_bytes("RssFile") - code
    return max(0, growth - code_loaded - _bytes(results))


def _allocated_on_gpu(job: Job, tensors: Tensors) -> int:
    device = job.setup.device
    make_step(job, tensors)()  # cuDNN's search for an algorithm is no part of a call.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    results = make_step(job, tensors)()
    return max(0, torch.cuda.max_memory_allocated(device) - before - _bytes(results))
