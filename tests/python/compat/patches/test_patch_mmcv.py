"""patch_mmcv. `make test` runs this with mmcv-lite, and `make test-mmcv` with the full build."""

import importlib
import importlib.util

import pytest
import torch
from mmcv.cnn import ConvModule, build_conv_layer
from mmcv.cnn.bricks.transformer import BaseTransformerLayer
from mmengine.registry import MODELS

import deformkit
from compat_support import our_operators
from deformkit.compat import mmcv as ours

IS_FULL = importlib.util.find_spec("mmcv._ext") is not None
ATTENTION = "MultiScaleDeformableAttention"
PLACES = {
    "mmcv.ops": "DeformConv2d DeformConv2dPack deform_conv2d ModulatedDeformConv2d "
    f"ModulatedDeformConv2dPack modulated_deform_conv2d {ATTENTION}",
    "mmcv.ops.deform_conv": "DeformConv2d DeformConv2dFunction DeformConv2dPack deform_conv2d",
    "mmcv.ops.modulated_deform_conv": "ModulatedDeformConv2d ModulatedDeformConv2dFunction "
    "ModulatedDeformConv2dPack modulated_deform_conv2d",
    "mmcv.ops.multi_scale_deform_attn": f"{ATTENTION} MultiScaleDeformableAttnFunction",
    "mmcv.cnn.bricks.transformer": ATTENTION,
    "mmcv.ops.saconv": "deform_conv2d",
}


@pytest.fixture
def patched():
    with deformkit.patch_mmcv():
        yield


def switched_names():
    return [
        getattr(importlib.import_module(module), name) is getattr(ours, name)
        for module, names in PLACES.items()
        for name in names.split()
    ]


def test_names_are_switched_and_given_back():
    if IS_FULL:
        assert not any(switched_names())
    before = dict(MODELS.module_dict)
    for _ in range(2):
        with deformkit.patch_mmcv(), deformkit.patch_mmcv():
            assert all(switched_names())
        assert MODELS.module_dict == before
        if IS_FULL:
            assert not any(switched_names())
        else:
            with pytest.raises(ModuleNotFoundError, match="mmcv._ext"):
                importlib.import_module("mmcv.ops")


@pytest.mark.parametrize(
    ("name", "pack"), [("DCN", ours.DeformConv2dPack), ("DCNv2", ours.ModulatedDeformConv2dPack)]
)
def test_configs_build_our_layers(name, pack, patched):
    config = {"type": name, "deform_groups": 2}
    assert type(build_conv_layer(config, 4, 4, kernel_size=3, bias=False)) is pack
    block = ConvModule(4, 6, 3, padding=1, conv_cfg=config, norm_cfg={"type": "BN"})
    assert our_operators(block, torch.randn(33, 4, 5, 5)) == ["deform_conv2d"]
    assert not block.conv.conv_offset.weight.any()


def test_configs_build_our_attention(patched):
    layer = BaseTransformerLayer(
        {"type": ATTENTION, "embed_dims": 8, "num_levels": 1},
        operation_order=("self_attn", "norm"),
    )
    layer.init_weights()
    assert type(layer.attentions[0]) is ours.MultiScaleDeformableAttention
    levels = {"spatial_shapes": torch.tensor([[2, 3]]), "reference_points": torch.rand(1, 6, 1, 2)}
    names = our_operators(lambda: layer(torch.randn(6, 1, 8), **levels))
    assert names == ["multi_scale_deform_attn"]


def test_the_offsets_own_learning_rate_applies(patched):
    from mmengine.optim import DefaultOptimWrapperConstructor

    layer, groups = build_conv_layer({"type": "DCN"}, 2, 2, 3), []
    optimizer = {"optimizer": {"type": "SGD", "lr": 1.0}}
    DefaultOptimWrapperConstructor(optimizer, {"dcn_offset_lr_mult": 0.1}).add_params(groups, layer)
    assert [group.get("lr", 1.0) for group in groups] == [1.0, 0.1, 0.1]


def test_other_operators_work_or_ask_for_the_full_build(patched):
    from mmcv.ops import get_compiler_version, nms, soft_nms

    boxes, scores = torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([0.2, 0.9])
    assert isinstance(get_compiler_version(), str)
    assert nms(boxes, scores, 0.5)[1].tolist() == [1]
    if IS_FULL:
        assert soft_nms(boxes, scores, 0.5)[1].tolist() == [1]
    else:
        with pytest.raises(NotImplementedError, match="softnms needs the full build of mmcv"):
            soft_nms(boxes, scores, 0.5)
