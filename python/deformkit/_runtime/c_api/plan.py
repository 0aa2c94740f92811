"""A checked and planned call, which then runs on any tensors of the same sizes and strides."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import CDLL, addressof, byref, c_size_t, c_void_p, create_string_buffer, pointer
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from deformkit._runtime.c_api import header
from deformkit._runtime.checks import check_reach, shape_text
from deformkit._runtime.layout import Layout
from deformkit._runtime.operator import Operator

# A plan keeps this much scratch, as a small layer would feel the allocator.
_KEPT_BYTES = 32 << 10
_LARGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_BATCH_ADVICE = "Use a smaller batch or a smaller input."
_SCRATCH_ADVICE = (
    "Scratch grows with one image and with the weight, not with the batch: use a smaller input, or "
    "free other memory."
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


class _Allocation:
    """How to make a result, or scratch."""

    def __init__(
        self, op: str, purpose: str, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._op, self._purpose, self._dtype, self._device = op, purpose, dtype, device
        self.sizes, self.strides = tuple(layout.sizes), layout.strides()
        self._bytes = math.prod(self.sizes) * dtype.itemsize

    @cached_property
    def _model(self) -> Tensor:
        """It stands for two keywords, which are slow to parse."""
        return torch.empty(0, dtype=self._dtype, device=self._device)

    def make(self) -> Tensor:
        try:
            tensor = self._model.new_empty_strided(self.sizes, self.strides)
        except RuntimeError as error:
            if not self._model.is_cpu:
                raise
            what = f"{self._purpose}, of shape {shape_text(self.sizes)}. {_BATCH_ADVICE}"
            raise RuntimeError(
                f"{self._op}: out of memory on cpu: could not allocate {-(-self._bytes >> 20)} MiB "
                f"for {f'scratch. {_SCRATCH_ADVICE}' if self._purpose == 'scratch' else what}"
            ) from error
        # src/torch/results.cpp has the reason.
        if self._bytes >= 2 * _LARGE_PAGE and tensor.is_cpu and sys.platform == "linux":
            skipped = -tensor.data_ptr() % _LARGE_PAGE
            length = (self._bytes - skipped) // _LARGE_PAGE * _LARGE_PAGE
            _LIBC.madvise(c_void_p(tensor.data_ptr() + skipped), c_size_t(length), _MADV_HUGEPAGE)
        return tensor


_LIBC: Any = CDLL(None) if sys.platform == "linux" else None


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
        self._is_backward, place = is_backward, arguments[0].device
        self.key: Any = None
        self.tensors_of = itemgetter(*(i for i, t in enumerate(given) if isinstance(t, Tensor)))
        # It is made of tensors that reached the kernel, so their like need no dispatcher.
        self.guard: Callable[..., bool] | None = None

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
        self._results: list[tuple[_Allocation, header.DLTensor | None]] = []
        for purpose, layout, model in zip(purposes, layouts, arguments, strict=False):
            dtype = (model if layout else arguments[0]).dtype
            result = _Allocation(name, purpose, layout or Layout([0]), dtype, place)
            self._results.append(
                (result, layout and self._view(result.sizes, result.strides, dtype))
            )

        inputs = pointers(views[1:] if is_backward else views)  # The first is then grad_output.
        results = pointers([view for _, view in self._results])
        family, options = family_and_options(name, arguments[len(operator.tensor_names) :])
        handle, self.info, self.resources = c_void_p(), header.PlanInfo(), header.Resources()
        make_plan = getattr(library, f"deformkit_plan_{family}")
        gradients = results if is_backward else None
        library.check(make_plan(inputs, byref(options), gradients, byref(settings), byref(handle)))
        weakref.finalize(self, library.deformkit_plan_destroy, handle).atexit = False
        library.check(library.deformkit_plan_describe(handle, byref(self.info)))

        outputs = (byref(views[0]), results) if is_backward else (results[0],)
        self._c_arguments = (handle, inputs, *outputs, byref(self.resources))
        size = self.resources.workspace_bytes = self.info.workspace_bytes
        self._scratch: _Allocation | None = _Allocation(
            name, "scratch", Layout([size]), torch.uint8, place
        )
        # The scratch of the run in progress, for the matrix product.
        self.workspace: Any = None
        if size <= _KEPT_BYTES and device[0] == header.CPU:
            self._kept, self._scratch = create_string_buffer(size), None
            self.resources.workspace = addressof(self._kept)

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
        for allocation, result_view in self._results:
            results.append(result := allocation.make())
            if result_view is not None:
                result_view.data = result.data_ptr()
        if self._scratch is not None:
            self.workspace = self._scratch.make()
            self.resources.workspace = self.workspace.data_ptr()
        if self._is_backward:
            status = self._library.deformkit_backward(*self._c_arguments)
        else:
            status = self._library.deformkit_forward(*self._c_arguments)
        self.workspace = None
        if status != 0:
            self._library.check(status)
        return tuple(results) if self._is_backward else results[0]
