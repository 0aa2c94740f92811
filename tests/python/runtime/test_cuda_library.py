"""The CUDA library links and loads against the installed PyTorch. No GPU is needed."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

import deformkit
from conv_cases import RANKS, small_call
from deformkit._runtime.cuda import Switches
from deformkit._runtime.library import load_failure
from deformkit._runtime.operator import OPERATORS
from older_torch import call_cuda_kernel
from support import run_python

LIBRARIES = [path for folder in deformkit.__path__ for path in Path(folder).glob("*_cuda.so")]
SWITCHES = Switches()._asdict()
NEEDS_THE_BINDING = pytest.mark.needs("linking a LibTorch program")

pytestmark = pytest.mark.skipif(
    not LIBRARIES and os.environ.get("CUDA") != "ON", reason="deformkit was built without CUDA"
)


def binutils(*command):
    return subprocess.run(
        [*command, LIBRARIES[0]], check=True, capture_output=True, text=True
    ).stdout


@NEEDS_THE_BINDING
def test_importing_loads_it_with_every_symbol_resolved():
    assert load_failure("cuda") is None
    assert str(LIBRARIES[0].resolve()) in torch.ops.loaded_libraries
    assert ctypes.CDLL(LIBRARIES[0], os.RTLD_NOW | os.RTLD_NOLOAD)


def test_it_needs_only_the_stable_abi_and_keeps_its_cuda_runtime_to_itself():
    needed = re.findall(r"NEEDED\s+(\S+)", binutils("objdump", "-p"))
    assert {name for name in needed if re.search("torch|c10|cu|omp|python", name)} == {
        "libtorch_cpu.so",
        "libtorch_cuda.so",
    }
    symbols = binutils("nm", "--dynamic", "--demangle")
    assert " U aoti_torch_get_current_cuda_stream" in symbols
    assert not re.findall(r" U (?:at|c10|torch)::.*| \w _*cuda[A-Z]\w+", symbols)


@pytest.mark.parametrize("name", OPERATORS)
def test_its_operators_take_the_public_arguments_and_the_switches(name):
    def arguments(op):
        return [(entry.name, str(entry.type)) for entry in op.default._schema.arguments]

    switches = [(key, type(value).__name__) for key, value in SWITCHES.items()]
    for public in (name, f"{name}_backward"):
        private = getattr(torch.ops.deformkit, f"_{public}_cuda")
        assert arguments(private) == arguments(getattr(torch.ops.deformkit, public)) + switches
        assert private.default.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)


@pytest.mark.parametrize("rank", RANKS)
def test_arguments_reach_its_checks_and_errors_come_back(rank):
    call = small_call(rank)
    forward, backward, plans = (
        getattr(torch.ops.deformkit, f"_deform_conv{rank}d{part}_cuda").default
        for part in ("", "_backward", "_plans")
    )
    *tensors, stride, padding, _, _ = call.op_arguments
    for op in (forward, plans):
        with pytest.raises(RuntimeError, match=f"deform_conv{rank}d: dilation"):
            call_cuda_kernel(op, *tensors, stride, padding, [0] * rank, True, **SWITCHES)
    with pytest.raises(RuntimeError, match=f"deform_conv{rank}d: grad_output"):
        call_cuda_kernel(
            backward, call.grad_output[:, 1:], *call.op_arguments, [True] * 5, **SWITCHES
        )


@NEEDS_THE_BINDING
def test_loading_it_gives_the_released_operators_cuda_kernels_which_python_then_replaces():
    code = """
        import sys, warnings
        import pytest, torch

        # In the order in which a linker might load them.
        torch.ops.load_library(sys.argv[1])
        torch.ops.load_library(sys.argv[1].replace("_cuda.so", "_cpu.so"))
        for name in sys.argv[2:]:
            for op in (name, name + "_backward"):
                assert torch._C._dispatch_has_kernel_for_dispatch_key("deformkit::" + op, "CUDA")

        def call():
            one, keys = torch.ones(1, 1, 1), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
            op = torch.ops.deformkit.deform_conv1d.default
            op.redispatch(keys, one, one, one, None, None, [0], [0, 0], [1], True)

        with pytest.raises(RuntimeError, match="^deform_conv1d: stride") as native:
            call()
        assert native.type is RuntimeError

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import deformkit
        assert not [str(entry.message) for entry in caught if "verrid" in str(entry.message)]
        with pytest.raises(deformkit.ArgumentError, match="^deform_conv1d: stride"):
            call()
    """
    run_python(code, LIBRARIES[0], *OPERATORS)
