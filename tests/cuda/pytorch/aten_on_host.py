"""PyTorch's own CUDA kernels, for the emulated GPUs: each runs its CPU twin on the same memory.

They keep what a GPU would refuse or reveal: tensors on two devices, a wait for the GPU, and the
order of work on a stream.
"""

import ctypes
import functools
import traceback
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

CPU = torch.device("cpu")
RUNTIME = ctypes.CDLL("libcuda.so.1")

# These launch no kernel, like views.
_KEPT = {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "record_stream"}
# These are written once for all devices, but reach CUDA or cuDNN without the dispatcher.
_SHARED = ("aten::copy_", "aten::_convolution", "aten::convolution_backward")
_INDEXING = {"index", "_index_put_impl_"}
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

# A kernel ends with its library, and a callback with its last reference.
_kept_alive = []


def _bmm(left, right, out_dtype, *, out):
    assert left.dtype == right.dtype
    assert (left.element_size(), out_dtype, out.dtype) == (2, torch.float32, torch.float32)
    if left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("float16 accumulation cannot give a float32 result")
    return torch.bmm(left.float(), right.float(), out=out)


# What only the kernels for a GPU can do.
_TWINS = {
    "aten::bmm.dtype_out": _bmm,
    "aten::_softmax": lambda input, dim, widens: (input.float() if widens else input).softmax(dim),
    "aten::_softmax_backward_data": lambda grad, output, dim, dtype: torch._softmax_backward_data(
        grad, output, dim, output.dtype
    ).to(dtype),
}


def _leaves(tree):
    return tree_flatten(tree)[0]


def _on_host(argument):
    """A tensor over the same memory, which it does not keep alive: no more does a CUDA graph."""
    if isinstance(argument, Tensor) and argument.is_cuda:
        own = argument.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
        layout = argument.storage_offset(), argument.shape, argument.stride()
        return torch.empty(0, dtype=argument.dtype, device=CPU).set_(memory, *layout)
    if isinstance(argument, list):
        return list(map(_on_host, argument))
    if isinstance(argument, torch.Generator):
        return None
    return CPU if isinstance(argument, torch.device) else argument


def _empty_like(device, result):
    return torch.empty_like(result, device=device) if isinstance(result, Tensor) else result


def _store(homes, results):
    for home, result in zip(homes, _leaves(results), strict=False):
        if isinstance(home, Tensor):
            home.copy_(result)


def _handle(stream):
    return ctypes.c_void_p(stream.cuda_stream)


def _queue(stream, work):
    def fails():
        try:
            work()
        except Exception:
            traceback.print_exc()
            return True
        return False

    _kept_alive.append(ctypes.CFUNCTYPE(ctypes.c_int)(fails))
    RUNTIME.emulator_queue(_handle(stream), _kept_alive[-1])


class _Kernel:
    """It keeps a call's arguments in one dict, under their places or their keywords."""

    def __init__(self, op):
        self._op, self._name = op, op.overloadpacket.__name__

    def __call__(self, *arguments, **options):
        given = {**dict(enumerate(arguments)), **options}
        placed = _leaves([v for k, v in given.items() if k != 1 or self._name not in _INDEXING])
        devices = {t.device for t in placed if isinstance(t, Tensor) and (t.is_cuda or t.dim())}
        if len(devices) > 1 and self._name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device: {self._op}")
        device = next(iter(devices - {CPU}), options.get("device"))
        stream = torch.cuda.current_stream(device)
        if self._waits(given):
            stream.synchronize()
        return self._run(given, device, stream)

    def _waits(self, given):
        if self._name == "copy_":
            return given[0].is_cuda != given[1].is_cuda and not given.get(2)
        if self._name in _INDEXING:
            return any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in given[1])
        return not _WAITING_TAGS.isdisjoint(self._op.tags)

    def _twin(self, given):
        arguments = [value for key, value in given.items() if isinstance(key, int)]
        options = {key: value for key, value in given.items() if isinstance(key, str)}
        # A number that PyTorch had wrapped in a tensor arrives bare, and needs another overload.
        declared = zip(self._op._schema.arguments, arguments, strict=False)
        has_number = any(
            str(a.type) == "Tensor" and isinstance(v, int | float) for a, v in declared
        )
        twin = self._op.overloadpacket if has_number else _TWINS.get(self._op.name(), self._op)
        with torch._C._DisableAutocast():
            return twin(*arguments, **options)

    def _run(self, given, device, stream):
        schema, is_deferred = self._op._schema, RUNTIME.emulator_defers(_handle(stream))
        written = [
            argument.name if argument.kwarg_only else place
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        hosted = {key: _on_host(value) for key, value in given.items()}
        # Only a run tells the results' sizes. It writes to copies if the real one comes later, or
        # if it may resize them.
        copies = {
            key: tree_map(torch.clone, hosted[key])
            for key in written
            if is_deferred or (isinstance(given[key], Tensor) and given[key].numel() == 0)
        }
        found = self._twin(hosted | copies)
        for key, copy in copies.items():
            if isinstance(copy, Tensor) and copy.shape != given[key].shape:
                hosted[key] = _on_host(given[key].resize_(copy.shape))
                if not is_deferred:
                    hosted[key].copy_(copy)

        if getattr(found, "layout", torch.strided) != torch.strided:
            return found.to(device)
        if schema.returns and schema.returns[0].alias_info:
            results, homes = tuple(given[key] for key in written[-len(schema.returns) :]), []
            results = results if len(results) > 1 else results[0]
        else:
            results = tree_map(functools.partial(_empty_like, device), found)
            homes = _on_host(_leaves(results))
        if is_deferred:
            _queue(stream, lambda: _store(homes, self._twin(hosted)))
        else:
            _store(homes, found)
        return results


def _replace_kernels(namespace):
    library = torch.library.Library(namespace, "IMPL")
    _kept_alive.append(library)
    for full_name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_SHARED}:
        owner, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        if owner != namespace or name in _KEPT:
            continue
        op = getattr(getattr(getattr(torch.ops, owner), name), overload or "default")
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns when a kernel is replaced.
                library.impl(op, _Kernel(op), "CUDA")


def _load_library(load, path):
    load(path)
    if "torchvision" in Path(path).parts and Path(path).name.startswith("_C"):
        _replace_kernels("torchvision")


def install():
    _replace_kernels("aten")
    torch.ops.load_library = functools.partial(_load_library, torch.ops.load_library)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch._C._jit_override_can_fuse_on_gpu(False)
    torch.cuda.current_blas_handle = lambda: 0
    # In place of a kernel that spins, the stream holds its work until the host waits.
    torch.cuda._sleep = lambda cycles: RUNTIME.emulator_hold(_handle(torch.cuda.current_stream()))
