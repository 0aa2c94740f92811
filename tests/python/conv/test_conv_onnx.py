"""Export to ONNX under both exporters, and ONNX's own cases for DeformConv."""

import importlib

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from conv_cases import layer_input, make_call, packed_layer, small_call
from deformkit import DeformConv2d
from deformkit._torch_version import OPSET_20
from older_torch import lacks
from support import assert_near, jit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
NEEDS_OPSET_20 = pytest.mark.needs(OPSET_20)
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class CallModel(nn.Module):
    """Takes a call's tensors, those that it has, as inputs."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.given = {name: t for name, t in call.tensors.items() if t is not None}

    def forward(self, *tensors):
        named = dict(zip(self.given, tensors, strict=True))
        return self.call.function(**{**self.call.tensors, **named})


def export(model, inputs, tmp_path, **options):
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(model, inputs, path, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    return path


def node_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_inputs(), inputs, strict=True)
    return torch.from_numpy(session.run(None, {slot.name: t.numpy() for slot, t in pairs})[0])


def dynamic(rank, dynamo):
    axes = {axis: f"axis{axis}" for axis in (0, *range(2, rank + 2))}
    if dynamo:
        return {"dynamic_shapes": [axes]}
    return {"dynamo": False, "input_names": ["input"], "dynamic_axes": {"input": axes}}


@both_exporters
@pytest.mark.parametrize("rank", [1, 2, pytest.param(3, marks=NEEDS_OPSET_20)])
def test_a_plain_export_runs_at_other_sizes(tmp_path, rank, dynamo):
    model = nn.Sequential(
        packed_layer(rank),
        getattr(nn, f"Conv{rank}d")(6, 4, 1),
        packed_layer(rank, stride=1, padding="same", bias=False, modulated=rank == 2),
    ).eval()
    path = export(model, (layer_input(rank),), tmp_path, **dynamic(rank, dynamo))
    assert node_types(path).count("GridSample" if rank == 3 else "DeformConv") == 2
    other = layer_input(rank, batch=2, grow=3)
    assert_near(run(path, other), model(other))


@pytest.mark.parametrize(
    ("rank", "opset", "dynamo"),
    [(2, 19, True), (2, 19, False), (2, 22, True), (2, 20, False), (3, 20, True), (3, 20, False)],
)
def test_geometry_and_far_offsets_arrive(tmp_path, rank, opset, dynamo):
    call = small_call(rank, offset_groups=4, bias=opset != 19, mask=opset == 19)
    call.tensors["offset"][0, :2, 0] = 1e30
    model = CallModel(call).eval()
    path = export(model, tuple(model.given.values()), tmp_path, opset_version=opset, dynamo=dynamo)
    call.check({"output": run(path, *model.given.values())})


@both_exporters
def test_float32_offsets_beside_a_float16_input_are_not_rounded(tmp_path, dynamo):
    call = make_call(dtype=torch.float16, offset_dtype=torch.float32, bias=False)
    model = CallModel(call).eval()
    path = export(model, tuple(model.given.values()), tmp_path, dynamo=dynamo)
    graph = onnx.load(path).graph
    (node,) = [node for node in graph.node if node.op_type == "DeformConv"]
    assert node.input[2] == graph.input[1].name
    call.check({"output": run(path, *model.given.values())})


@both_exporters
@pytest.mark.parametrize(("rank", "least"), [(1, 19), (2, 19), (3, 20)])
def test_an_opset_that_is_too_old_is_refused(tmp_path, rank, least, dynamo):
    model, options = packed_layer(rank).eval(), {"opset_version": least - 1, "dynamo": dynamo}
    advice = f"Pass opset_version={least} or later"
    if least == 20 and lacks(OPSET_20):
        advice = "needs PyTorch 2.4 or later"
    with pytest.raises(RuntimeError, match=advice):
        export(model, (layer_input(rank),), tmp_path, **options)


@both_exporters
@pytest.mark.parametrize("layer", ["1d", "2d", "packed 3d"])
@pytest.mark.needs("ONNX export with dynamo=True")
def test_bfloat16_needs_opset_22(tmp_path, layer, dynamo):
    if layer == "packed 3d":
        model, inputs = packed_layer(3).bfloat16(), (layer_input(3).bfloat16(),)
    else:
        model = CallModel(small_call(int(layer[0]), dtype=torch.bfloat16))
        inputs = tuple(model.given.values())
    with pytest.raises(RuntimeError, match="in bfloat16 .* Pass opset_version=22 or later"):
        export(model.eval(), inputs, tmp_path, opset_version=20, dynamo=dynamo)
    if dynamo:
        export(model, inputs, tmp_path, opset_version=22)


def test_bfloat16_in_3d_is_widened_and_needs_no_later_opset(tmp_path):
    model = CallModel(small_call(3, dtype=torch.bfloat16)).eval()
    path = export(model, tuple(model.given.values()), tmp_path, opset_version=20)
    assert "GridSample" in node_types(path)


@both_exporters
@pytest.mark.parametrize(("bias", "mask"), [(False, False), (True, False), (False, True)])
def test_no_input_of_the_node_has_an_empty_name(tmp_path, bias, mask, dynamo):
    call = small_call(2, bias=bias, mask=mask)
    model = CallModel(call).eval()
    path = export(model, tuple(model.given.values()), tmp_path, dynamo=dynamo)
    (node,) = [node for node in onnx.load(path).graph.node if node.op_type == "DeformConv"]
    assert all(node.input)
    assert len(node.input) == (5 if mask else 3 + bias)
    call.check({"output": run(path, *model.given.values())})


@pytest.mark.needs("ONNX export with dynamo=True")
def test_a_program_that_was_exported_earlier(tmp_path):
    model, input = packed_layer(2).eval(), layer_input(2)
    path = export(torch.export.export(model, (input,)), (), tmp_path)
    assert "DeformConv" in node_types(path)
    assert_near(run(path, input), model(input))


def test_the_older_exporter_counts_the_channels_of_chunks(tmp_path):
    class Chunked(DeformConv2d):
        def forward(self, input):
            first, second, mask = input.repeat(1, 3, 1, 1).chunk(3, 1)
            return super().forward(input, torch.cat([first, second], 1), mask)

    model, other = Chunked(4, 6, 1).eval(), layer_input(2, batch=2, grow=3)
    path = export(model, (layer_input(2),), tmp_path, **dynamic(2, dynamo=False))
    assert_near(run(path, other), model(other))


def test_a_traced_module(tmp_path):
    model, input = packed_layer(2).eval(), layer_input(2)
    path = export(jit.trace(model, input), (input,), tmp_path, dynamo=False)
    assert "DeformConv" in node_types(path)
    assert_near(run(path, input), model(input))


def test_onnx_node_cases(backend, device):
    cases = importlib.import_module("onnx.backend.test.case.node")
    importlib.import_module("onnx.backend.test.case.node.deformconv")
    found = [case for case in cases._NodeTestCases if "deform_conv" in case.name]
    assert len(found) >= 4
    for case in found:
        (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        tensors = [torch.from_numpy(array).to(device) for array in inputs]
        input, weight, offset, bias, mask = tensors + [None] * (5 - len(tensors))
        geometry = [options.get(name, [1, 1]) for name in ("strides", "dilations")]
        geometry.insert(1, options.get("pads", [0] * 4))
        output = torch.ops.deformkit.deform_conv2d(
            input, offset, weight, bias, mask, *geometry, True
        )
        assert_near(output, torch.from_numpy(expected), case.name)
