"""Who can take part in a case."""

import importlib.machinery
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import grid_sample, peers
from benchmarks.layers import EncoderLayerCase
from deformkit._cli.bench.cases import (
    AggregateCase,
    AttentionCase,
    Call,
    Case,
    ConvCase,
    Settings,
    Tensors,
)
from deformkit._cli.bench.timer import FORWARD, PASSES

OURS, DENSE, PROJECTIONS, GRID_SAMPLE = "deformkit", "dense", "projections", "grid_sample"
TORCHVISION, ONNX_RUNTIME = "torchvision", "onnxruntime"


@dataclass(frozen=True)
class Contestant:
    """One library's way to compute a case."""

    name: str
    # Takes the case and its tensors, and returns the call that gets timed.
    prepare: Callable[[Any, Tensors], Call]
    # A peer needs these modules. It runs in a process of its own, where it is free to crash.
    modules: tuple[str, ...] = ()
    # Slow imports that start no thread, so that processes can be forked after them.
    preloads: tuple[str, ...] = ()
    # False for a yardstick that computes something else, as a dense convolution does.
    same_results: bool = True
    passes: tuple[str, ...] = PASSES

    @property
    def is_peer(self) -> bool:
        return bool(self.modules)


_TORCHVISION = Contestant(TORCHVISION, ConvCase.torchvision, ("torchvision",), ("torchvision",))
# mmcv-lite has the package, and no kernels.
_MMCV = Contestant("mmcv", peers.mmcv, ("mmcv._ext",), ("mmcv.ops",))
_RUNTIMES = (
    Contestant(ONNX_RUNTIME, peers.onnx_runtime, ("onnxruntime", "onnx"), passes=(FORWARD,)),
    Contestant("openvino", peers.openvino, ("openvino",), passes=(FORWARD,)),
)


def is_installed(module: str) -> bool:
    """Takes "package" or "package.module", and imports neither: a peer's import may crash."""
    package, _, inner = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec and inner:
        folders = spec.submodule_search_locations or []
        spec = importlib.machinery.PathFinder.find_spec(module, folders)
    return spec is not None


def ours(case: Case) -> Contestant:
    return Contestant(OURS, type(case).ours)


def yardstick(case: Case) -> Contestant:
    if isinstance(case, EncoderLayerCase):
        prepare = EncoderLayerCase.projections
        return Contestant(PROJECTIONS, prepare, same_results=False, passes=(FORWARD,))
    if isinstance(case, AttentionCase):
        return Contestant(GRID_SAMPLE, grid_sample.attend)
    if isinstance(case, AggregateCase):
        return Contestant(GRID_SAMPLE, grid_sample.aggregate)
    return Contestant(DENSE, ConvCase.dense, same_results=False)


def installed_peers(case: Case, settings: Settings) -> list[Contestant]:
    if not (isinstance(case, ConvCase) and case.rank == 2):
        return []
    able = [_TORCHVISION]
    if (settings.device, settings.dtype, settings.channels_last) == ("cpu", "float32", False):
        able += _RUNTIMES
    if settings.dtype != "bfloat16" and not settings.channels_last:
        able.append(_MMCV)
    return [peer for peer in able if all(map(is_installed, peer.modules))]
