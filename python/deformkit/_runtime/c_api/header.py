"""include/deformkit/c_api.h, as ctypes reads it."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from typing import Any

import torch

CPU, CUDA = 1, 2
BAD_ARGUMENT, UNSUPPORTED = 1, 2
MAX_RANK = 6
# DLPack's code and bits.
DTYPES = {
    torch.float16: (2, 16),
    torch.float32: (2, 32),
    torch.float64: (2, 64),
    torch.bfloat16: (4, 16),
}


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


def _fields_of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def integers(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


class DLTensor(ctypes.Structure):
    _fields_ = (
        _fields(data=c_void_p, device=c_int32 * 2, ndim=c_int32, dtype=c_uint8 * 2)
        + _fields(lanes=ctypes.c_uint16, shape=POINTER(c_int64), strides=POINTER(c_int64))
        + _fields(byte_offset=ctypes.c_uint64)
    )


Tensors = POINTER(DLTensor) * 5


class ConvOptions(ctypes.Structure):
    _fields_ = _fields(spatial_rank=c_int32, edge_gradient=c_int32) + _fields_of(
        c_int64 * 3, "stride padding_begin padding_end dilation"
    )


class AggregateOptions(ctypes.Structure):
    _fields_ = _fields_of(
        c_int64 * 2, "kernel_size stride padding_begin padding_end dilation"
    ) + _fields(groups=c_int64, offset_scale=c_double, remove_center=c_int32, edge_gradient=c_int32)


class AttentionOptions(ctypes.Structure):
    _fields_ = _fields(spatial_shapes=POINTER(c_int64), levels=c_int32, edge_gradient=c_int32)


class Settings(ctypes.Structure):
    _fields_ = (
        _fields(constant_weight=c_int32, threads=c_int32, isa=c_char_p)
        + _fields_of(c_int32, "deterministic allow_tf32 widen_float16 route")
        + _fields(chunk_bytes=c_int64, pass_images=c_int64, multiply_workspace_bytes=c_size_t)
    )


class PlanInfo(ctypes.Structure):
    _fields_ = _fields(
        workspace_bytes=c_size_t, explanation=c_char_p, output_shape=c_int64 * 5, ndim=c_int32
    )


# It is given a `deformkit_product`, which starts with its two factors and its result.
Multiply = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(DLTensor * 3))


class Resources(ctypes.Structure):
    _fields_ = (
        _fields(workspace=c_void_p, workspace_bytes=c_size_t)
        + _fields_of(c_void_p, "parallel_for pool stream")
        + _fields(multiply=Multiply, multiplier=c_void_p, device_spatial_shapes=c_void_p)
    )


class Library(ctypes.CDLL):
    """Its functions get only ctypes' own values and 32-bit integers, so need no declaration."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.deformkit_last_error.restype = self.deformkit_cpu_isa.restype = c_char_p

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self.deformkit_last_error().decode(errors="replace"))
