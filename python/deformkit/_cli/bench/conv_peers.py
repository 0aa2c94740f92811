"""Other libraries' 2D deformable convolutions, each set up as its users would for best speed."""

import os
import sys
from typing import Protocol

import torch

from deformkit._cli.bench.case import FORWARD, Call, Contestant, Settings, Tensors

TORCHVISION = "torchvision"
ONNX_RUNTIME = "onnxruntime"
_ACTIVATIONS = ("input", "offset", "mask")


class Layer(Protocol):
    """What a peer needs to know about a case, besides its tensors."""

    @property
    def name(self) -> str: ...
    @property
    def stride(self) -> int: ...
    @property
    def padding(self) -> int: ...
    @property
    def dilation(self) -> int: ...
    @property
    def groups(self) -> int: ...
    @property
    def offset_groups(self) -> int: ...


def _torchvision(case: Layer, tensors: Tensors, settings: Settings) -> Call:
    from torchvision.ops import deform_conv2d

    if settings.dtype == "bfloat16":
        # It has no bfloat16, so it runs in float16, which is as wide.
        for name, tensor in tensors.items():
            tensors[name] = tensor.detach().half().requires_grad_(tensor.requires_grad)
    input, offset, mask, weight, bias = tensors.values()
    geometry = case.stride, case.padding, case.dilation
    return lambda: deform_conv2d(input, offset, weight, bias, *geometry, mask)


def _mmcv(case: Layer, tensors: Tensors, settings: Settings) -> Call:
    from mmcv.ops import modulated_deform_conv2d

    geometry = case.stride, case.padding, case.dilation, case.groups, case.offset_groups
    return lambda: modulated_deform_conv2d(*tensors.values(), *geometry)


def _onnx_runtime(case: Layer, tensors: Tensors, settings: Settings) -> Call:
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
    options.intra_op_num_threads = settings.threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino(case: Layer, tensors: Tensors, settings: Settings) -> Call:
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
        "INFERENCE_NUM_THREADS": settings.threads,
        # Left alone, it computes in bfloat16 on a CPU that has it.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    model = openvino.Model([output], [input, offset, mask])
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])


def _plain_cpu_float(settings: Settings) -> bool:
    return (settings.device, settings.dtype, settings.channels_last) == ("cpu", "float32", False)


PEERS = (
    Contestant(TORCHVISION, _torchvision, ("torchvision",), preloads=("torchvision",)),
    Contestant(
        ONNX_RUNTIME,
        _onnx_runtime,
        ("onnxruntime", "onnx"),
        passes=(FORWARD,),
        supports=_plain_cpu_float,
    ),
    Contestant("openvino", _openvino, ("openvino",), passes=(FORWARD,), supports=_plain_cpu_float),
    Contestant(
        "mmcv",
        _mmcv,
        ("mmcv._ext",),  # mmcv-lite has the package, and no kernels.
        preloads=("mmcv.ops",),
        supports=lambda settings: settings.dtype != "bfloat16" and not settings.channels_last,
    ),
)
