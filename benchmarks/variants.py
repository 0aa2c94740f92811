"""The runs that a case gets: the plain one, and those that the targets compare it with."""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import contestants
from benchmarks.measure import Variant
from benchmarks.runner import Setup
from deformkit._cli.bench.cases import Case, ConvCase
from deformkit._cli.bench.catalogue import DEFAULT_GROUPS

CHANNELS_LAST = "channels-last"
ONE_THREAD = "1 thread"
MANY_THREADS = "64 threads"
AVX2 = "AVX2"
BFLOAT16 = "bf16"
MORE_IMAGES = "10x batch"
MORE_PIXELS = "10x pixels"

REAL_GROUPS = ("one", "many", "grouped")
# One layer of each class: ten times the work on them all would take many minutes.
SCALED_LAYERS = ("r50-c3", "edvr", "resnext")


def has_bfloat16_dot_product() -> bool:
    """One that the kernels use."""
    listing = Path("/proc/cpuinfo")
    words = listing.read_text().split() if listing.exists() else []
    return "avx512_bf16" in words and "GenuineIntel" not in words


def has_avx512() -> bool:
    return "avx512" in torch.ops.deformkit._cpu_isas()


def plain(case: Case, setup: Setup, *, peers: bool, weighed: bool) -> Variant:
    rivals = contestants.installed_peers(case, setup) if peers else []
    everyone = (contestants.ours(case), contestants.yardstick(case), *rivals)
    return Variant("", case, setup, everyone, weighed=weighed)


def for_targets(case: Case, setup: Setup, *, quick: bool) -> list[Variant]:
    ours = (contestants.ours(case),)
    both = (*ours, contestants.yardstick(case))
    if case.group == "large":
        return [
            Variant("", case, setup, ours, timed=False, weighed=True),
            Variant(
                MANY_THREADS, case, replace(setup, threads=64), ours, timed=False, weighed=True
            ),
        ]
    in_full = not quick and case.group in (*DEFAULT_GROUPS, "whole-layers")
    peers = in_full or (not quick and case.group in ("per-channel", "small-maps"))
    variants = [plain(case, setup, peers=peers, weighed=in_full)]
    in_bfloat16 = replace(setup, dtype="bfloat16")
    if case.name == "one-query":
        variants.append(Variant(BFLOAT16, case, in_bfloat16, ours))
    if case.group in REAL_GROUPS:
        variants += [
            Variant(CHANNELS_LAST, case, replace(setup, channels_last=True), both),
            # Without the instruction, the dense layer is too slow to be a yardstick.
            Variant(BFLOAT16, case, in_bfloat16, both if has_bfloat16_dot_product() else ours),
            Variant(ONE_THREAD, case, replace(setup, threads=1), both),
        ]
        if has_avx512():
            variants.append(Variant(AVX2, case, replace(setup, avx2_only=True), ours))
    if isinstance(case, ConvCase) and case.name in SCALED_LAYERS:
        height, width = case.size
        variants += [
            Variant(MORE_IMAGES, replace(case, batch=10 * case.batch), setup, ours),
            Variant(MORE_PIXELS, replace(case, size=(5 * height, 2 * width)), setup, ours),
        ]
    return variants
