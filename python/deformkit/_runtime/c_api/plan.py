"""A checked and planned call, which then runs on any tensors of the same sizes and strides."""

import math
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p, pointer
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.c_api import header
from deformkit._runtime.checks import check_reach, shape_text
from deformkit._runtime.layout import Layout
from deformkit._runtime.operator import Operator

# CPU scratch of up to this size serves the next call too, which would else wait for fresh pages.
_KEPT_BYTES = 32 << 20
# At most one (size, address, tensor). A run takes it out.
_kept_scratch: list[tuple[int, int, Any]] = []
_SCRATCH_ADVICE = (
    ". Scratch grows with one image and with the weight, not with the batch: use a smaller input, "
    "or free other memory."
)


def family_and_options(name: str, options: Sequence[Any]) -> tuple[str, Any]:
    if name == "multi_scale_deform_attn":
        shapes, sizes, edge_gradient = options
        if shapes is not None and not shapes.is_cpu:
            return "attention", header.AttentionOptions(None, len(shapes), edge_gradient)
        sizes = sizes or shapes.flatten().tolist()
        levels = len(sizes) // 2
        return "attention", header.AttentionOptions(header.integers(sizes), levels, edge_gradient)
    if name == "deform_aggregate2d":
        kernel, stride, padding, dilation, *scalars = options
        axes = map(tuple, (kernel, stride, padding[:2], padding[2:], dilation))
        return "aggregate", header.AggregateOptions(*axes, *scalars)
    stride, padding, dilation, edge_gradient = options
    rank = len(stride)
    axes = map(tuple, (stride, padding[:rank], padding[rank:], dilation))
    return "conv", header.ConvOptions(rank, edge_gradient, *axes)


def pointers(views: Sequence[Any]) -> Any:
    return header.Tensors(*(view and pointer(view) for view in views))


def _make_large(library: header.Library, make: Any, size: int, failure: str) -> Tensor:
    try:
        tensor: Tensor = make()
    except RuntimeError as error:
        raise RuntimeError(failure) from error
    library.deformkit_prefer_large_pages(c_void_p(tensor.data_ptr()), c_size_t(size))
    return tensor


class Plan:
    """One pass. It holds the addresses of its present run, so it serves one thread at a time."""

    def __init__(
        self,
        library: header.Library,
        operator: Operator,
        given: Sequence[Any],
        is_backward: bool,
        settings: header.Settings,
        device: tuple[int, int],
    ) -> None:
        """`given` are the arguments of the forward or the backward operator."""
        name, names = operator.name, list(operator.tensor_names)
        self._library, self._name, self._device = library, name, device
        if is_backward:
            layouts, arguments = operator.gradient_layouts(*given), given[1:-1]
            purposes, names = [f"grad_{name}" for name in names], ["grad_output", *names]
        else:
            layouts, arguments, purposes = [operator.check(*given)], given, ["the output"]
        self._is_backward, self._place = is_backward, arguments[0].device
        # What `Kernels` finds the plan by.
        self.facts: Any = None
        self.pattern: Any = None

        # For each tensor that is given: its index and name, its view, and the elements it spans.
        views: list[Any] = [
            t if t is None else self._view(t.shape, t.stride(), t.dtype)
            for t in given[: len(names)]
        ]
        self._given = []
        for index, (view, tensor) in enumerate(zip(views, given, strict=False)):
            if view is not None:
                view.data = tensor.data_ptr()  # A GPU's plan depends on the alignment.
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                span = 1 + sum((size - 1) * stride for size, stride in steps)
                self._given.append((index, names[index], view, span, tensor.element_size()))

        # A gradient that is not wanted has no view, and no elements.
        dtypes = [
            (t if each else arguments[0]).dtype for each, t in zip(layouts, arguments, strict=False)
        ]
        result_views = [
            layout and self._view(layout.sizes, layout.strides(), dtype)
            for layout, dtype in zip(layouts, dtypes, strict=True)
        ]
        inputs = pointers(views[1:] if is_backward else views)  # The first is then grad_output.
        results = pointers(result_views)
        family, options = family_and_options(name, arguments[len(operator.tensor_names) :])
        handle, self.info, self.resources = c_void_p(), header.PlanInfo(), header.Resources()
        make_plan = getattr(library, f"deformkit_plan_{family}")
        gradients = results if is_backward else None
        library.check(make_plan(inputs, byref(options), gradients, byref(settings), byref(handle)))
        weakref.finalize(self, library.deformkit_plan_destroy, handle).atexit = False
        library.check(library.deformkit_plan_describe(handle, byref(self.info)))

        outputs = (byref(views[0]), results) if is_backward else (results[0],)
        run = library.deformkit_backward if is_backward else library.deformkit_forward
        self._run = partial(run, handle, inputs, *outputs, byref(self.resources))
        size = self.resources.workspace_bytes = self.info.workspace_bytes
        makers = map(self._maker, purposes, [each or Layout([0]) for each in layouts], dtypes)
        self._results = list(zip(makers, result_views, strict=True))
        self._make_scratch = self._maker("scratch", Layout([size]), torch.uint8)
        self._scratch_bytes = size
        self._keeps_scratch = size <= _KEPT_BYTES and device[0] == header.CPU
        # The scratch of the run in progress, for the matrix product.
        self.workspace: Any = None

    def _maker(self, purpose: str, layout: Layout, dtype: torch.dtype) -> Any:
        # An empty tensor stands for two keywords, which are slow to parse.
        model = torch.empty(0, dtype=dtype, device=self._place)
        make = partial(model.new_empty_strided, tuple(layout.sizes), layout.strides())
        if (size := math.prod(layout.sizes) * dtype.itemsize) <= 1 << 20 or not model.is_cpu:
            return make
        advice = f", of shape {shape_text(layout.sizes)}. Use a smaller batch or a smaller input."
        purpose += _SCRATCH_ADVICE if purpose == "scratch" else advice
        failure = f"out of memory on cpu: could not allocate {-(-size >> 20)} MiB for {purpose}"
        return partial(_make_large, self._library, make, size, f"{self._name}: {failure}")

    def _view(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
        layout = header.integers(sizes), header.integers(strides)
        return header.DLTensor(None, self._device, len(sizes), header.DTYPES[dtype], 1, *layout)

    def run(self, given: Sequence[Any]) -> Any:
        """Returns the output, or the gradients."""
        for index, name, view, span, item_bytes in self._given:
            tensor = given[index]
            if (tensor.storage_offset() + span) * item_bytes > tensor.untyped_storage().nbytes():
                check_reach(self._name, name, tensor)
            view.data = tensor.data_ptr()
        results = []
        for make, view in self._results:
            results.append(result := make())
            if view is not None:
                view.data = result.data_ptr()
        try:
            scratch = _kept_scratch.pop() if self._keeps_scratch else None
        except IndexError:
            scratch = None
        if scratch is None or scratch[0] < self._scratch_bytes:
            fresh = self._make_scratch()
            scratch = self._scratch_bytes, fresh.data_ptr(), fresh
        _, self.resources.workspace, self.workspace = scratch
        status, self.workspace = self._run(), None
        if self._keeps_scratch:
            _kept_scratch[:] = [scratch]
        if status != 0:
            self._library.check(status)
        return tuple(results) if self._is_backward else result
