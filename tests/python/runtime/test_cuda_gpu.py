"""What only a GPU can show: streams, graphs, devices, repeatable bits, and which kernel ran."""

import functools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from conv_cases import LAYER_KINDS, make_call
from deformkit import PackedDeformConv2d, explain
from deformkit._runtime import cuda
from deformkit._runtime.library import loaded_libraries
from deformkit._runtime.operator import OPERATORS
from deformkit._runtime.self_check import exact_noise, moved
from deformkit._torch_version import VERSION
from emulated_gpu import IS_EMULATED, needs_a_real_gpu, take_launches
from support import DTYPES, assert_near, run_python

every_operator = pytest.mark.parametrize("name", OPERATORS)
# The emulated GPU is slow, but has few multiprocessors, and shuffles the blocks of every launch.
BATCH, SIDE, REPEATS = (2, 16, 2) if IS_EMULATED else (8, 64, 30)


@pytest.fixture
def set_deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def allow_tf32():
    yield functools.partial(setattr, torch.backends.cuda.matmul, "allow_tf32")
    torch.backends.cuda.matmul.allow_tf32 = False


class Example:
    """One of an operator's self-check calls on a device, and its float64 results on the CPU."""

    def __init__(self, name, index, device, dtype=torch.float32):
        self.operator = OPERATORS[name]
        arguments, self.expected = self.solved(name)[index]
        self.grad_output, *self.arguments = (moved(value, device, dtype) for value in arguments)

    @staticmethod
    @functools.cache
    def solved(name):
        operator, noise = OPERATORS[name], exact_noise(1)
        solutions = []
        for arguments in operator.examples(noise):
            output = operator.portable_forward(*arguments)
            given = (noise(*output.shape), *arguments)
            gradients = operator.portable_backward(*given, [True] * len(operator.tensor_names))
            solutions.append((given, [output, *gradients]))
        return solutions

    @classmethod
    def all(cls, name, device, dtype=torch.float32):
        return [cls(name, index, device, dtype) for index in range(len(cls.solved(name)))]

    def run(self):
        wanted = [True] * len(self.operator.tensor_names)
        output = self.operator.forward_op(*self.arguments)
        return [output, *self.operator.backward_op(self.grad_output, *self.arguments, wanted)]

    def check(self, found, dtype=None):
        names = ["output", *self.operator.tensor_names]
        for name, result, expected in zip(names, found, self.expected, strict=True):
            assert result.device == self.grad_output.device
            assert_near(result, expected, name, dtype=dtype)


@every_operator
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_kernel(gpu, set_deterministic, name, dtype, deterministic):
    set_deterministic(deterministic)
    for example in Example.all(name, gpu, dtype):
        example.check(example.run())


@pytest.mark.parametrize("name", [name for name in OPERATORS if "conv" in name])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "flags", cuda.self_check_switches(cuda.Switches())[1:], ids=["chunks", "fused"]
)
def test_every_kernel_of_a_forced_route(gpu, monkeypatch, name, dtype, flags):
    monkeypatch.setattr(cuda, "switches", lambda: flags)
    for example in Example.all(name, gpu, dtype):
        example.check(example.run())


@pytest.mark.skipif(VERSION < (2, 7), reason="this PyTorch has no such switch")
def test_sums_stay_in_float32_when_pytorch_allows_float16_ones(gpu):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        for example in Example.all("deform_conv2d", gpu, torch.float16):
            example.check(example.run())
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@every_operator
def test_every_kernel_with_tf32(gpu, allow_tf32, name):
    allow_tf32(True)
    for example in Example.all(name, gpu):
        example.check(example.run(), torch.float16)  # It has as many digits.


def kernels_of(call):
    if IS_EMULATED:
        take_launches()
        call.run()
        return [kernel for _, kernel in take_launches()]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call.run()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if "deformkit" in event.name]


def assert_ran(call, *kernels):
    call.run()  # The self-check launches kernels too.
    names = kernels_of(call)
    for kernel in kernels:
        assert any(kernel in name for name in names), names


@pytest.mark.parametrize(
    ("dtype", "tf32", "least_major", "products"),
    [
        (torch.float16, False, 7, "float16"),
        (torch.bfloat16, False, 8, "bfloat16"),
        (torch.float32, True, 8, "tf32"),
        (torch.float32, False, 0, "float32"),
        (torch.float64, True, 0, "float64"),
    ],
)
def test_a_dense_layer_runs_the_columns_route(gpu, allow_tf32, dtype, tf32, least_major, products):
    allow_tf32(tf32)
    # Without the binding, PyTorch may be too old to give float32 sums of float16 factors.
    is_widened = dtype == torch.float16 and not loaded_libraries()
    if is_widened or torch.cuda.get_device_capability(gpu)[0] < least_major:
        products = "float32"
    call = make_call(gpu, dtype, **LAYER_KINDS["dense"])
    assert f"products in {products}," in explain(**call.tensors, padding=1)
    assert_ran(call, "SampleColumns", "ColumnSource")


def test_a_large_narrow_layer_runs_the_fused_kernel(gpu):
    call = make_call(
        gpu,
        torch.float16,
        batch=BATCH,
        channels=64,
        out_channels=64,
        size=(SIDE, SIDE),
        offset_groups=1,
    )
    has_tensor_cores = torch.cuda.get_device_capability(gpu)[0] >= 8
    assert_ran(call, "FusedForward" if has_tensor_cores else "SampleColumns")


@pytest.mark.parametrize(
    ("offset_groups", "kernels"),
    [
        (1, ["DepthwiseForward", "DepthwiseSource", "DepthwiseWeightGradient"]),
        (16, ["ScalarForward", "ScalarDataGradient", "ScalarWeightGradient"]),
    ],
)
def test_a_depthwise_layer_runs_the_direct_route(gpu, offset_groups, kernels):
    call = make_call(gpu, channels=16, out_channels=16, groups=16, offset_groups=offset_groups)
    assert_ran(call, *kernels)


@every_operator
def test_work_is_ordered_on_the_callers_stream(gpu, name):
    for example in Example.all(name, gpu):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            example.run()
            late = [example.arguments[0], example.grad_output]
            values = [tensor.clone() for tensor in late]
            for tensor in late:
                tensor.fill_(torch.nan)
            torch.cuda.synchronize()
            torch.cuda._sleep(10**8)  # A kernel on any other stream would read the NaN.
            for tensor, value in zip(late, values, strict=True):
                tensor.copy_(value)
            example.check(example.run())


def check_in_a_graph(example):
    values = example.arguments[0].clone()
    example.arguments[0].zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = example.run()
    example.arguments[0].copy_(values)
    for _ in range(2):
        graph.replay()
        example.check(results)


@every_operator
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_cuda_graph_replays_both_passes(gpu, set_deterministic, name, deterministic):
    set_deterministic(deterministic)
    for example in Example.all(name, gpu):
        example.run()
        check_in_a_graph(example)


@pytest.mark.parametrize(
    "allocator", ["native", pytest.param("cudaMallocAsync", marks=needs_a_real_gpu("driver"))]
)
def test_the_first_call_of_a_process_may_be_captured(gpu, monkeypatch, allocator):
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "1")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"backend:{allocator}")
    code = """
        import sys, warnings, torch
        from deformkit._runtime.library import FallbackWarning
        from test_cuda_gpu import Example, check_in_a_graph

        warnings.simplefilter("error", FallbackWarning)
        with torch.cuda.device(sys.argv[1]):
            torch.cuda.current_blas_handle()  # PyTorch cannot start cuBLAS during a capture.
            check_in_a_graph(Example("deform_conv2d", 0, sys.argv[1]))
    """
    run_python(code, gpu)


@every_operator
def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    current = torch.cuda.current_device()
    other = 1 if current == 0 else 0
    if IS_EMULATED:
        take_launches()
    for example in Example.all(name, torch.device("cuda", other)):
        example.check(example.run())
        assert torch.cuda.current_device() == current
    if IS_EMULATED:  # Its GPUs share their memory, so the results cannot show this.
        assert {index for index, _ in take_launches()} == {other}


@pytest.mark.parametrize("stray", ["input", "offset"])
def test_a_tensor_that_was_left_on_the_cpu_is_named(gpu, stray):
    call = make_call(gpu)
    call.run()
    call.tensors[stray] = call.tensors[stray].cpu()
    with pytest.raises(RuntimeError, match=f"{stray} is on cpu"):
        call.run()


def colliding_call(gpu, kind):
    """Every sample of a tap lands near one pixel, in enough blocks to fill a GPU."""
    call = make_call(gpu, batch=BATCH, size=(SIDE, SIDE), spread=0.3, **LAYER_KINDS[kind])
    offset = call.tensors["offset"]
    offset[:, 0::2] += 9 - torch.arange(SIDE, device=gpu).unsqueeze(1)
    offset[:, 1::2] += 9 - torch.arange(SIDE, device=gpu)
    return call


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_colliding_samples_give_the_same_bits_every_time(gpu, set_deterministic, kind):
    call = colliding_call(gpu, kind)
    set_deterministic(True)
    first = call.run()
    call.check(first)
    for _ in range(REPEATS):
        torch.testing.assert_close(call.run(), first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_deterministic_mode_keeps_each_images_precision_and_passes_nan_on(
    gpu, set_deterministic, kind
):
    call = make_call(gpu, batch=4, **LAYER_KINDS[kind])
    call.grad_output[1] *= 1e6
    expected = call.reference()["input"]
    call.grad_output[2, 0, 3, 3] = torch.inf
    call.grad_output[3, 0, 3, 3] = torch.nan
    plain = call.run(["input"])["input"]
    set_deterministic(True)
    found = call.run(["input"])["input"]
    for image in (0, 1):
        assert_near(found[image], expected[image])
    assert not found[2].isfinite().all()
    assert found[3].isnan().any()
    assert torch.equal(found.isfinite(), plain.isfinite())


def test_seeded_training_gives_the_same_bits(gpu, set_deterministic):
    def train():
        torch.manual_seed(0)
        layers = [PackedDeformConv2d(32, 32, 3, padding=1, groups=groups) for groups in (1, 32)]
        model = torch.nn.Sequential(*layers).to(gpu)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(min(REPEATS, 5)):
            optimizer.zero_grad()
            model(torch.randn(BATCH, 32, SIDE, SIDE, device=gpu)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    set_deterministic(True)
    torch.testing.assert_close(train(), train(), rtol=0, atol=0)


def test_the_self_check_leaves_the_random_generators_alone(gpu, monkeypatch):
    monkeypatch.setenv("DEFORMKIT_SELF_CHECK", "1")
    code = """
        import sys, torch
        from conv_cases import make_call

        call = make_call(sys.argv[1])
        states = lambda: [torch.get_rng_state(), torch.cuda.get_rng_state(sys.argv[1])]
        before = states()
        call.check()
        assert all(map(torch.equal, before, states()))
    """
    run_python(code, gpu)


@pytest.mark.skipif(not loaded_libraries(), reason="LibTorch needs the binding")
def test_the_binding_alone_serves_a_libtorch_program(gpu, tmp_path):
    examples = [Example(name, 1, gpu) for name in OPERATORS]
    calls = [(e.operator.name, e.grad_output, e.arguments, len(e.expected) - 1) for e in examples]
    torch.save(calls, tmp_path / "calls.pt")
    code = """
        import sys, torch

        folder, *libraries = sys.argv[1:]
        for library in libraries:
            torch.ops.load_library(library)
        results = []
        for name, grad_output, arguments, count in torch.load(f"{folder}/calls.pt"):
            forward, backward = (getattr(torch.ops.deformkit, name + p) for p in ("", "_backward"))
            gradients = backward(grad_output, *arguments, [True] * count)
            results.append([forward(*arguments), *gradients])
        assert "deformkit" not in sys.modules
        torch.save(results, f"{folder}/results.pt")
    """
    run_python(code, tmp_path, *loaded_libraries())
    for example, results in zip(examples, torch.load(tmp_path / "results.pt"), strict=True):
        example.check(results)


@pytest.mark.large
@needs_a_real_gpu("speed")
def test_23_frames_of_video_need_little_gpu_memory(gpu):
    call = make_call(gpu, batch=1, channels=160, out_channels=64, size=(256, 256), offset_groups=8)
    call.run()
    for name in ("input", "offset", "mask"):
        call.tensors[name] = call.tensors[name].repeat(23, 1, 1, 1)
    call.grad_output = call.grad_output.repeat(23, 1, 1, 1)
    torch.cuda.reset_peak_memory_stats()
    results = call.run()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert 0 < scratch <= (160 + 64) * 2**20
    assert_near(results["output"][-1], results["output"][0])
