"""Runs the exported forms in real runtimes. `make test-deploy` runs this file."""

import subprocess

import cv2
import ncnn
import onnx
import onnxruntime
import openvino
import pnnx
import pytest
import torch

from conv_cases import layer_input
from deformkit import export_as
from deploy_cases import KINDS, SERVED, check_network, make_case, network
from support import jit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
NAMES = ["in0", "in1", "in2"]


def onnx_file(tmp_path, model, inputs, dynamo, axes=(), opset=17, form="grid_sample"):
    path, names = str(tmp_path / "model.onnx"), NAMES[: len(inputs)]
    options = {"input_names": names, "opset_version": opset, "dynamo": dynamo, "verbose": False}
    if axes and dynamo:
        options["dynamic_shapes"] = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in names]
    elif axes:
        options["dynamic_axes"] = {name: {a: f"{name}_{a}" for a in axes} for name in names}
    with export_as(form):
        torch.onnx.export(model, inputs, path, external_data=False, **options)
    onnx.checker.check_model(path, full_check=True)
    # The newer exporter writes a later opset where it cannot convert to the one asked for.
    assert {entry.domain: entry.version for entry in onnx.load(path).opset_import} == {"": opset}
    return path


def run_onnx_runtime(path, inputs):
    feed = {name: tensor.numpy() for name, tensor in zip(NAMES, inputs, strict=False)}
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


@both_exporters
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_runtime_at_other_sizes(tmp_path, kind, dynamo):
    case, larger, opset = make_case(kind), make_case(kind, grow=1), 20 if kind == "3d" else 17
    path = onnx_file(tmp_path, case.model, case.inputs, dynamo, case.axes, opset)
    larger.check(run_onnx_runtime(path, larger.inputs))


@both_exporters
def test_onnx_runtime_runs_a_network_at_other_sizes(tmp_path, dynamo):
    model, larger = network(), layer_input(2, batch=2, grow=3)
    path = onnx_file(tmp_path, model, (layer_input(2),), dynamo, axes=(0, 2, 3))
    check_network(model, larger, run_onnx_runtime(path, [larger]))


def test_a_program_that_was_exported_earlier_gets_the_form(tmp_path):
    model, input = network(), layer_input(2)
    path = onnx_file(tmp_path, torch.export.export(model, (input,)), (input,), dynamo=True)
    check_network(model, input, run_onnx_runtime(path, [input]))


@both_exporters
def test_torchvision_s_form_in_onnx_is_deform_conv(tmp_path, dynamo):
    model, input = network(), layer_input(2)
    path = onnx_file(tmp_path, model, (input,), dynamo, opset=20, form="torchvision")
    assert "DeformConv" in [node.op_type for node in onnx.load(path).graph.node]
    check_network(model, input, run_onnx_runtime(path, [input]))


@pytest.mark.parametrize(("kind", "least"), [("2d", 16), ("3d", 20)])
def test_an_opset_without_grid_sample_is_refused(tmp_path, kind, least):
    case = make_case(kind)
    with pytest.raises(RuntimeError, match=f"Pass opset_version={least} or later"):
        onnx_file(tmp_path, case.model, case.inputs, dynamo=False, opset=least - 1)


def run_opencv(path, inputs):
    net = cv2.dnn.readNetFromONNX(path)
    for name, tensor in zip(NAMES, inputs, strict=False):
        net.setInput(cv2.Mat(tensor.numpy(), wrap_channels=False), name)
    return net.forward()


@both_exporters
@pytest.mark.parametrize("kind", KINDS)
def test_opencv(tmp_path, kind, dynamo):
    case = make_case(kind)
    path = onnx_file(tmp_path, case.model, case.inputs, dynamo, opset=20 if kind == "3d" else 17)
    case.check(run_opencv(path, case.inputs))


@both_exporters
def test_opencv_runs_a_network_at_other_sizes(tmp_path, dynamo):
    model, larger = network(), layer_input(2, batch=2, grow=3)
    path = onnx_file(tmp_path, model, (layer_input(2),), dynamo, axes=(0, 2, 3))
    check_network(model, larger, run_opencv(path, [larger]))


def run_openvino(form, converted, inputs):
    has_node = any(op.get_type_name() == "DeformableConvolution" for op in converted.get_ops())
    assert has_node == (form == "torchvision")
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled([tensor.numpy() for tensor in inputs])[0]


@pytest.mark.parametrize(
    ("form", "kind"),
    # OpenVINO has no GridSample in 3D.
    [(form, kind) for form, kind in SERVED if kind != "3d"],
)
def test_openvino_at_other_sizes(form, kind, public_jit):
    case, larger = make_case(kind), make_case(kind, grow=1)
    with export_as(form):
        converted = openvino.convert_model(case.model, example_input=case.inputs)
    larger.check(run_openvino(form, converted, larger.inputs))


@pytest.mark.parametrize("form", ["torchvision", "grid_sample"])
def test_openvino_from_an_exported_program(form):
    model, input = network(), layer_input(2)
    with export_as(form):
        program = torch.export.export(model, (input,))
    check_network(model, input, run_openvino(form, openvino.convert_model(program), [input]))


@pytest.mark.parametrize("form", ["torchvision", "grid_sample"])
@pytest.mark.parametrize(
    "changes", [{}, {"modulated": False, "bias": False, "stride": 1, "padding": "same"}], ids=str
)
def test_openvino_runs_a_network_at_other_sizes(form, changes, public_jit):
    model, larger = network(**changes), layer_input(2, batch=2, grow=3)
    with export_as(form):
        converted = openvino.convert_model(model, example_input=layer_input(2))
    check_network(model, larger, run_openvino(form, converted, [larger]))


def run_ncnn(tmp_path, model, inputs):
    """ncnn's tensors have no batch axis."""
    with export_as("grid_sample"):
        jit.trace(model, inputs).save(str(tmp_path / "model.pt"))
    shapes = ",".join(str(list(tensor.shape)) for tensor in inputs).replace(" ", "")
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}", "fp16=0"]
    subprocess.run(command, cwd=tmp_path, check=True)
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    assert net.load_param(str(tmp_path / "model.ncnn.param")) == 0
    assert net.load_model(str(tmp_path / "model.ncnn.bin")) == 0
    with net.create_extractor() as extractor:
        for name, tensor in zip(NAMES, inputs, strict=False):
            extractor.input(name, ncnn.Mat(tensor[0].numpy()).clone())
        status, output = extractor.extract("out0")
        assert status == 0
        return torch.tensor(output.numpy()).unsqueeze(0)


# The others need tensors of more axes than ncnn has.
@pytest.mark.parametrize("kind", ["1d", "2d"])
def test_ncnn(tmp_path, kind):
    case = make_case(kind, batch=1)
    case.check(run_ncnn(tmp_path, case.model, case.inputs))


@pytest.mark.parametrize("groups", [1, 2])
def test_ncnn_runs_a_network(tmp_path, groups):
    model, input = network(groups=groups, offset_groups=groups), layer_input(2, batch=1)
    check_network(model, input, run_ncnn(tmp_path, model, (input,)))
