"""The flags that choose the layers and the settings."""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

from deformkit._cli.bench.cases import Case, ConvCase, Settings
from deformkit._cli.bench.catalogue import CASES, DEFAULT_GROUPS
from deformkit._runtime.library import load_failure

_LAYER_FLAGS = ("out_channels", "kernel", "stride", "groups", "offset_groups")


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split("[x,]", text)
    if not 3 <= len(sizes) <= 5:
        raise argparse.ArgumentTypeError(f"expected 3 to 5 sizes, such as 2x64x80x80, got {text!r}")
    return tuple(map(count, sizes))


def add_arguments(parser: argparse.ArgumentParser, known: Sequence[Case] = CASES) -> None:
    parser.set_defaults(known=known, refuse=parser.error)
    parser.epilog = "classes and their layers:"
    for group, members in groupby(known, lambda case: case.group):
        lines = textwrap.wrap(" ".join(case.name for case in members), 80, break_on_hyphens=False)
        parser.epilog += f"\n  {group:<14}" + f"\n{'':16}".join(lines)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT_GROUPS)}")
    add("--quick", action="store_true", help="fewer turns, and no other library")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--dtype", default="float32", choices=("float32", "float64", "float16", "bfloat16"))
    add("--tf32", action="store_true", help="on a GPU, let float32 products use TF32")
    add("--threads", type=count, metavar="N", help="default: PyTorch's")
    add("--channels-last", action="store_true", help="give every tensor that memory format")
    add("--batch", type=count, metavar="N", help="in place of each layer's own")
    add = parser.add_argument_group("a layer of your own").add_argument
    add("--input", type=_shape, metavar="SHAPE", help="such as 2x64x80x80; 1D and 3D work too")
    add("--out-channels", type=count, metavar="N", help="default: the input's")
    add("--kernel", type=count, metavar="N", help="default: 3; the padding is half of it")
    for flag in ("--stride", "--groups", "--offset-groups"):
        add(flag, type=count, metavar="N", help="default: 1")


def settings(arguments: argparse.Namespace) -> Settings:
    device, dtype, refuse = arguments.device, arguments.dtype, arguments.refuse
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        refuse(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        refuse(f"--device is {device}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    if arguments.tf32 and (device == "cpu" or dtype != "float32"):
        refuse(f"--tf32 needs float32 on a GPU, got {dtype} on {device}")
    if failure := load_failure("cpu"):
        sys.exit(f"There are no kernels to time, because {failure}.")
    threads = arguments.threads or torch.get_num_threads()
    return Settings(device, dtype, threads, arguments.channels_last, arguments.tf32)


def own_layer(arguments: argparse.Namespace) -> list[Case]:
    given = {flag: value for flag in _LAYER_FLAGS if (value := getattr(arguments, flag))}
    if not arguments.input:
        if given:
            arguments.refuse(f"--{next(iter(given)).replace('_', '-')} needs --input")
        return []
    batch, inputs, *size = arguments.input
    outputs = given.pop("out_channels", inputs)
    layer = ConvCase("custom", "custom", batch, inputs, outputs, tuple(size), **given)
    if inputs % layer.groups or outputs % layer.groups:
        channels = f"both the {inputs} input channels and the {outputs} output channels"
        arguments.refuse(f"--groups is {layer.groups}, which must divide {channels}")
    if inputs % (groups := layer.offset_groups):
        arguments.refuse(f"--offset-groups is {groups}, which must divide the {inputs} channels")
    return [layer]


def cases(arguments: argparse.Namespace, default: Sequence[str] = DEFAULT_GROUPS) -> list[Case]:
    known = {name for case in arguments.known for name in (case.name, case.group)}
    if unknown := [name for name in arguments.names if name not in known]:
        arguments.refuse(f"no layer or class is named {unknown[0]!r}; --help lists them")
    if arguments.json in known:
        arguments.refuse(f"--json would write a file named {arguments.json!r}: put NAME before it")
    own = own_layer(arguments)
    names = set(arguments.names if arguments.names or own else default)
    chosen = [case for case in arguments.known if {case.name, case.group} & names] + own
    return [replace(case, batch=arguments.batch or case.batch) for case in chosen]


def json_file(arguments: argparse.Namespace) -> Path | None:
    """Checked before the run, which takes minutes."""
    if arguments.json in (None, "-"):
        return None
    file = Path(arguments.json)
    if file.is_dir() or not file.parent.is_dir():
        arguments.refuse(f"--json must name a file in a folder that exists, got {arguments.json!r}")
    return file
