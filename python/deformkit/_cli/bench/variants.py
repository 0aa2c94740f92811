"""The runs that a case gets: the plain one, and those that the targets compare it with."""

from dataclasses import replace

import torch

from deformkit._cli.bench.case import OURS, Case, Settings
from deformkit._cli.bench.catalogue import DEFAULT_GROUPS
from deformkit._cli.bench.conv import DENSE, ConvCase
from deformkit._cli.bench.measure import Variant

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


def plain(case: Case, settings: Settings, *, peers: bool, weighed: bool) -> Variant:
    names = tuple(
        contestant.name
        for contestant in case.contestants()
        if (peers or not contestant.is_peer) and contestant.can_run(settings)
    )
    return Variant("", case, settings, names, weighed=weighed)


def for_targets(case: Case, settings: Settings, *, quick: bool) -> list[Variant]:
    if case.group == "large":
        crowded = replace(settings, threads=64)
        return [
            Variant("", case, settings, (OURS,), timed=False, weighed=True),
            Variant(MANY_THREADS, case, crowded, (OURS,), timed=False, weighed=True),
        ]
    in_full = not quick and case.group in DEFAULT_GROUPS
    peers = in_full or (not quick and case.group in ("per-channel", "small-maps"))
    variants = [plain(case, settings, peers=peers, weighed=in_full)]
    if case.name == "one-query":
        variants.append(Variant(BFLOAT16, case, replace(settings, dtype="bfloat16"), (OURS,)))
    if case.group in REAL_GROUPS:
        variants += [
            Variant(CHANNELS_LAST, case, replace(settings, channels_last=True), (OURS,)),
            Variant(BFLOAT16, case, replace(settings, dtype="bfloat16"), (OURS,)),
            Variant(ONE_THREAD, case, replace(settings, threads=1), (OURS, DENSE)),
        ]
    if case.group in ("one", "many") and "avx2" in torch.ops.deformkit._cpu_isas():
        variants.append(Variant(AVX2, case, replace(settings, avx2_only=True), (OURS, DENSE)))
    if isinstance(case, ConvCase) and case.name in SCALED_LAYERS:
        height, width = case.size
        variants += [
            Variant(MORE_IMAGES, replace(case, batch=10 * case.batch), settings, (OURS,)),
            Variant(MORE_PIXELS, replace(case, size=(5 * height, 2 * width)), settings, (OURS,)),
        ]
    return variants
