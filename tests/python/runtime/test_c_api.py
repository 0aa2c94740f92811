"""What is particular to calling the C API from Python: kept plans, and borrowed threads."""

import ctypes.util
import sys

import pytest
import torch

from benchmarks.portable_path import force_portable
from compat_support import our_operators
from conv_cases import small_call
from deformkit._runtime.operator import OPERATORS
from deformkit._torch_version import FEATURES
from older_torch import FIRST_RELEASES
from support import assert_near, run_python

# On any PyTorch, as the binding does not load.
THROUGH_THE_C_API = """
    import torch

    def refuse(path, load=torch.ops.load_library):
        if "libdeformkit_cpu" in path:
            raise OSError("a planted failure")
        load(path)

    torch.ops.load_library = refuse
    import deformkit
    from conv_cases import make_call, small_call
"""


def test_the_manual_lists_what_an_older_pytorch_is_refused():
    assert FEATURES.items() <= FIRST_RELEASES.items()


def test_a_kept_plan_serves_only_its_own_kind_of_call_and_few_are_kept():
    run_python(f"""{THROUGH_THE_C_API}
    import pytest
    from deformkit._runtime.c_api import kernels
    from deformkit._runtime.registration import _c_api_kernels
    from gather_reference import reference_attention
    from support import assert_near

    kernels._KEPT_SIZES, kernels._KEPT_ALIKE = 3, 2
    for dtype in (torch.float32, torch.float64) * 2:
        for layout in (torch.contiguous_format, torch.channels_last):
            for _ in range(2):
                call = small_call(2, dtype=dtype)
                input = call.tensors["input"]
                call.tensors["input"] = torch.randn_like(input).contiguous(memory_format=layout)
                call.check()
    forward, backward = _c_api_kernels._plans.values()
    assert len(forward) == len(backward) in (2, 3)  # A list is cut before a new plan joins it.
    small_call(1).check()
    assert len(_c_api_kernels._plans) == 3

    # The same tensor, with other levels in it.
    shapes = torch.tensor([[2, 6]])
    tensors = [torch.rand(1, 12, 1, 4), torch.rand(1, 3, 1, 1, 2, 2), torch.rand(1, 3, 1, 1, 2)]
    value, locations, weights = tensors
    for size in [(2, 6), (3, 4)]:
        shapes[0] = torch.tensor(size)
        found = deformkit.multi_scale_deform_attn(value, shapes, locations, weights)
        options = dict(spatial_shapes=[size], edge_gradient=True)
        assert_near(found, reference_attention(tensors, found, options)[0])

    value.untyped_storage().resize_(0)
    with pytest.raises(deformkit.ArgumentError, match="value reaches element"):
        deformkit.multi_scale_deform_attn(value, shapes, locations, weights)
    """)


def test_threads_with_like_and_unlike_calls_share_no_plan_and_no_scratch():
    run_python(f"""{THROUGH_THE_C_API}
    from concurrent.futures import ThreadPoolExecutor

    make_call(batch=0).run()  # The first scratch that is kept has no bytes.
    calls = [make_call(channels=16, size=(side, side)) for side in (12, 12, 12, 20)]
    for call in calls:
        call.tensors["input"] = torch.randn_like(call.tensors["input"])

    def repeat(call):
        first = call.run()
        for _ in range(20):
            torch.testing.assert_close(call.run(), first, rtol=0, atol=0)
        return first

    for call, results in zip(calls, ThreadPoolExecutor(4).map(repeat, calls)):
        call.check(results)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("is_preloaded", [False, True])
def test_the_kernels_run_on_pytorchs_threads(is_preloaded, monkeypatch):
    if is_preloaded:
        monkeypatch.setenv("LD_PRELOAD", ctypes.util.find_library("gomp"))
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    run_python(f"""{THROUGH_THE_C_API}
    from pathlib import Path

    def wake_ups():
        statuses = (task / "status" for task in Path("/proc/self/task").iterdir())
        return {{status: status.read_text().partition("voluntary")[2] for status in statuses}}

    call = make_call(channels=32, out_channels=32, size=(64, 64))
    torch.set_num_threads(3)
    alone = wake_ups()
    torch.ones(1 << 20).sum()
    before = wake_ups()
    for _ in range(3):
        call.function(*call.tensors.values())
    after, pool = wake_ups(), before.keys() - alone.keys()
    assert after.keys() == before.keys()
    assert pool and all(after[thread] != before[thread] for thread in pool)
    """)


def zero_tensor(weight):
    """It has no memory, and this slice's address is not even null."""
    return torch._efficientzerotensor((len(weight) + 1, *weight.shape[1:]))[1:]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (torch.clone, 1),
        (torch._neg_view, -1),
        (zero_tensor, 0),
        (lambda weight: weight.mT.contiguous().mT, 1),
    ],
)
def test_a_repeated_call_still_notices_what_only_the_dispatcher_would(change, factor, mode):
    call = small_call(2, bias=False)
    input, offset, weight, _, mask = call.tensors.values()
    expected = call.reference()["output"]
    with mode():
        for _ in range(2):
            for _ in range(3):
                assert_near(call.function(input, offset, weight, None, mask), expected)
            found = call.function(input, offset, change(weight), None, mask)
            assert_near(found, factor * expected)
            assert found.is_inference() == (mode is torch.inference_mode)


def test_a_repeated_call_is_still_seen_by_modes_the_profiler_and_the_portable_path(monkeypatch):
    call = small_call(2)

    def run():
        return call.function(*call.tensors.values())

    for _ in range(3):
        run()
    with torch.profiler.profile() as profile:
        run()
    assert "deformkit::deform_conv2d" in {event.name for event in profile.events()}
    assert our_operators(run) == ["deform_conv2d"]
    run()
    monkeypatch.setattr(OPERATORS["deform_conv2d"], "portable", lambda *_: torch.tensor(7.0))
    with force_portable():
        assert (run() == 7).all()
