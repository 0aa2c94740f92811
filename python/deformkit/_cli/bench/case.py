"""What the benchmark needs to know about an operator. A new operator subclasses `Case`."""

import importlib.machinery
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

OURS = "deformkit"
FORWARD = "forward"
TRAINING = "forward+backward"
PASSES = (FORWARD, TRAINING)

Tensors = dict[str, Tensor]
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Settings:
    """How a case is run."""

    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 2
    channels_last: bool = False
    avx2_only: bool = False
    # The rest are for a GPU. TF32 is on for every contestant, or for none.
    tf32: bool = False
    # A route that our convolution must take wherever it can. If empty, the planner chooses.
    route: str = ""
    # Replays a CUDA graph of the pass, which leaves out the host's time.
    graph: bool = False

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


def is_installed(module: str) -> bool:
    """Takes "package" or "package.module", and imports neither: a peer's import may crash."""
    package, _, inner = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec and inner:
        spec = importlib.machinery.PathFinder.find_spec(
            module, spec.submodule_search_locations or []
        )
    return spec is not None


@dataclass(frozen=True)
class Contestant:
    """One library's way to compute a case."""

    name: str
    # Takes the case, its tensors and the settings. The call it returns is what gets timed.
    prepare: Callable[..., Call]
    # A peer needs these modules. It runs in a process of its own, where it is free to crash.
    modules: tuple[str, ...] = ()
    # Slow imports that start no thread, so that processes can be forked after them.
    preloads: tuple[str, ...] = ()
    # False for a yardstick that computes something else, as a dense convolution does.
    same_results: bool = True
    passes: tuple[str, ...] = PASSES
    supports: Callable[[Settings], bool] = lambda settings: True

    @property
    def is_peer(self) -> bool:
        return bool(self.modules)

    def can_run(self, settings: Settings) -> bool:
        return self.supports(settings) and all(map(is_installed, self.modules))


@dataclass(frozen=True)
class Case(ABC):
    """One operator at one size. Cases travel between processes, so they hold no tensors."""

    name: str
    # The class of layers that it belongs to. Each class gets a table of its own.
    group: str
    batch: int

    @abstractmethod
    def describe(self) -> str:
        """The sizes, in a few characters."""

    @abstractmethod
    def contestants(self) -> Sequence[Contestant]:
        """Ours (named `OURS`), then the yardstick, then any peers."""

    @abstractmethod
    def draw(self, settings: Settings, seeded: torch.Generator) -> Tensors:
        """The arguments, on the default device. Each floating-point one gets a gradient."""

    def tensors(self, settings: Settings) -> Tensors:
        """The same in every process. A GPU draws its own, which is far quicker than a copy."""
        with torch.device(settings.device):
            return self.draw(settings, torch.Generator(settings.device).manual_seed(0))

    @abstractmethod
    def miniature(self) -> "Case":
        """A case that takes no time or memory, to load a library's code with."""

    def planned_scratch(self, tensors: Tensors) -> tuple[int, int] | None:
        """The bytes of scratch that our CPU kernels ask for, forward and backward, if they say."""
        return None


def per_image(batch: int, make: Callable[[int], Tensor]) -> Tensor:
    """`make(n)` gives n images. Two are made and repeated: gigabytes of noise take seconds."""
    images = make(min(batch, 2))
    return images if batch <= 2 else images[torch.arange(batch) % 2]
