"""Time the operators beside a dense convolution and every installed peer.

The peers are torchvision, ONNX Runtime, OpenVINO and mmcv. Contestants take short turns, and a
time is the median turn's. The exit status is 1 if deformkit fails or gives wrong results.

examples:
  python -m deformkit bench                  the layers of published networks
  python -m deformkit bench many --quick     one class of them, without peers
  python -m deformkit bench --input 2x64x80x80 --kernel 5 --offset-groups 4
  python -m deformkit bench --sweep 300      random layers, and the worst of them
"""

import argparse
import contextlib
import json
import re
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from deformkit._cli.bench import machine, report, sweep, targets, variants
from deformkit._cli.bench.case import Case, Settings
from deformkit._cli.bench.catalogue import CASES, DEFAULT_GROUPS, GROUP_TITLES
from deformkit._cli.bench.conv import ConvCase
from deformkit._cli.bench.measure import Bench, Effort, Variant
from deformkit._cli.bench.results import CaseResult, Verdict
from deformkit._runtime.library import FallbackWarning, load_failure
from deformkit._tools.table import as_text

_FULL = Effort(turns=15, seconds=1.0)
_QUICK = Effort(turns=7, seconds=0.25)
# Calls of microseconds vary most from turn to turn, and they get all of these turns.
_SWEEP = Effort(turns=15, seconds=0.01)
_LAYER_FLAGS = ("out_channels", "kernel", "stride", "groups", "offset_groups")


class _Refusal(Exception):
    """The command line asks for something that cannot be done."""


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split("[x,]", text)
    if not 3 <= len(sizes) <= 5:
        raise argparse.ArgumentTypeError(
            f"expected batch, channels and 1 to 3 sizes, such as 2x64x80x80, got {text!r}"
        )
    return tuple(map(_count, sizes))


def _list_of_names() -> str:
    lines = ["classes and their layers:"]
    for group, title in GROUP_TITLES.items():
        names = " ".join(case.name for case in CASES if case.group == group)
        lines.append(f"  {group:<12}{title}")
        lines += [" " * 16 + line for line in textwrap.wrap(names, 64, break_on_hyphens=False)]
    return "\n".join(lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _list_of_names()
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"layers or classes (default: {' '.join(DEFAULT_GROUPS)})",
    )
    add("--quick", action="store_true", help="fewer turns, no peers and no memory")
    add(
        "--targets",
        action="store_true",
        help="add the runs that the project's CPU targets need; without NAME, on every class",
    )
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON to FILE, or in place of the tables",
    )

    add("--sweep", type=_count, metavar="N", help="time N random layers in place of named ones")
    add("--seed", type=int, metavar="N", help="of the sweep (default: 0)")

    add = parser.add_argument_group("settings").add_argument
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--dtype", default="float32", choices=("float32", "float64", "float16", "bfloat16"))
    add("--tf32", action="store_true", help="on a GPU, let float32 products use TF32")
    add("--threads", type=_count, metavar="N", help="default: PyTorch's, or 2 with --targets")
    add("--channels-last", action="store_true", help="give every tensor that memory format")
    add("--batch", type=_count, metavar="N", help="in place of each layer's own")

    add = parser.add_argument_group("a layer of your own").add_argument
    add("--input", type=_shape, metavar="SHAPE", help="such as 2x64x80x80; 1D and 3D work too")
    add("--out-channels", type=_count, metavar="N", help="default: the input's")
    add("--kernel", type=_count, metavar="N", help="default: 3; the padding is half of it")
    for flag in ("--stride", "--groups", "--offset-groups"):
        add(flag, type=_count, metavar="N", help="default: 1")


def _settings(arguments: argparse.Namespace) -> Settings:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        raise _Refusal(f"--device must be cpu, cuda or cuda:N, got {arguments.device!r}")
    if arguments.device != "cpu":
        gpus = torch.cuda.device_count()
        if int(arguments.device.partition(":")[2] or 0) >= gpus:
            raise _Refusal(f"--device is {arguments.device}, but PyTorch sees {gpus} GPUs")
    if arguments.tf32 and (arguments.device == "cpu" or arguments.dtype != "float32"):
        raise _Refusal(
            f"--tf32 needs float32 on a GPU, got {arguments.dtype} on {arguments.device}"
        )
    usual_threads = Settings.threads if arguments.targets else torch.get_num_threads()
    threads = arguments.threads or usual_threads
    settings = Settings(
        arguments.device, arguments.dtype, threads, arguments.channels_last, tf32=arguments.tf32
    )
    if arguments.targets and (settings != Settings() or arguments.batch or arguments.input):
        raise _Refusal("--targets fixes the settings and the layers: leave out the flags for those")
    return settings


def _own_layer(arguments: argparse.Namespace) -> list[Case]:
    given = {flag: value for flag in _LAYER_FLAGS if (value := getattr(arguments, flag))}
    if not arguments.input:
        if given:
            raise _Refusal(f"--{next(iter(given)).replace('_', '-')} needs --input")
        return []
    batch, channels, *size = arguments.input
    out_channels = given.pop("out_channels", channels)
    layer = ConvCase("custom", "custom", batch, channels, out_channels, tuple(size), **given)
    if channels % layer.groups or out_channels % layer.groups:
        raise _Refusal(
            f"--groups is {layer.groups}, which must divide both the {channels} input channels "
            f"and the {out_channels} output channels"
        )
    if channels % layer.offset_groups:
        raise _Refusal(
            f"--offset-groups is {layer.offset_groups}, which must divide the {channels} channels"
        )
    return [layer]


def _cases(arguments: argparse.Namespace) -> list[Case]:
    known = {*GROUP_TITLES, *(case.name for case in CASES)}
    if unknown := [name for name in arguments.names if name not in known]:
        raise _Refusal(f"no layer or class is named {unknown[0]!r}\n{_list_of_names()}")
    if arguments.json in known:
        raise _Refusal(f"--json would write a file named {arguments.json!r}: put NAME before it")
    own = _own_layer(arguments)
    names = set(arguments.names)
    if not names and not own:
        names = set(GROUP_TITLES if arguments.targets else DEFAULT_GROUPS)
        if arguments.quick:
            names.discard("large")
    cases = [case for case in CASES if {case.name, case.group} & names] + own
    return [replace(case, batch=arguments.batch or case.batch) for case in cases]


def _runs(arguments: argparse.Namespace, settings: Settings) -> list[list[Variant]]:
    """For each case, the ways in which it is run. The first is the plain one."""
    in_full = not arguments.quick
    if arguments.seed is not None and not arguments.sweep:
        raise _Refusal("--seed needs --sweep")
    if arguments.sweep:
        fixed = (arguments.names, _own_layer(arguments), arguments.batch, arguments.targets)
        if (
            any(fixed)
            or settings.dtype != Settings.dtype
            or settings.channels_last
            or settings.tf32
        ):
            raise _Refusal(
                "--sweep draws its own layers, dtypes and memory formats: "
                "leave out the names and flags for those"
            )
        drawn = sweep.layers(arguments.sweep, arguments.seed or 0, settings)
        return [[variants.plain(*layer, peers=in_full, weighed=False)] for layer in drawn]
    if arguments.targets:
        return [
            variants.for_targets(case, settings, quick=not in_full) for case in _cases(arguments)
        ]
    return [
        [variants.plain(case, settings, peers=in_full, weighed=in_full)]
        for case in _cases(arguments)
    ]


def _json_file(arguments: argparse.Namespace) -> Path | None:
    """Checked before the run, which takes minutes."""
    if arguments.json in (None, "-"):
        return None
    file = Path(arguments.json)
    if file.is_dir() or not file.parent.is_dir():
        raise _Refusal(f"--json must name a file in a folder that exists, got {arguments.json!r}")
    return file


class _Progress:
    """One line that updates itself on a terminal, and each case's name and times in a log."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._start = time.monotonic()
        self._case = ""

    def begin(self, index: int, name: str) -> None:
        self._case = f"[{index + 1}/{self._total}, {time.monotonic() - self._start:.0f} s] {name}"
        if not sys.stderr.isatty():
            print(self._case, file=sys.stderr, flush=True)

    def end(self, result: CaseResult) -> None:
        if not sys.stderr.isatty():
            print(f"  {report.one_line(result)}", file=sys.stderr, flush=True)

    def __call__(self, activity: str) -> None:
        if sys.stderr.isatty():
            line = activity and f"{self._case}: {activity}"
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)


def _measure(
    runs: list[list[Variant]], settings: Settings, arguments: argparse.Namespace
) -> Iterator[CaseResult]:
    effort = _SWEEP if arguments.sweep else _QUICK if arguments.quick else _FULL
    progress = _Progress(len(runs))
    with contextlib.closing(Bench(settings, effort, progress)) as bench:
        for index, ways in enumerate(runs):
            plain = ways[0]
            progress.begin(index, plain.case.name)
            result = bench.measure(plain.case, ways)
            if arguments.sweep:
                layout = " channels-last" if plain.settings.channels_last else ""
                result.description += f" {plain.settings.dtype}{layout}"
            progress.end(result)
            yield result
    progress("")


def _document(
    results: list[CaseResult], settings: Settings, verdicts: list[Verdict]
) -> dict[str, Any]:
    peers = dict.fromkeys(m.contestant for r in results for m in r.measurements if m.role == "peer")
    return {
        "device": machine.describe_device(settings),
        "versions": machine.versions(["deformkit", "torch", *peers]),
        "settings": asdict(settings),
        "cases": [asdict(result) for result in results],
        "targets": [asdict(verdict) for verdict in verdicts],
        "notes": list(report.notes(results)),
    }


def run(arguments: argparse.Namespace) -> int:
    try:
        settings = _settings(arguments)
        runs, json_file = _runs(arguments, settings), _json_file(arguments)
    except _Refusal as refusal:
        return arguments.refuse(str(refusal))
    if failure := load_failure("cpu"):
        sys.exit(f"There are no kernels to time, because {failure}.")
    has_targets = settings == Settings() and not arguments.batch
    results = []
    try:
        for result in _measure(runs, settings, arguments):
            results.append(result)
            verdicts = list(targets.judge(results)) if has_targets else []
            document = _document(results, settings, verdicts)
            if json_file:  # After each case, so that a run that is cut off leaves its results.
                json_file.write_text(json.dumps(document, indent=1) + "\n")
    except (FallbackWarning, RuntimeError, MemoryError) as error:
        sys.exit(f"\nThe benchmark stopped: {error}")

    if arguments.json == "-":
        print(json.dumps(document, indent=1))
    else:
        print(report.heading(document["device"], settings, document["versions"]))
        for table in sweep.tables(results) if arguments.sweep else report.tables(results, verdicts):
            print("\n" + as_text(table))
        print("", *document["notes"], sep="\n")
    return int(any(m.is_our_fault for result in results for m in result.measurements))
