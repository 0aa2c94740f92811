"""The files that PyTorch and deformkit really write."""

import io
import warnings

import deformkit
import onnx
import onnx_ir as ir
import pytest
import torch
from transformers.models.deformable_detr import modeling_deformable_detr

from deformkit_onnx._rewrite import rewrite
from graphs import assert_computes, op_types


class Pyramid(torch.nn.Module):
    """Each pixel of the second level asks, as in an encoder."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.predict = attend, torch.nn.Linear(8, 2 * 2 * 3 * 3)

    def forward(self, image):
        maps = [torch.nn.functional.avg_pool2d(image, size) for size in (8, 16)]
        pixels = [level.flatten(2).transpose(1, 2) for level in maps]
        value = torch.cat(pixels, 1).tanh().reshape(image.shape[0], -1, 2, 4)
        predicted = self.predict(8 * pixels[1]).reshape(image.shape[0], -1, 2, 2, 3, 3)
        sizes = [tuple(level.shape[2:]) for level in maps]
        return self.attend(value, sizes, predicted[..., :2] + 0.5, predicted[..., 2].tanh())


def of_transformers(value, sizes, locations, weights):
    core = modeling_deformable_detr.MultiScaleDeformableAttention()
    return core(value, None, sizes, None, locations, weights, 64)


def with_tensor_shapes(value, sizes, locations, weights):
    sides = [torch.full((1,), side, dtype=torch.int64) for size in sizes for side in size]
    return deformkit.multi_scale_deform_attn(
        value, torch.cat(sides).view(-1, 2), locations, weights
    )


class Aggregation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = deformkit.DeformAggregate2d(8, 3, padding=1, groups=2)

    def forward(self, image):
        return self.layer(torch.nn.functional.avg_pool2d(image, 8).permute(0, 2, 3, 1))


def convolution(**options):
    layer = deformkit.PackedDeformConv2d(8, 4, (2, 3), groups=2, offset_groups=2, **options)
    return torch.nn.Sequential(torch.nn.AvgPool2d(8), layer)


MODELS = {
    "transformers": (lambda: Pyramid(of_transformers), "DeformAttention2"),
    "attention": (lambda: Pyramid(deformkit.multi_scale_deform_attn), "DeformAttention2"),
    "attention of gathers": (lambda: Pyramid(with_tensor_shapes), "DeformAttention2"),
    "aggregation": (Aggregation, "DeformAttention1"),
    "convolution": (lambda: convolution(padding=(1, 2), dilation=(2, 1)), "DeformConv"),
    "strided convolution": (lambda: convolution(stride=2, padding=1), "DeformConv"),
}


def exported(module, image, dynamo, is_dynamic):
    with warnings.catch_warnings(action="ignore"), deformkit.export_as("grid_sample"):
        if dynamo:
            shapes = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)] if is_dynamic else None
            options = {"input_names": ["image"], "dynamic_shapes": shapes, "verbose": False}
            return torch.onnx.export(module, (image,), **options).model_proto
        axes = {"image": {0: "batch", 2: "height", 3: "width"}} if is_dynamic else None
        options = {"input_names": ["image"], "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(module, (image,), file := io.BytesIO(), dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())


EXPORTS = [
    pytest.param(False, False, id="TorchScript"),
    pytest.param(False, True, id="TorchScript, dynamic"),
    pytest.param(True, False, id="torch.export"),
    pytest.param(True, True, id="torch.export, dynamic", marks=pytest.mark.large),
]


@pytest.mark.parametrize(("dynamo", "is_dynamic"), EXPORTS)
@pytest.mark.parametrize("name", MODELS)
def test_an_export_is_rewritten(name, dynamo, is_dynamic):
    torch.manual_seed(0)
    make, node = MODELS[name]
    module, image = make().eval().requires_grad_(False), torch.randn(2, 8, 64, 96)
    for parameter in module.parameters():
        parameter.normal_(0, 0.5)
    model = ir.from_proto(exported(module, image, dynamo, is_dynamic))
    (outcome,) = rewrite(model)
    assert outcome.is_replaced, outcome.text
    model = ir.to_proto(model)
    assert "GridSample" not in op_types(model)
    assert op_types(model).count(node) == 1
    onnx.checker.check_model(model, full_check=True)
    image = torch.randn(3, 8, 88, 56) if is_dynamic else image
    assert_computes(model, {"image": image.numpy()}, module.double()(image.double()).numpy())
