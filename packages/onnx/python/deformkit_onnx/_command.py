"""The command deformkit-onnx."""

import argparse
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from importlib import metadata
from pathlib import Path

from deformkit_onnx import _files
from deformkit_onnx._errors import ModelError
from deformkit_onnx._probe import Shape
from deformkit_onnx._rewrite import Outcome, count_ready, private_operators, rewrite
from deformkit_onnx._sizes import require_fitting
from deformkit_onnx._timing import Feed, Timing, example_feed, time_in_turns


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, but got '{text}'")
    return int(text)


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(
            f"expected the like of images=1,3,640,640, but got '{text}'"
        )
    return name, tuple(map(_positive, sizes.split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deformkit-onnx",
        description="Rewrites each deformable layer of an ONNX file as one fast node, once the two "
        "have been shown to agree. The result runs in ONNX Runtime from 1.25 on.",
    )
    add = parser.add_argument
    add("input", type=Path, help="the ONNX file, which is never changed")
    add("output", type=Path, help="the file to write; external weights go into OUTPUT.data")
    add("--time", action="store_true", help="also time both files, and give their peak memory")
    add("--rounds", type=_positive, default=5, help="timed runs of each (default: 5)")
    add(
        "--threads",
        type=_positive,
        default=0,
        help="threads of each timed run (default: all cores)",
    )
    add(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,640,640",
        help="for an input with dynamic sizes, a shape at which the model runs, and is timed",
    )
    add("--version", action="version", version=metadata.version("deformkit-onnx"))
    return parser


def _line(outcome: Outcome) -> str:
    if not outcome.is_replaced:
        return f"left {outcome.name}: {outcome.text}"
    if outcome.difference is None:
        return f"translated {outcome.name}: {outcome.text}"
    return f"replaced {outcome.name}: {outcome.text}, difference {outcome.difference:.1e}"


def _summary(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return "Found no layer to replace."
    text = f"Replaced {sum(outcome.is_replaced for outcome in outcomes)} of {len(outcomes)} layers."
    if differences := [o.difference for o in outcomes if o.difference is not None]:
        text += f" The largest difference is {max(differences):.1e} of a layer's largest result."
    return text


def _rewrite_file(arguments: argparse.Namespace) -> Feed:
    model = _files.load(arguments.input)
    _files.require_writable(arguments.output, model, arguments.input)
    given = dict(arguments.shape)
    require_fitting(model, given, "--shape")
    feed = example_feed(model, given) if arguments.time else {}
    print(f"Looking for deformable layers among {len(model.graph):,} nodes", flush=True)
    outcomes = rewrite(
        model, given, lambda o, done, n: print(f"[{done}/{n}] {_line(o)}", flush=True)
    )
    print(_summary(outcomes), flush=True)
    _files.save(model, arguments.output)
    print(f"Wrote {arguments.output}, at opset {model.opset_imports.get('')}.")
    if ready := count_ready(model):
        print(f"deformkit_onnx.register gives our kernels to {ready} of its nodes.")
    if others := private_operators(model):
        print(f"A stock ONNX Runtime cannot load it, as it still has {', '.join(others)}.")
    return feed


def print_timings(original: Path, rewritten: Path, feed: Feed, threads: int, rounds: int) -> None:
    print(f"Timing {rounds} rounds, after a first run of each", flush=True)
    rows = {
        "original": (original, False),
        "rewritten": (rewritten, False),
        "with our kernels": (rewritten, True),
    }
    try:
        timings = time_in_turns(list(rows.values()), feed, threads, rounds)
    except BrokenExecutor as error:
        raise ModelError("a timed process was ended, probably for lack of memory") from error
    first = timings[0]
    for label, timing in zip(rows, timings, strict=True):
        if isinstance(timing, str):
            print(f"{label:<17} does not run: {timing}")
            continue
        text = f"{label:<17}{timing.seconds * 1e3:>11,.1f} ms{timing.peak_bytes / 2**20:>8,.0f} MiB"
        if isinstance(first, Timing) and timing is not first:
            text += f"   {first.seconds / timing.seconds:.2f}x as fast,"
            text += f" in {timing.peak_bytes / first.peak_bytes:.0%} of the memory"
        print(text)
    if not all(isinstance(timing, Timing) for timing in timings[1:]):
        raise ModelError(f"{rewritten} was written, but could not be timed")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # It warns of the faults in a model that we then refuse in one line.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        feed = _rewrite_file(arguments)
        if arguments.time:
            print_timings(
                arguments.input, arguments.output, feed, arguments.threads, arguments.rounds
            )
    except ModelError as error:
        print(f"deformkit-onnx: {error}", file=sys.stderr)
        return 1
    return 0
