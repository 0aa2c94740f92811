"""Thread counts, repeatability and concurrent callers on the CPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from conv_cases import LAYER_KINDS, make_call

# Large enough to be split among threads, each in another way.
LAYERS = {
    **{name: {**layer, "size": (37, 41)} for name, layer in LAYER_KINDS.items()},
    "many small maps": {"batch": 33, "channels": 24, "out_channels": 24, "size": (5, 5)},
    "one small map": {"batch": 1, "channels": 136, "out_channels": 200, "size": (4, 5)},
    "far samples": {"batch": 1, "channels": 16, "size": (70, 50), "spread": 25.0},
    "1d": {"channels": 32, "size": (1500,)},
    "3d": {"batch": 1, "channels": 8, "size": (9, 10, 11)},
}


@pytest.fixture(autouse=True)
def cpu_only(device):
    if device.type != "cpu":
        pytest.skip("CPU threads do not run this device's kernels")


@functools.cache
def case(layer):
    call = make_call(**LAYERS[layer])
    return call, call.reference()


def same_bits(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("layer", LAYERS)
def test_right_and_repeatable_at_any_thread_count(native, set_threads, layer):
    call, expected = case(layer)
    for threads in (1, 2, 7, 64):
        set_threads(threads)
        first, *repeats = (call.run() for _ in range(3))
        set_threads(1)
        call.check(first, expected)
        assert all(same_bits(first, repeat) for repeat in repeats), threads


def test_concurrent_python_threads(native):
    def run(layer):
        torch.set_num_threads(threads)
        return case(layer)[0].run()

    threads = torch.get_num_threads()
    alone = {layer: run(layer) for layer in LAYERS}
    jobs = list(LAYERS) * 3
    with ThreadPoolExecutor(6) as pool:
        for layer, found in zip(jobs, pool.map(run, jobs), strict=True):
            assert same_bits(found, alone[layer]), layer
