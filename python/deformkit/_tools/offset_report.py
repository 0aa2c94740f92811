"""Watches one forward pass, and sums up the offsets of each deformable layer in it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deformkit._gather.portable import tap_anchors, window_origins
from deformkit._runtime.checks import fail
from deformkit._runtime.geometry import Geometry
from deformkit._runtime.internals import TorchDispatchMode, is_scripted
from deformkit._runtime.portable import locate, widened
from deformkit._tools.points import positions
from deformkit._torch_version import compiler_bypassed


class LayerOffsets(NamedTuple):
    """One call of a deformable operator. Lengths are in its input's pixels."""

    name: str
    mean_length: float
    max_length: float
    outside_share: float
    non_finite: int


class OffsetReport(list[LayerOffsets]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No deformable layer ran."
        names = [entry.name or "(model)" for entry in self]
        width = max(map(len, ["layer", *names]))
        rows = [
            f"{name:{width}}  {mean:8.3g}  {largest:8.3g}  {outside:7.1%}  {non_finite:10}"
            for name, (_, mean, largest, outside, non_finite) in zip(names, self, strict=True)
        ]
        header = f"{'layer':{width}}      mean       max  outside  non-finite"
        return "\n".join(["Offsets, in pixels", header, *rows])


class _Samples(NamedTuple):
    """One image's. Each has the spatial axes last, in tensor order."""

    shifts: Tensor
    points: Tensor
    input_size: Sequence[int] | Tensor


def _conv_samples(
    input: Tensor, offset: Tensor, weight: Tensor, _bias: Any, _mask: Any, *options: Any
) -> Iterator[_Samples]:
    kernel = weight.shape[2:]
    for image in offset.split(1):
        shifts = widened(image).unflatten(1, (-1, len(kernel))).movedim(2, -1)
        yield _Samples(shifts, positions(image, (kernel, *options[:3])), input.shape[2:])


def _torchvision_samples(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Any, bias: Any, *options: int
) -> Iterator[_Samples]:
    return _conv_samples(input, offset, weight, bias, mask, options[:2], options[2:4], options[4:6])


def _aggregate_samples(
    input: Tensor, offset: Tensor, _mask: Any, *options: Any
) -> Iterator[_Samples]:
    geometry = Geometry(input.shape[1:3], *options[:4])
    scale, remove_center = options[5:7]
    whole, fraction = map(torch.tensor, tap_anchors(geometry, scale, remove_center))
    origins = window_origins(geometry, whole.device)
    grid = (origins[:, None, None] + whole + fraction).to(offset.device)
    for image in offset:
        shifts = scale * widened(image).reshape(len(origins), -1, len(whole), 2).flip(-1)
        yield _Samples(shifts, grid + shifts, geometry.input)


def _attention_samples(
    _value: Any, locations: Tensor, _weights: Any, shapes: Tensor | None, sizes: list[int], _: bool
) -> Iterator[_Samples]:
    levels = (torch.tensor(sizes) if shapes is None else shapes).to(locations.device)
    levels = levels.reshape(-1, 1, 2)
    for image in locations:
        points = widened(image).flip(-1) * levels - 0.5
        # The operator never sees the reference points. A query's samples spread around its own.
        centres = points.where(points.isfinite(), torch.nan).nanmean((1, 3), keepdim=True)
        yield _Samples(points - centres, points, levels)


_SAMPLERS: dict[str, Callable[..., Iterator[_Samples]]] = {
    **{f"deformkit::deform_conv{rank}d": _conv_samples for rank in (1, 2, 3)},
    "deformkit::deform_aggregate2d": _aggregate_samples,
    "deformkit::multi_scale_deform_attn": _attention_samples,
    "torchvision::deform_conv2d": _torchvision_samples,
}


def _summary(name: str, images: Iterator[_Samples]) -> LayerOffsets:
    samples = finite_samples = outside = non_finite = 0
    total = largest = 0.0
    for shifts, points, input_size in images:
        finite = shifts.isfinite()
        # In float64, as the square of a runaway offset overflows float32.
        lengths = shifts[finite.all(-1)].cpu().double().norm(dim=-1)
        size = torch.as_tensor(input_size, device=points.device)
        # A sample at exactly -1 touches no pixel, and a NaN is counted apart.
        is_inside = locate(size, 0, points, edge_gradient=False)[2]
        beyond = ~(is_inside | points.isnan()).all(-1)
        samples += beyond.numel()
        finite_samples += lengths.numel()
        outside += int(beyond.sum())
        non_finite += int((~finite).sum())
        total += float(lengths.sum())
        largest = max(largest, float(lengths.max()) if lengths.numel() else 0.0)
    if not finite_samples:
        total = largest = float("nan")
    mean = total / max(finite_samples, 1)
    return LayerOffsets(name, mean, largest, outside / max(samples, 1), non_finite)


class _Watcher(TorchDispatchMode):
    """Sees the operators themselves, so it does not matter which class or function calls them."""

    def __init__(self) -> None:
        super().__init__()
        self.report = OffsetReport()
        self.running_modules = [""]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if sampler := _SAMPLERS.get(op.name()):
            self.report.append(_summary(self.running_modules[-1], sampler(*args)))
        return result

    def enter(self, name: str, *_: Any) -> None:
        self.running_modules.append(name)

    def leave(self, *_: Any) -> None:
        self.running_modules.pop()


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    """Batch norm updates its buffers and dropout draws random numbers: they get copies."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        with torch.random.fork_rng(list(gpus)):
            yield


def offset_report(model: nn.Module, *inputs: Any) -> OffsetReport:
    """Runs `model(*inputs)` and describes the offsets of every deformable call in it.

    The model runs in its present mode, without gradients and uncompiled. Its buffers and the
    random number generators are left as they were.

    Returns:
        A list that prints as a table, with an entry for each call, in order. Each has
        `name`, of the innermost module that was running; `mean_length` and `max_length` of the
        finite offsets, in pixels; `outside_share`, the fraction of samples that touch no pixel;
        and `non_finite`, the number of offset values that are NaN or infinite. Attention has
        locations in place of offsets, so its lengths are distances from the mean location of the
        query on that level.

    Raises:
        ArgumentError: if `model` is no module.

    Examples:
        >>> model = nn.Sequential(PackedDeformConv2d(4, 6, 3))
        >>> (entry,) = offset_report(model, torch.randn(1, 4, 8, 8))
        >>> entry.name, entry.max_length, entry.outside_share
        ('0', 0.0, 0.0)
    """
    if not isinstance(model, nn.Module):
        fail("offset_report", f"model must be an nn.Module but is a {type(model).__name__}.")
    watcher = _Watcher()
    with contextlib.ExitStack() as hooks, _state_kept(model), torch.no_grad():
        for name, module in model.named_modules():
            # A scripted module takes no hooks, so its calls go by the name of its parent.
            if not is_scripted(module):
                enter = functools.partial(watcher.enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        # A compiled graph would hide its modules and operators, or refuse the hooks.
        with compiler_bypassed(), watcher:
            model(*inputs)
    return watcher.report
