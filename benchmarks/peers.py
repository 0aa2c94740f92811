"""Other libraries' 2D deformable convolutions, each set up as its users would for best speed."""

import os
import sys

import torch

from deformkit._cli.bench.cases import Call, ConvCase, Tensors

_ACTIVATIONS = ("input", "offset", "mask")


def mmcv(case: ConvCase, tensors: Tensors) -> Call:
    from mmcv.ops import modulated_deform_conv2d

    geometry = case.stride, case.padding, case.dilation, case.groups, case.offset_groups
    input, offset, weight, bias, mask = tensors.values()
    return lambda: modulated_deform_conv2d(input, offset, mask, weight, bias, *geometry)


def onnx_runtime(case: ConvCase, tensors: Tensors) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    feed = {name: arrays[name] for name in _ACTIVATIONS}
    node = helper.make_node(
        "DeformConv",
        ["input", "weight", "offset", "bias", "mask"],
        ["output"],
        strides=[case.stride] * 2,
        dilations=[case.dilation] * 2,
        pads=[case.padding] * 4,
        group=case.groups,
        offset_group=case.offset_groups,
    )
    graph = helper.make_graph(
        [node],
        case.name,
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(arrays[name], name) for name in ("weight", "bias")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def openvino(case: ConvCase, tensors: Tensors) -> Call:
    # Importing OpenVINO reports to its makers, unless their telemetry package seems absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino
    from openvino import opset8

    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    feed = [arrays[name] for name in _ACTIVATIONS]
    input, offset, mask = (opset8.parameter(array.shape, array.dtype) for array in feed)
    convolution = opset8.deformable_convolution(
        input,
        offset,
        opset8.constant(arrays["weight"]),
        strides=[case.stride] * 2,
        pads_begin=[case.padding] * 2,
        pads_end=[case.padding] * 2,
        dilations=[case.dilation] * 2,
        mask=mask,
        group=case.groups,
        deformable_group=case.offset_groups,
        bilinear_interpolation_pad=True,
    )
    output = opset8.add(convolution, opset8.constant(arrays["bias"].reshape(1, -1, 1, 1)))
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        # Left alone, it computes in bfloat16 on a CPU that has it.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    model = openvino.Model([output], [input, offset, mask])
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])
