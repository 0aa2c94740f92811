"""Files that mmcv exports, against its own kernels. `make test-onnx-exporters` runs this."""

import io

import onnx
import pytest
import torch
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

from deformkit_onnx import optimize
from graphs import assert_computes

OPTIONS = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2, "deform_groups": 2}


class DyHead(torch.nn.Module):
    """Its offsets and mask come from a map that is larger than its output."""

    def __init__(self):
        super().__init__()
        self.predict = torch.nn.Conv2d(4, 27, 3, padding=1)
        self.layer = ops.ModulatedDeformConv2d(4, 6, 3, stride=2, padding=1, bias=False)

    def forward(self, image):
        predicted = self.predict(image)
        return self.layer(image, predicted[:, :18].contiguous(), predicted[:, 18:].sigmoid())


class AttentionNode(torch.autograd.Function):
    """mmcv computes it, and mmdeploy gives it this name."""

    @staticmethod
    def forward(_, value, shapes, starts, locations, weights):
        return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)

    @staticmethod
    def symbolic(g, *inputs):
        return g.op("mmdeploy::MMCVMultiScaleDeformableAttention", *inputs, im2col_step_i=64)


class Attention(torch.nn.Module):
    def forward(self, image):
        value = image.flatten(2).transpose(1, 2).reshape(-1, 63, 2, 2)
        locations = image[:, :, :, :6].reshape(-1, 7, 2, 2, 3, 2) * 0.4 + 0.5
        shapes, starts = torch.tensor([[6, 8], [5, 3]]), torch.tensor([0, 48])
        return AttentionNode.apply(value, shapes, starts, locations, locations[..., 0].cos())


MODULES = {
    "DCN": lambda: ops.DeformConv2dPack(4, 6, 3, **OPTIONS),
    "DCNv2": lambda: ops.ModulatedDeformConv2dPack(4, 6, 3, **OPTIONS),
    "DyHead": DyHead,
    "attention": Attention,
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", MODULES)
def test_an_export_computes_what_mmcv_does(name, is_dynamic):
    torch.manual_seed(0)
    module, image = MODULES[name]().eval().requires_grad_(False), torch.randn(2, 4, 7, 9)
    for parameter in module.parameters():
        parameter.normal_(0, 0.5)
    axes = {0: "batch"} if name == "attention" else {0: "batch", 2: "height", 3: "width"}
    options = {"input_names": ["image"], "dynamic_axes": {"image": axes} if is_dynamic else None}
    torch.onnx.export(
        module, (image,), file := io.BytesIO(), dynamo=False, opset_version=11, **options
    )
    model = onnx.load_from_string(file.getvalue())
    assert any(node.op_type.startswith("MMCV") for node in model.graph.node)
    if is_dynamic:
        image = torch.randn(3, 4, *((7, 9) if name == "attention" else (12, 10)))
    expected = module.double()(image.double()).numpy()
    assert_computes(optimize(model), {"image": image.numpy()}, expected)
