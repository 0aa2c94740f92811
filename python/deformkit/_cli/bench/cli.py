"""Time the operators beside a dense convolution, and beside torchvision if it is installed.

Contestants take short turns, and a time is the median turn's. The exit status is 1 if deformkit
fails, or if in float32 or float64 its output is not torchvision's.

examples:
  python -m deformkit bench                  the layers of published networks
  python -m deformkit bench many --quick     one class of them, without torchvision
  python -m deformkit bench --input 2x64x80x80 --kernel 5 --offset-groups 4
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import platform
import re
import statistics
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from deformkit import FallbackWarning
from deformkit._cli.bench import flags, timer
from deformkit._cli.bench.cases import Case, ConvCase, Settings

_ROW = "{:<15}{:<33}{:<17}{:>10}{:>10}{:>14}{:>13}{:>10}"
_HEADER = ("layer", "size", "pass", "ours, ms", "dense", "ours / dense", "torchvision", "speed-up")


def describe_run(settings: Settings, peers: Iterable[str]) -> dict[str, Any]:
    if settings.device == "cpu":
        listing = Path("/proc/cpuinfo")
        models = re.findall(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
        device = f"{models[0] if models else platform.machine()}, {torch.ops.deformkit._cpu_isa()}"
    else:
        device = torch.cuda.get_device_name(settings.device)
    versions = {name: importlib.metadata.version(name) for name in ("deformkit", "torch", *peers)}
    return {"device": device, "versions": versions, "settings": asdict(settings)}


def heading(run: dict[str, Any]) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in run["settings"].items() if value)
    software = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['device']}; {settings}\n{software}"


def _measure(
    case: Case, settings: Settings, effort: timer.Effort, with_torchvision: bool
) -> Iterator[dict[str, Any]]:
    contestants = {"deformkit": case.ours}
    if isinstance(case, ConvCase):
        contestants["dense"] = case.dense
        # torchvision crashes the process once its buffer of samples passes 2^31 elements.
        if with_torchvision and case.rank == 2 and case.samples < 2**31:
            contestants["torchvision"] = case.torchvision
    tensors = case.tensors(settings)
    for timed_pass in timer.PASSES:
        players, times, outputs = {}, {}, {}
        for name, prepare in contestants.items():
            step = timer.make_step(prepare, tensors, timed_pass)
            seconds, results = timer.warm_up(step, settings.device)
            times[name], outputs[name] = [seconds], results["output"].detach()
            if name == "deformkit" or seconds < timer.SLOW_CALL_SECONDS:
                players[name] = functools.partial(timer.one_turn, step, settings.device)
        # In 16 bits torchvision rounds the coordinates.
        if "torchvision" in outputs and settings.torch_dtype.itemsize > 2:
            ours, theirs = outputs["deformkit"], outputs["torchvision"]
            if not (ours - theirs).norm() <= 5e-3 * theirs.norm():
                raise RuntimeError(f"our output for {case.name} is not torchvision's")
        times.update(zip(players, timer.take_turns([*players.values()], effort), strict=True))
        for name, turns in times.items():
            seconds = statistics.median(turns)
            yield {"contestant": name, "timed_pass": timed_pass, "seconds": seconds}


def _row(case: Case, timed_pass: str, measurements: list[dict[str, Any]]) -> str:
    ours, *rivals = (1e3 * m["seconds"] for m in measurements if m["timed_pass"] == timed_pass)
    cells = [f"{ours:.3f}"]
    for rival, power in zip(rivals, (1, -1), strict=False):
        cells += [f"{rival:.3f}", f"{(ours / rival) ** power:.2f}x"]
    return _ROW.format(case.name, case.describe(), timed_pass, *cells, *[""] * 4).rstrip()


def run(arguments: argparse.Namespace) -> int:
    settings, cases = flags.settings(arguments), flags.cases(arguments)
    json_file = flags.json_file(arguments)
    has_peer = not arguments.quick and importlib.util.find_spec("torchvision") is not None
    effort = timer.QUICK if arguments.quick else timer.FULL
    out = sys.stderr if arguments.json == "-" else sys.stdout
    timer.apply(settings)
    document = describe_run(settings, ["torchvision"] * has_peer)
    print(heading(document), "", _ROW.format(*_HEADER), sep="\n", file=out)
    for case in cases:
        try:
            measurements = list(_measure(case, settings, effort, has_peer))
        except (FallbackWarning, RuntimeError, MemoryError) as error:
            sys.exit(f"The benchmark stopped: {error}")
        for timed_pass in timer.PASSES:
            print(_row(case, timed_pass, measurements), file=out, flush=True)
        about = {"name": case.name, "group": case.group, "description": case.describe()}
        document.setdefault("cases", []).append(about | {"measurements": measurements})
        if json_file:  # After each case, so that a run that is cut off leaves its results.
            json_file.write_text(json.dumps(document, indent=1) + "\n")
    if arguments.json == "-":
        print(json.dumps(document, indent=1))
    return 0
