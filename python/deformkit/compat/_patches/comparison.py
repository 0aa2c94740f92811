"""Runs a project's function beside ours, both passes, on examples that reach past every border."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.cuda import has_working_kernels
from deformkit._runtime.internals import (
    autocast_disabled,
    autograd_restored,
    dispatch_modes_disabled,
    torch_func_disabled,
    tracer_paused,
)
from deformkit.compat._patches.forms.form import Form, irregular
from deformkit.compat._patches.switches import Choice, Function
from deformkit.compat._precision import is_float_tensor


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """It works in whatever state the program has put PyTorch in, and leaves that as it is."""
    with (
        dispatch_modes_disabled(),
        tracer_paused(),
        torch_func_disabled(),
        autocast_disabled(),
        autograd_restored(),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.random.fork_rng([]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if is_float_tensor(values) else []


def _mapped(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    if isinstance(values, (list, tuple)):
        return [_mapped(change, value) for value in values]
    return change(values) if isinstance(values, Tensor) else values


def _are_close(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    def is_close(theirs: Tensor, ours: Tensor) -> bool:
        # A GPU may round the factors of a matrix product to TF32.
        tolerance = (3e-3 if ours.is_cuda else 1e-4) * ours.abs().max().item()
        is_alike = (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        return is_alike and torch.allclose(theirs, ours, 0, tolerance)

    return len(found) == len(expected) and all(map(is_close, found, expected))


class _SeemsOnGpu(Tensor):
    """Passes the test by which some autograd functions refuse the CPU. Our kernels serve it."""

    is_cuda = True


def _both_passes(function: Function, example: Sequence[Any], kind: type[Tensor]) -> list[Tensor]:
    def leaf(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.clone().as_subclass(kind).requires_grad_()

    arguments = _mapped(leaf, example)
    output, leaves = function(*arguments), _tensors(arguments)
    upstream = irregular(*output.shape).as_subclass(kind)
    gradients = torch.autograd.grad(output, leaves, upstream, materialize_grads=True)
    return [tensor.detach().as_subclass(Tensor) for tensor in (output, *gradients)]


def _count_for(ours: Function, theirs: Function) -> int | None:
    """How many parameters theirs has, if ours can take them by position and with their meaning."""
    found, expected = (list(inspect.signature(f).parameters.values()) for f in (theirs, ours))
    is_alike = all(
        their.kind is their.POSITIONAL_OR_KEYWORD
        and (our.default is our.empty or their.name == our.name)
        for their, our in zip(found, expected, strict=False)
    )
    is_enough = all(our.default is not our.empty for our in expected[len(found) :])
    return len(found) if is_alike and is_enough and len(found) <= len(expected) else None


def agrees(member: Any, form: Form) -> bool:
    """For a plain-PyTorch function or an autograd function, on the CPU."""
    is_class = isinstance(member, type)
    count = _count_for(form.ours, member.forward.__get__(member) if is_class else member)
    kind = _SeemsOnGpu if is_class and form.is_gpu_only else Tensor
    with _undisturbed():
        try:
            examples = [example[:count] for example in form.examples() if count]
            return bool(examples) and all(
                _are_close(
                    _both_passes(member.apply if is_class else member, example, kind),
                    _both_passes(form.ours, example, Tensor),
                )
                for example in examples
            )
        except Exception:
            return False


def _effects(kernel: Function, example: Sequence[Any], device: torch.device) -> list[Tensor]:
    """What a kernel returns, and what it leaves in its arguments. Empty ones are its scratch."""
    arguments = _mapped(lambda tensor: tensor.to(device, copy=True).contiguous(), example)
    watched = [tensor for tensor in _tensors(arguments) if tensor.numel()]
    with torch.no_grad():
        return [*_tensors(kernel(*arguments)), *watched]


class Extension:
    """Compiled kernels that belong together. They are compared on each device where they run."""

    def __init__(
        self, kernels: Mapping[str, tuple[Function, Form]], warn: Callable[[str], None]
    ) -> None:
        self._kernels, self._warn = kernels, warn
        self._choices: dict[torch.device, Choice] = {}

    def choose(self, device: torch.device) -> Choice:
        if device not in self._choices:
            self._choices[device] = self._compare(device)
        # A fork that has changed its kernels for one device means the change on all of them.
        if "theirs" in self._choices.values():
            return "theirs"
        return self._choices[device]

    def _compare(self, device: torch.device) -> Choice:
        # Some of these kernels never ask where a tensor is, and would take any memory for theirs.
        is_for_cuda = any("cuda" in name for name in self._kernels)
        if device.type in ("meta", "mps") or (is_for_cuda and device.type != "cuda"):
            return "ours"
        if not has_working_kernels(device):
            return "theirs first"
        with _undisturbed():
            verdicts = {name: _agrees(*pair, device) for name, pair in self._kernels.items()}
        if changed := [name for name, verdict in verdicts.items() if verdict is False]:
            self._warn(f"on {device}, {changed[0]} is not the kernel that deformkit knows")
            return "theirs"
        return "ours" if all(verdicts.values()) else "theirs first"


def _agrees(kernel: Function, form: Form, device: torch.device) -> bool | None:
    """None if it fails on this device. Of the examples, it need take only one way of calling."""
    verdicts: list[bool | None] = []
    for example in form.examples():
        try:
            found = _effects(kernel, example, device)
        except TypeError:
            continue
        except Exception:
            verdicts.append(None)
        else:
            verdicts.append(_are_close(found, _effects(form.ours, example, device)))
    if not verdicts or False in verdicts:
        return False
    return None if None in verdicts else True
