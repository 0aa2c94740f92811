"""The scratch that the CPU library keeps from one call to the next."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import deformkit
from deformkit._torch_version import HAS_STABLE_ABI
from support import run_python

kept = pytest.mark.skipif(sys.platform != "linux" or not HAS_STABLE_ABI, reason="none is kept")

# One output pixel, so that a call's only large memory is its staged image.
CALL = """
    import ctypes, re, resource, torch, deformkit

    def call(mebibytes):
        image = torch.ones(()).expand(1, 64, mebibytes * 4, 1024)
        weight = torch.ones(1, 64, 1, 1)
        assert deformkit.deform_conv2d(image, torch.zeros(1, 2, 1, 1), weight, stride=4096) == 64
"""


@kept
def test_a_second_call_touches_no_fresh_pages():
    code = """
    PR_SET_THP_DISABLE = 41  # With huge pages there would be few faults to count.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for mebibytes in 48, 48, 40:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call(mebibytes)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    first, *later = map(int, run_python(CALL + code).split())
    assert max(later) < first / 10


@kept
def test_one_buffer_is_kept_and_never_a_huge_one():
    code = """
    for mebibytes in 1, 40, 80, 120, 300:
        call(mebibytes)
        print(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    start, *later = (int(kibibytes) / 1024 for kibibytes in run_python(CALL + code).split())
    assert [size - start for size in later] == pytest.approx([40, 80, 120, 0], abs=12)


def test_threads_with_scratch_of_different_sizes_get_their_own_results():
    def agrees(seed):
        generator = torch.Generator().manual_seed(seed)
        image = torch.randn(1, 16, 80 * (1 + seed % 3), 1024, generator=generator)
        weight = torch.randn(2, 16, 1, 1, generator=generator)
        expected = F.conv2d(image.double(), weight.double(), stride=4)
        offset = torch.zeros(1, 2, *expected.shape[2:])
        found = deformkit.deform_conv2d(image, offset, weight, stride=4)
        return torch.allclose(found.double(), expected, atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(16)))
