"""The self-check, the fallback, waits and failures, with real CUDA tensors from end to end."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gather_cases
from benchmarks.portable_path import scoped_library
from conv_cases import LAYER_KINDS, layer_input, layer_results, make_call, packed_layer
from deformkit import ArgumentError, FallbackWarning, MultiScaleDeformAttn, explain
from deformkit._runtime import cuda, library
from deformkit._runtime.operator import OPERATORS
from emulated_gpu import RUNTIME, needs_the_emulator, take_launches
from support import run_python


@pytest.fixture
def first_use(gpu, monkeypatch):
    """As in a new process, which has checked nothing and warned of nothing."""
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "1")
    monkeypatch.setattr(library, "_warned_devices", set())
    for kernels in cuda.KERNELS.values():
        monkeypatch.setattr(kernels, "_mismatches", {})
        monkeypatch.setattr(kernels, "_trusted", set())
    cuda.obstacle.cache_clear()
    yield
    cuda.obstacle.cache_clear()


@contextlib.contextmanager
def products_by(multiply):
    with scoped_library("aten", "IMPL") as aten:
        aten.impl("bmm.out", multiply, "BackendSelect")
        yield


@contextlib.contextmanager
def waits_forbidden():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def the_one_warning(call):
    """The results are right all the same."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call.check()
        call.check()
    (message,) = (str(entry.message) for entry in caught if entry.category is FallbackWarning)
    return message


def assert_a_graph_is_refused(call, cause):
    refusal = pytest.raises(RuntimeError, match=f"cannot capture the portable path.*{cause}")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call.grad_output.clone()  # PyTorch warns of an empty graph.
        with refusal:
            call.run()


@pytest.mark.parametrize("name", OPERATORS)
def test_the_kernels_pass_the_self_check(gpu, first_use, name):
    dtype = torch.float16 if name.endswith("2d") else torch.float32
    assert cuda.KERNELS[name]._may_run(torch.empty(0, device=gpu).device, dtype, cuda.switches())
    assert list(cuda.KERNELS[name]._mismatches.values()) == [None]


def test_the_self_check_may_start_in_a_backward_pass_that_forbids_waits(gpu, first_use):
    call = gather_cases.make_call("attention-tensor", gpu)
    leaves, kernels = call.leaves(), cuda.KERNELS[call.name]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        output = call.function(*leaves)
        kernels._mismatches.clear()
        kernels._trusted.clear()
        with waits_forbidden():
            gradients = torch.autograd.grad(output, leaves, call.grad_output)
        call.check(dict(zip(gather_cases.RESULTS[1:], gradients, strict=True)))
    assert list(kernels._mismatches.values()) == [None]


def test_a_wrong_product_fails_the_self_check_and_the_results_stay_right(gpu, first_use):
    call = make_call(gpu, **LAYER_KINDS["dense"])
    with (
        products_by(lambda left, right, *, out: out.copy_(1.01 * left @ right)),
        pytest.warns(FallbackWarning, match="WRONG RESULTS.*the output is off by"),
    ):
        call.check()
    assert "takes the portable path" in explain(**call.tensors, padding=1)
    assert not cuda.has_working_kernels(call.grad_output.device)
    assert_a_graph_is_refused(call, "WRONG RESULTS")


@needs_the_emulator
@pytest.mark.parametrize("variant", ["conv", *gather_cases.VARIANTS])
def test_an_old_driver_gives_one_warning_and_the_portable_path(gpu, first_use, variant):
    call = make_call(gpu) if variant == "conv" else gather_cases.make_call(variant, gpu)
    RUNTIME.emulator_set_driver(12040)
    try:
        take_launches()
        assert "driver supports only CUDA 12.4: update the driver" in the_one_warning(call)
        assert not take_launches()
    finally:
        RUNTIME.emulator_set_driver(13000)
    assert_a_graph_is_refused(call, "update the driver")


@needs_the_emulator
def test_doctor_names_the_architecture_that_the_build_lacks(gpu):
    code = """
        from deformkit._cli import doctor
        from emulated_gpu import RUNTIME

        RUNTIME.emulator_set_has_code(0)
        print(*doctor._gpus())
    """
    report = run_python(code)
    for words in ("Emulated H100", "TORCH_CUDA_ARCH_LIST=9.0", "TORCH_CUDA_ARCH_LIST=7.5"):
        assert words in report


@needs_the_emulator
def test_a_passing_failure_at_first_use_is_raised_and_not_remembered(gpu, first_use, monkeypatch):
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "0")
    call = make_call(gpu)
    RUNTIME.emulator_set_busy(1)
    try:
        with pytest.raises(RuntimeError, match="CUDA error.*busy") as caught:
            call.run()
    finally:
        RUNTIME.emulator_set_busy(0)
    assert caught.type is RuntimeError
    call.check()


@needs_the_emulator
@pytest.mark.parametrize("kind", ["dense", "depthwise", "aggregate"])
def test_every_launch_that_fails_is_raised_as_the_machines_fault(gpu, kind):
    is_conv = kind in LAYER_KINDS
    call = make_call(gpu, **LAYER_KINDS[kind]) if is_conv else gather_cases.make_call(kind, gpu)
    call.run()
    take_launches()
    call.run()
    launches = len(take_launches())
    assert launches > 2
    try:
        for index in range(launches):
            RUNTIME.emulator_refuse_launch(index)
            with pytest.raises(RuntimeError, match="CUDA error in .*too many resources") as caught:
                call.run()
            assert caught.type is RuntimeError
    finally:
        RUNTIME.emulator_refuse_launch(-1)
    call.check()


@pytest.mark.parametrize(
    ("cause", "kind"),
    [("no kernel fits", RuntimeError), ("CUDA out of memory", torch.cuda.OutOfMemoryError)],
)
def test_a_product_that_fails_is_raised_with_its_cause(gpu, capfd, cause, kind):
    def fail(left, right, *, out):
        raise kind(cause)

    call = make_call(gpu, **LAYER_KINDS["dense"])
    call.run()
    with products_by(fail), pytest.raises(RuntimeError) as caught:
        call.run()
    if "its log has the cause" in str(caught.value):  # The stable ABI before PyTorch 2.13.
        assert cause in capfd.readouterr().err
    else:
        assert cause in str(caught.value)
        assert caught.type is kind
    call.check()


@pytest.mark.parametrize("too_large", ["output", "scratch"])
def test_a_lack_of_memory_has_pytorchs_type(gpu, too_large):
    call = make_call(gpu, batch=1, **LAYER_KINDS["dense"])
    for name in ("input", "offset", "mask"):
        call.tensors[name] = call.tensors[name].expand(
            2**30 if too_large == "output" else 1, -1, -1, -1
        )
    if too_large == "scratch":  # The same output, from a huge image that must be packed.
        call.stride = (2**15, 2**15)
        call.tensors["input"] = call.tensors["input"][..., :1, :1].expand(1, -1, 6 << 15, 7 << 15)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="out of memory"):
        call.function(**call.tensors)
    make_call(gpu).check()


@pytest.mark.parametrize("form", ["list", "cpu", "cuda"])
def test_training_never_waits_for_the_gpu(gpu, form):
    shapes = [(3, 4), (1, 2)]
    shapes = shapes if form == "list" else torch.tensor(shapes, device=form)
    attention, conv = MultiScaleDeformAttn(8, 2, 2, 3, device=gpu), packed_layer(2, gpu)
    tensors = [torch.rand(sizes, device=gpu) for sizes in ((2, 5, 8), (2, 14, 8), (2, 5, 2, 2))]
    input = layer_input(2, gpu)

    def step():
        attention(*tensors, shapes).sum().backward()
        layer_results(conv, input)

    step()
    with waits_forbidden():
        step()
        with pytest.raises(RuntimeError, match="synchronizing"):
            input.cpu()


def test_a_graph_reads_attentions_sizes_anew_or_refuses_them(gpu):
    call = gather_cases.make_call("attention-tensor", gpu)
    shapes = call.options["spatial_shapes"]
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call.function(*call.tensors)
        call.options["spatial_shapes"] = torch.tensor([[4, 6], [3, 2]])
        with pytest.raises(ArgumentError, match="spatial_shapes is a tensor on the CPU"):
            call.function(*call.tensors)
    call.options["spatial_shapes"] = shapes.copy_(shapes.flip(1))
    graph.replay()
    call.check({"output": output})


def test_threads_call_at_once_on_streams_of_their_own(gpu):
    calls = [make_call(gpu, seed=seed, **LAYER_KINDS["dense"]) for seed in range(8)]

    def run(call):
        with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream()):
            call.check()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, calls))
