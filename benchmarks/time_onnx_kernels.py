"""Times a DeformConv node in ONNX Runtime, with its own kernel and with deformkit-onnx's, in turns.

It exits with status 1 if ours is the slower on any layer. Run `make install-onnx` first.
"""

import argparse
import statistics
import sys
import time

import deformkit_onnx
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from deformkit._cli.bench.cases import ConvCase, Settings
from deformkit._cli.bench.catalogue import CASES, DEFAULT_GROUPS

GROUPS = (*DEFAULT_GROUPS, "per-channel", "thin", "small-maps")
LEAST_ROUNDS, LEAST_SECONDS = 3, 0.3


def one_node(case: ConvCase, arrays: dict[str, np.ndarray]) -> bytes:
    names, constants = ["input", "weight", "offset", "bias", "mask"], ("weight", "bias")
    node = helper.make_node(
        "DeformConv",
        names,
        ["output"],
        strides=[case.stride] * 2,
        pads=[case.padding] * 4,
        dilations=[case.dilation] * 2,
        group=case.groups,
        offset_group=case.offset_groups,
    )
    graph = helper.make_graph(
        [node],
        case.name,
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, arrays[name].shape)
            for name in names
            if name not in constants
        ],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(arrays[name], name) for name in constants],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return bytes(model.SerializeToString())


def median_seconds(case: ConvCase, threads: int) -> list[float]:
    """Of their kernel, then of ours."""
    arrays = {name: tensor.numpy() for name, tensor in case.tensors(Settings()).items()}
    model, sessions = one_node(case, arrays), []
    for is_ours in (False, True):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if is_ours:
            deformkit_onnx.register(options)
        sessions.append(onnxruntime.InferenceSession(model, options))
    feed = {name: arrays[name] for name in ("input", "offset", "mask")}
    theirs, ours = (session.run(None, feed)[0] for session in sessions)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    seconds: list[list[float]] = [[], []]
    while len(seconds[0]) < LEAST_ROUNDS or sum(map(sum, seconds)) < LEAST_SECONDS:
        for session, times in zip(sessions, seconds, strict=True):
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these layers")
    parser.add_argument("--threads", type=int, default=0, help="default: all cores")
    return parser


def main() -> int:
    arguments, ratios = make_parser().parse_args(), []
    for case in CASES:
        is_wanted = case.name in arguments.names if arguments.names else case.group in GROUPS
        if is_wanted and isinstance(case, ConvCase) and case.rank == 2:
            theirs, ours = median_seconds(case, arguments.threads)
            ratios.append(theirs / ours)
            print(
                f"{case.name:<14}{1e3 * theirs:>10.3f} ms{1e3 * ours:>10.3f} ms{ratios[-1]:>7.2f}x"
            )
    mean = statistics.geometric_mean(ratios)
    print(f"Ours is {mean:.2f}x as fast, and {min(ratios):.2f}x at least.")
    return int(min(ratios) < 1)


if __name__ == "__main__":
    sys.exit(main())
