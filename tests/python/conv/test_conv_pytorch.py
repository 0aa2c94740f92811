"""Autocast, the meta device, copying, FLOP counts, data loaders and distributed training."""

import copy
import os
import pickle
import runpy
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from conv_cases import (
    NAMES,
    RANKS,
    assert_same_results,
    layer_input,
    make_call,
    packed_layer,
    small_call,
)
from support import FLOAT16, ROOT, OperatorLog, assert_near, run_python

DISTRIBUTED_EXAMPLE = ROOT / "examples" / "train_distributed.py"


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT16], ids=str)
def test_autocast_never_rounds_offset_or_mask(backend, device, rank, dtype):
    call = small_call(rank, device, dtype, offset_dtype=torch.float32, mask_dtype=torch.float32)
    expected = call.run()
    call.tensors = {name: tensor.float() for name, tensor in call.tensors.items()}
    with torch.autocast(device.type, dtype):
        found = call.run()
    assert found["output"].dtype == dtype
    assert torch.equal(found["output"], expected["output"])
    for name in NAMES:
        assert found[name].dtype == torch.float32
        assert_near(found[name], expected[name], name, dtype=expected[name].dtype)


@pytest.mark.parametrize("rank", RANKS)
def test_cuda_autocast_on_fake_tensors(rank, monkeypatch):
    # An old PyTorch would start CUDA for a fake tensor.
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)

    class Spy(OperatorLog):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is call.op:
                self.dtypes = [tensor.dtype for tensor in args[:5]]
            return super().__torch_dispatch__(func, types, args, kwargs)

    call = small_call(rank)
    mode, gpu = FakeTensorMode(), torch.device("cuda", 0)
    tensors = [FakeTensor(mode, t.to("meta"), gpu) for t in call.tensors.values()]
    with mode, Spy() as spy:
        # torch.autocast("cuda") turns itself off where there is no GPU.
        torch.set_autocast_enabled(True)
        try:
            output = call.function(*tensors)
        finally:
            torch.set_autocast_enabled(False)
    half, single = torch.float16, torch.float32
    assert spy.dtypes == [half, single, half, half, single]
    assert (output.dtype, output.device.type) == (half, "cuda")


def test_autocast_leaves_float64_alone(device):
    with torch.autocast(device.type, torch.bfloat16):
        make_call(device, torch.float64).check()


def test_a_packed_layer_trains_under_autocast(device):
    layer = packed_layer(2, device)
    with torch.autocast(device.type, torch.bfloat16):
        input = layer_input(2, device)
        output, (offset, _) = layer(input), layer.predictor(input)
    assert output.dtype == offset.dtype == torch.bfloat16
    output.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize("rank", RANKS)
def test_meta_device(rank):
    call = small_call(rank, "meta")
    models = {"output": call.grad_output, **call.tensors}
    for name, result in call.run().items():
        assert result.is_meta
        assert result.shape == models[name].shape


@pytest.mark.parametrize("rank", RANKS)
def test_inference_mode(backend, device, rank):
    with torch.inference_mode():
        call = small_call(rank, device)
        call.check({"output": call.function(**call.tensors)})
        gradients = call.backward_op(call.grad_output, *call.op_arguments, [True] * 5)
        call.check(dict(zip(NAMES, gradients, strict=True)))


@pytest.mark.parametrize("rank", RANKS)
def test_deepcopy_and_pickle(device, rank):
    layer = packed_layer(rank, device)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.weight.data_ptr() != layer.weight.data_ptr()
        assert_same_results(twin, layer, layer_input(rank, device))


@pytest.mark.parametrize("rank", RANKS)
def test_flops_are_those_of_the_dense_convolution(device, rank):
    def flops(function, wanted):
        with FlopCounterMode(display=False) as counter:
            call.run(wanted, function)
        return counter.get_total_flops()

    def dense(input, _offset, weight, bias, _mask):
        options = (call.stride, call.padding, call.dilation)
        return getattr(torch, f"conv{rank}d")(input, weight, bias, *options)

    call = small_call(rank, device, groups=1)
    for wanted in (["bias"], ["weight"], ["input", "weight"]):
        assert flops(call.function, wanted) == flops(dense, wanted) > 0
    assert flops(call.function, NAMES) == flops(dense, ["input", "weight"])


def test_a_tensor_subclass_sees_the_operator():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    seen, call = [], make_call()
    call.tensors["mask"] = call.tensors["mask"].as_subclass(Watched)
    assert isinstance(call.function(**call.tensors), Watched)
    assert "deformkit.deform_conv2d.default" in seen


def test_a_forked_data_loader_worker_runs_it_after_its_parent_has():
    # In a new process: once any test has started autograd's device threads, PyTorch refuses a
    # backward pass after a fork.
    code = """
        from torch.utils.data import DataLoader
        from conv_cases import make_call

        call = make_call(channels=32, size=(40, 40))
        call.run()
        (found,) = DataLoader(
            [0],
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda _: call.run(),
            timeout=60,
        )
        call.check(found)
        print("checked")
    """
    assert run_python(code).split() == ["checked"]


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param("ddp", marks=pytest.mark.large),
        pytest.param("fsdp", marks=pytest.mark.needs("fully_shard on the CPU")),
    ],
)
def test_two_processes_train_as_one_does(strategy, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = [f"--strategy={strategy}", "--steps=3", f"--save={tmp_path / 'state.pt'}"]
    command = [sys.executable, *launcher, DISTRIBUTED_EXAMPLE, *options]
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)

    example = runpy.run_path(str(DISTRIBUTED_EXAMPLE))
    model = example["make_model"]()
    example["train"](model, 3, torch.device("cpu"))
    assert model[0].predictor.weight.any()
    found = torch.load(tmp_path / "state.pt")
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-4, atol=1e-6)
