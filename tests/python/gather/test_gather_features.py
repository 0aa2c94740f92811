"""Aggregation and attention under PyTorch's transforms, compilers and exporters."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import deformkit
from gather_cases import VARIANTS, make_call
from support import FLOAT16, OperatorLog, assert_near, jit

every_variant = pytest.mark.parametrize("variant", VARIANTS)


class Aggregation(torch.nn.Module):
    def forward(self, input, offset, mask):
        return deformkit.deform_aggregate2d(input, offset, mask, (3, 2), 1, (1, 1), (1, 2), 2, 1.5)


class ListAttention(torch.nn.Module):
    """Takes its shapes from its feature maps, as detectors do."""

    def forward(self, fine, coarse, locations, weights):
        value = torch.cat([fine.flatten(1, 2), coarse.flatten(1, 2)], 1)
        shapes = [(fine.shape[1], fine.shape[2]), (coarse.shape[1], coarse.shape[2])]
        return deformkit.multi_scale_deform_attn(value, shapes, locations, weights)


class TensorAttention(torch.nn.Module):
    def forward(self, value, shapes, locations, weights):
        return deformkit.multi_scale_deform_attn(value, shapes, locations, weights)


def model_case(variant, device, grow=0):
    """A module, its inputs, each input's dynamic axes and the right output."""
    if variant == "aggregate":
        geometry = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 2)}
        call = make_call(variant, device, batch=3 + grow, size=(5 + grow, 7 + grow), **geometry)
        return Aggregation(), tuple(call.tensors), [(0, 1, 2)] * 3, call.reference()["output"]
    shapes = [(9 + grow, 11 + 2 * grow), (6 + grow, 8 + grow)]
    call = make_call(variant, device, batch=4 + grow, shapes=shapes, queries=13 + grow)
    (value, *rest), expected = call.tensors, call.reference()["output"]
    if variant == "attention-tensor":
        inputs = (value, call.options["spatial_shapes"], *rest)
        return TensorAttention(), inputs, [(0, 1), (), (0, 1), (0, 1)], expected
    levels = zip(value.split([h * w for h, w in shapes], 1), shapes, strict=True)
    maps = [level.unflatten(1, shape).clone() for level, shape in levels]
    return ListAttention(), (*maps, *rest), [(0, 1, 2), (0, 1, 2), (0, 1), (0, 1)], expected


def dynamic_shapes(axes):
    return tuple(dict.fromkeys(numbers, torch.export.Dim.DYNAMIC) for numbers in axes)


@every_variant
def test_derivatives_of_every_kind(device, variant):
    call = make_call(variant, device, torch.float64, batch=1)
    options = {"fast_mode": True, "nondet_tol": 0 if device.type == "cpu" else 1e-12}
    assert torch.autograd.gradcheck(call.function, call.leaves(), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call.function, call.leaves(), **options)


@every_variant
def test_a_plain_backward_stays_fused(device, variant):
    call = make_call(variant, device)
    with OperatorLog() as log:
        call.run()
    names = [name for name in log.names if name not in ("aten::detach", "aten::is_same_size")]
    assert names == [f"deformkit::{call.name}", f"deformkit::{call.name}_backward"]


@every_variant
def test_vmap_and_per_sample_gradients(device, variant):
    call = make_call(variant, device, batch=3)
    samples = [tensor.unsqueeze(1) for tensor in (*call.tensors, call.grad_output)]

    def loss(value, coordinates, weights, pull):
        return (call.function(value, coordinates, weights) * pull).sum()

    output = torch.vmap(call.function)(*samples[:3])
    gradients = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*samples)
    for found, expected in zip((output, *gradients), call.reference().values(), strict=True):
        assert_near(found.squeeze(1), expected)


@every_variant
@pytest.mark.parametrize("dtype", [FLOAT16, torch.bfloat16])
def test_autocast_lowers_only_the_sampled_tensor(device, variant, dtype):
    call = make_call(variant, device)
    with torch.autocast(device.type, dtype):
        found = call.function(*call.tensors)
    assert found.dtype == dtype
    assert torch.equal(found, call.function(call.tensors[0].to(dtype), *call.tensors[1:]))


@every_variant
@pytest.mark.needs("torch.library.opcheck")
def test_opcheck(device, variant):
    call = make_call(variant, device)
    torch.library.opcheck(call.op, (*call.leaves(), *call.op_options))
    arguments = (call.grad_output, *call.tensors, *call.op_options, [True, False, True])
    torch.library.opcheck(
        call.backward_op, arguments, test_utils=("test_schema", "test_faketensor")
    )


@every_variant
def test_meta_inference_mode_checkpointing_and_flops(device, variant):
    call = make_call(variant, device)
    on_meta = make_call(variant, "cpu").function(*(t.to("meta") for t in call.tensors))
    assert on_meta.shape == call.grad_output.shape
    with torch.inference_mode():
        call.check({"output": call.function(*call.tensors)})
    call.check(call.run(function=lambda *t: checkpoint(call.function, *t, use_reentrant=False)))
    with FlopCounterMode(display=False) as counter:
        call.run()
    # Both variants have six points, and the backward pass does the forward's work twice.
    assert counter.get_total_flops() == 3 * 2 * 6 * call.grad_output.numel()


@every_variant
def test_compile_serves_every_size_with_one_graph(device, variant):
    torch.compiler.reset()
    model = model_case(variant, device)[0]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for grow in (11, 14):
        _, inputs, _, expected = model_case(variant, device, grow)
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
        with torch._dynamo.config.patch(error_on_recompile=grow == 14):
            output = compiled(*inputs)
        assert_near(output, expected)
        found, eager = (torch.autograd.grad(y.sum(), leaves) for y in (output, model(*inputs)))
        torch.testing.assert_close(found, eager)


@every_variant
@pytest.mark.needs("Dim.DYNAMIC in torch.export")
def test_export_saved_and_loaded(device, variant):
    model, inputs, axes, _ = model_case(variant, device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes(axes)), file)
    file.seek(0)
    _, inputs, _, expected = model_case(variant, device, grow=2)
    assert_near(torch.export.load(file).module()(*inputs), expected)


@every_variant
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_saved_and_loaded(device, variant, how):
    model, inputs, _, _ = model_case(variant, device)
    file = io.BytesIO()
    jit.save(jit.script(model) if how == "script" else jit.trace(model, inputs), file)
    file.seek(0)
    _, inputs, _, expected = model_case(variant, device, grow=2)
    assert_near(jit.load(file)(*inputs), expected)


@every_variant
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_runs_the_export_at_other_sizes(variant, dynamo, tmp_path):
    import onnxruntime  # Here, so that the other tests run on a GPU machine that lacks it.

    model, inputs, axes, _ = model_case(variant, "cpu")
    names, path = [f"input{index}" for index in range(len(inputs))], str(tmp_path / "model.onnx")
    named_axes = {n: {axis: f"{n}_{axis}" for axis in a} for n, a in zip(names, axes, strict=True)}
    dynamic = {"dynamic_shapes": dynamic_shapes(axes)} if dynamo else {"dynamic_axes": named_axes}
    torch.onnx.export(model.eval(), inputs, path, input_names=names, dynamo=dynamo, **dynamic)
    _, inputs, _, expected = model_case(variant, "cpu", grow=2)
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    assert_near(torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feed)[0]), expected)
