"""The Python side of the CUDA back end. The CPU kernels stand in for a GPU's."""

import contextlib
import functools
import re
import warnings

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import deformkit
import gather_cases
from conv_cases import NAMES, make_call
from deformkit._runtime import cuda, library
from deformkit._runtime.library import FallbackWarning
from deformkit._runtime.operator import OPERATORS
from older_torch import call_cuda_kernel
from support import DTYPES, ROOT, OperatorLog, run_python

CPU = torch.device("cpu")
# Both passes of the convolution's six examples, under three settings of the switches.
SELF_CHECK_CALLS = 2 * 6 * 3
needs_cuda_pytorch = pytest.mark.skipif(torch.version.cuda is None, reason="PyTorch lacks CUDA")


class FakeGpu:
    """Serves the CUDA library's private operators, and records their calls."""

    def __init__(self):
        self.obstacle = ""
        self.capturing = False
        self.sync_debug_mode = 0
        self.spoil = lambda name, results: None
        self.calls = []

    def op(self, name):
        if name == "_cuda_obstacle":
            return lambda tensor: self.obstacle
        if name.endswith("_plans_cuda"):
            return lambda *_, **flags: (f"a plan for {cuda.Switches(**flags)}", 0, 0)
        return functools.partial(self.run, name.removeprefix("_").removesuffix("_cuda"))

    def run(self, name, *arguments, **flags):
        self.calls.append((name, cuda.Switches(**flags), self.sync_debug_mode))
        results = getattr(torch.ops.deformkit, name)(*arguments)
        self.arguments = arguments
        self.spoil(name, results)
        return results


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setattr(cuda, "native_op", gpu.op)
    monkeypatch.setattr(cuda, "obstacle", cuda.obstacle.__wrapped__)
    monkeypatch.setattr(library, "_load_failures", {})
    monkeypatch.setattr(library, "_warned_devices", set())
    monkeypatch.delenv("DEFORMKIT_SELF_CHECK", raising=False)
    for name, stand_in in {
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device: None,
        "is_current_stream_capturing": lambda: gpu.capturing,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(setattr, gpu, "sync_debug_mode"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return gpu


@pytest.fixture
def kernels(gpu):
    return cuda.CudaKernels(OPERATORS["deform_conv2d"])


def check_both_passes(kernels, call=None):
    call = call or make_call()
    output = kernels.forward(*call.op_arguments)
    gradients = kernels.backward(call.grad_output, *call.op_arguments, [True] * 5)
    call.check({"output": output, **dict(zip(NAMES, gradients, strict=True))})


def the_one_warning(kernels):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_both_passes(kernels)
    assert [warning.category for warning in caught] == [FallbackWarning]
    message = str(caught[0].message)
    assert kernels.explain(*make_call().op_arguments).endswith(message.partition("because")[2])
    return message


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_right_kernels_pass_the_self_check(gpu, name, dtype):
    assert cuda.CudaKernels(OPERATORS[name])._may_run(CPU, dtype, cuda.Switches())
    assert {call[0] for call in gpu.calls} == {name, f"{name}_backward"}


def test_the_self_check_runs_once_for_each_dtype(gpu, kernels):
    for dtype, checks in ((torch.float32, 1), (torch.float32, 0), (torch.bfloat16, 2)):
        gpu.calls.clear()
        check_both_passes(kernels, make_call(dtype=dtype))
        assert len(gpu.calls) == checks * SELF_CHECK_CALLS + 2


@pytest.mark.parametrize(
    "is_faulty",
    [
        lambda arguments, flags: flags.route == "fused",
        lambda arguments, flags: 0 < flags.chunk_bytes < arguments[0].numel() * 9 * 2,
        lambda arguments, flags: 0 < flags.pass_images < len(arguments[0]),
        lambda arguments, flags: arguments[0].dtype != arguments[1].dtype == torch.float32,
    ],
    ids=["the fused route", "a second chunk", "a second pass", "float32 offsets"],
)
def test_the_self_check_finds_a_fault_that_small_plain_calls_would_miss(gpu, kernels, is_faulty):
    def spoil(name, results):
        if name == "deform_conv2d" and is_faulty(gpu.arguments, gpu.calls[-1][1]):
            results *= 2

    gpu.spoil = spoil
    with pytest.warns(FallbackWarning, match="WRONG RESULTS"):
        assert not kernels._may_run(CPU, torch.bfloat16, cuda.Switches())


@pytest.mark.parametrize("fault", [float("nan"), 0.01])
@pytest.mark.parametrize("result", ["output", *NAMES])
def test_one_wrong_value_gives_a_loud_warning_and_the_portable_path(gpu, kernels, result, fault):
    def spoil(name, results):
        if name.endswith("backward") == (result != "output"):
            tensor = results if result == "output" else results[NAMES.index(result)]
            tensor[(-1,) * tensor.dim()] += fault * tensor.abs().max()

    gpu.spoil = spoil
    message = the_one_warning(kernels)
    assert "WRONG RESULTS" in message
    assert f"{result} is off by" in message
    assert len(gpu.calls) == 2


def test_the_self_check_is_invisible_to_its_caller(gpu, kernels):
    call = make_call()
    state = torch.get_rng_state()
    saved = []
    gpu.sync_debug_mode = 2
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        torch.autocast("cpu"),
        torch.device("meta"),
        OperatorLog() as log,
    ):
        kernels.forward(*call.op_arguments)
    assert not saved
    assert not any("index_select" in name for name in log.names)
    assert torch.equal(torch.get_rng_state(), state)
    assert [mode for *_, mode in gpu.calls] == [0] * SELF_CHECK_CALLS + [2]


def test_the_self_check_waits_for_the_end_of_a_graph_capture(gpu, kernels):
    gpu.capturing = True
    check_both_passes(kernels)
    assert len(gpu.calls) == 2
    gpu.capturing = False
    check_both_passes(kernels)
    assert len(gpu.calls) == SELF_CHECK_CALLS + 4


@pytest.mark.parametrize("variant", ["attention-list", "attention-tensor"])
def test_a_graph_never_freezes_sizes_that_are_in_a_tensor_on_the_cpu(gpu, variant):
    call = gather_cases.make_call(variant)
    kernels, arguments = cuda.CudaKernels(OPERATORS[call.name]), (*call.tensors, *call.op_options)
    call.check({"output": kernels.forward(*arguments)})
    gpu.capturing = True
    refusal = pytest.raises(deformkit.ArgumentError, match="spatial_shapes is a tensor on the CPU")
    with refusal if variant == "attention-tensor" else contextlib.nullcontext():
        call.check({"output": kernels.forward(*arguments)})
    with refusal if variant == "attention-tensor" else contextlib.nullcontext():
        kernels.backward(call.grad_output, *arguments, [True] * 3)


@pytest.mark.parametrize("cause", ["the driver is too old", "WRONG RESULTS"])
def test_a_graph_refuses_the_portable_path_with_the_cause(gpu, kernels, cause):
    gpu.obstacle = cause if "driver" in cause else ""
    gpu.spoil = lambda name, results: results[0].add_(1)
    the_one_warning(kernels)
    gpu.capturing = True
    call = make_call()
    with pytest.raises(RuntimeError, match=f"cannot capture the portable path.*{cause}"):
        kernels.forward(*call.op_arguments)
    with pytest.raises(RuntimeError, match=f"cannot capture the portable path.*{cause}"):
        kernels.backward(call.grad_output, *call.op_arguments, [True] * 5)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("place", range(4))
def test_a_missing_tensor_is_named(gpu, kernels, place, is_warm):
    if is_warm:
        check_both_passes(kernels)
    call = make_call()
    arguments = [call.grad_output, *call.op_arguments]
    arguments[place] = None
    pattern = f"{['grad_output', *NAMES][place]} must be a tensor but is None"
    with pytest.raises(RuntimeError, match=pattern):
        kernels.backward(*arguments, [True] * 5)
    if place > 0:
        with pytest.raises(RuntimeError, match=pattern):
            kernels.forward(*arguments[1:])


def test_the_advice_on_windows_can_be_followed(gpu, kernels, monkeypatch):
    monkeypatch.setattr(cuda, "CAN_BE_BUILT", False)
    message = the_one_warning(kernels)
    assert "WSL 2" in message
    assert "nvcc" not in message


def test_an_environment_variable_turns_the_self_check_off(gpu, kernels, monkeypatch):
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "off")
    with pytest.raises(ValueError, match="DEFORMKIT_SELF_CHECK must be 0 or 1 but is 'off'"):
        check_both_passes(kernels)
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "0")
    check_both_passes(kernels)
    assert len(gpu.calls) == 2


def test_a_gpu_that_cannot_run_the_kernels_warns_once_with_the_cause(gpu, kernels):
    gpu.obstacle = "this build has no kernels for compute capability 8.9: reinstall"
    assert gpu.obstacle in the_one_warning(kernels)
    assert not gpu.calls


def test_a_build_without_cuda_warns_once_with_the_cure(gpu, kernels, monkeypatch):
    monkeypatch.setattr("deformkit.__path__", [])
    assert not library.load_library("cuda")
    message = the_one_warning(kernels)
    assert "lacks libdeformkit_cuda.so" in message
    assert "nvcc on PATH" in message


def test_bad_arguments_are_named_before_any_self_check(gpu, kernels):
    call = make_call()
    with pytest.raises(ValueError, match="input must be float32, .* but is int32"):
        kernels.forward(call.tensors["input"].int(), *call.op_arguments[1:])
    with pytest.raises(ValueError, match="grad_output is on meta but input is on cpu"):
        kernels.backward(call.grad_output.to("meta"), *call.op_arguments, [True] * 5)
    assert not gpu.calls


@pytest.mark.parametrize(
    ("text", "kind"),
    [("out of memory on cuda:0", torch.cuda.OutOfMemoryError), ("CUDA error in x", RuntimeError)],
)
def test_a_failure_is_raised_and_not_remembered(gpu, kernels, text, kind):
    def fail(name, results):
        raise RuntimeError(text)

    check_both_passes(kernels)
    gpu.spoil = fail
    with pytest.raises(kind, match=text) as caught:
        check_both_passes(kernels)
    assert caught.type is kind
    gpu.spoil = lambda name, results: None
    check_both_passes(kernels)


def test_an_error_in_the_self_check_reaches_the_caller(gpu, kernels):
    gpu.spoil = lambda name, results: 1 / 0
    with pytest.raises(ZeroDivisionError):
        check_both_passes(kernels)
    assert len(gpu.calls) == 1


def test_each_call_passes_the_switches_on(gpu, kernels, monkeypatch):
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "0")
    repeatable, rounded = cuda.Switches(deterministic=True), cuda.Switches(allow_tf32=True)
    for flags in (repeatable, rounded, repeatable):
        monkeypatch.setattr(cuda, "switches", lambda flags=flags: flags)
        gpu.calls.clear()
        check_both_passes(kernels)
        assert [call[1] for call in gpu.calls] == [flags] * 2
        assert kernels.explain(*make_call().op_arguments) == f"a plan for {flags}"


def test_the_switches_follow_every_spelling_of_pytorchs():
    code = """
        import os, torch
        from deformkit._runtime.cuda import switches
        from deformkit._torch_version import VERSION

        matmul = torch.backends.cuda.matmul
        assert switches()[:2] == (False, False)
        if VERSION >= (2, 9):
            torch.backends.fp32_precision = "tf32"
            assert switches()[:2] == (False, True)
            matmul.fp32_precision = "ieee"
        torch.use_deterministic_algorithms(True)
        assert switches()[:2] == (True, False)
        if VERSION >= (2, 9):
            torch.backends.fp32_precision = "none"
        for precision, tf32 in (("high", True), ("highest", False), ("medium", True)):
            torch.set_float32_matmul_precision(precision)
            assert switches()[:2] == (True, tf32), precision
        for tf32 in (False, True):
            matmul.allow_tf32 = tf32
            assert switches()[:2] == (True, tf32)
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        assert not switches().allow_tf32
        assert not switches().widen_float16
        if VERSION >= (2, 7):
            matmul.allow_fp16_accumulation = True
            assert switches().widen_float16
    """
    run_python(code)


def test_an_environment_variable_forces_a_route(monkeypatch):
    header = (ROOT / "src/cuda/conv/plan.h").read_text()
    names = re.findall(r'"(\w+)"', re.search(r"kRouteNames.*", header)[0])
    for name in ["auto", *names]:
        monkeypatch.setenv("DEFORMKIT_CUDA_ROUTE", name)
        assert cuda.switches().route == name
    monkeypatch.setenv("DEFORMKIT_CUDA_ROUTE", "wmma")
    with pytest.raises(ValueError, match="one of auto, columns, direct, fused but is 'wmma'"):
        cuda.switches()


@needs_cuda_pytorch
def test_explain_describes_a_cuda_call(gpu, monkeypatch):
    call = make_call()
    # An old PyTorch wants a driver for torch.empty(device="cuda"), even under this mode.
    monkeypatch.setattr(cuda, "obstacle", lambda device: None)
    mode, on_meta = FakeTensorMode(), [call.tensors[name].to("meta") for name in NAMES[:3]]
    input, offset, weight = (FakeTensor(mode, t, torch.device("cuda", 0)) for t in on_meta)
    with mode:
        text = deformkit.explain(input, offset, weight, padding=1)
    assert text == f"a plan for {cuda.Switches()}"


@needs_cuda_pytorch
@pytest.mark.parametrize("name", OPERATORS)
def test_the_dispatcher_sends_cuda_tensors_here(gpu, name):
    gpu.obstacle = "of a planted obstacle"
    operator = OPERATORS[name]
    example = next(iter(operator.examples(functools.partial(torch.ones, dtype=torch.float64))))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        with pytest.raises(FallbackWarning, match=gpu.obstacle):
            call_cuda_kernel(operator.forward_op, *example)
        wanted = [True] * len(operator.tensor_names)
        with pytest.raises(FallbackWarning, match=gpu.obstacle):
            call_cuda_kernel(
                operator.backward_op, operator.empty_output(*example), *example, wanted
            )
