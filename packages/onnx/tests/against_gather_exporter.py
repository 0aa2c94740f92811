"""Files as BiRefNet's are made: exported as gathers, then simplified or converted to float16.
`make test-onnx-exporters` runs this.
"""

import io

import deform_conv2d_onnx_exporter
import onnx
import onnxslim
import pytest
import torch
from onnxconverter_common import float16
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType
from torchvision.ops import deform_conv2d

from deformkit_onnx import optimize
from graphs import assert_computes, op_types

# It looks for this where PyTorch had it before 2.9.
deform_conv2d_onnx_exporter.JitScalarType = JitScalarType


class Branches(torch.nn.Module):
    """Layers of several sizes read one input, and each has a batch norm."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(6, 4, k, k) for k in (1, 3, 7))
        self.norm = torch.nn.BatchNorm2d(6)
        self.norm.bias.data.normal_()

    def forward(self, image, *others):
        """The others are an offset and a mask for each layer."""
        layers = zip((0, 1, 3), self.weights, others[::2], others[1::2], strict=True)
        sums = [deform_conv2d(image, o, w, padding=p, mask=m) for p, w, o, m in layers]
        return torch.cat([self.norm(each).relu() for each in sums], 1)


def halved(model):
    return float16.convert_float_to_float16(model)


@pytest.mark.parametrize("steps", [[], [onnxslim.slim], [halved], [onnxslim.slim, halved]])
@pytest.mark.parametrize("use_gathernd", [True, False])
def test_each_layer_becomes_one_node(use_gathernd, steps):
    torch.manual_seed(0)
    deform_conv2d_onnx_exporter.register_deform_conv2d_onnx_op(use_gathernd=use_gathernd)
    module = Branches().eval().requires_grad_(False)
    inputs = tuple(torch.randn(2, channels, 9, 11).half() for channels in (4, 2, 1, 18, 9, 98, 49))
    names = [f"input{index}" for index in range(len(inputs))]
    options = {"dynamo": False, "opset_version": 17, "input_names": names}
    torch.onnx.export(module, tuple(t.float() for t in inputs), file := io.BytesIO(), **options)
    model = onnx.load_from_string(file.getvalue())
    for step in steps:
        model = step(model)

    model = optimize(model)
    assert op_types(model).count("DeformConv") == 3
    dtype = torch.float16 if halved in steps else torch.float32
    feed = {name: tensor.to(dtype).numpy() for name, tensor in zip(names, inputs, strict=True)}
    assert_computes(model, feed, module.double()(*(t.double() for t in inputs)).numpy())
