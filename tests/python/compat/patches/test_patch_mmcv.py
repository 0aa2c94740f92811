"""The patch on mmcv. `make test` runs this with mmcv-lite, and `make test-mmcv` with full mmcv."""

import copy
import importlib.util
import pickle

import pytest
import torch
import torchvision

import deformkit
from compat_support import assert_same, our_operators, randomise, results
from support import assert_near, run_python

IS_FULL = importlib.util.find_spec("mmcv._ext") is not None
# Inside, across every border, outside, a point, and turned inside out. Image 1 has none.
ROIS = torch.tensor(
    [
        [2, 3.25, 2.5, 15.5, 11.25],
        [0, -7, -5.5, 31, 25],
        [2, 40, 40, 45, 47],
        [0, 4.25, 4.25, 4.25, 4.25],
        [2, 9, 3, 2.25, 8],
        [0, 0.25, 0.25, 3, 2.75],
    ],
    dtype=torch.float64,
)


pytestmark = pytest.mark.filterwarnings("error:deformkit left")


@pytest.fixture(scope="module")
def ops():
    with deformkit.patch():
        import mmcv.ops

        yield mmcv.ops


@pytest.mark.parametrize("ratio", [0, 3])
def test_pooling_without_offsets_is_roi_align(ratio, ops):
    x, rois = torch.randn(3, 2, 7, 9, dtype=torch.float64), ROIS[[0, 1, 2, 3, 5]]
    expected = results(lambda x: torchvision.ops.roi_align(x, rois, (2, 3), 0.5, ratio, True), x)
    assert_near(
        ops.deform_roi_pool(x, rois, x.new_zeros(0), (2, 3), 0.5, ratio), expected["output"]
    )
    for layer in (ops.DeformRoIPool((2, 3), 0.5, ratio), ops.RoIAlign((2, 3), 0.5, ratio)):
        assert_same(results(lambda x, layer=layer: layer(x, rois), x), expected)
        empty = results(lambda x, layer=layer: layer(x, rois[:0]), x)
        assert empty["output"].shape == (0, 2, 2, 3)
        assert not empty["argument 0"].any()
        # A full mmcv keeps its own RoIAlign, which has no bfloat16.
        if not (IS_FULL and isinstance(layer, ops.RoIAlign)):
            assert layer(x.bfloat16(), rois.float()).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"])
def test_pooling_layers_train_under_autocast(name, ops):
    layer, x = randomise(getattr(ops, name)(3, 2, 8, 0.5)), torch.randn(3, 2, 7, 9)
    with torch.autocast("cpu"):
        found = results(layer, x, ROIS.float())
    assert all(found[name].any() for name, _ in layer.named_parameters())


def test_nms(ops):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 10, 10]])
    scores = torch.tensor([0.2, 0.9, 0.5])
    # The first two overlap by 1/3, or by 1/2 if a box includes its last pixels.
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [1, 2, 0]
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]
    options = {"type": "nms", "iou_threshold": 0.3}
    assert ops.batched_nms(boxes, scores, torch.tensor([0, 0, 1]), options)[1].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_mmcvs_own_layers_run_ours_and_pickle_under_either_patch(name, ops):
    layer, x = randomise(getattr(ops, name)(4, 4, 3, padding=1)).double(), torch.randn(2, 4, 5, 5)
    assert type(layer).__module__.startswith("mmcv.ops")
    twin = getattr(deformkit.compat.mmcv, name)(4, 4, 3, padding=1).double()
    twin.load_state_dict(layer.state_dict())
    expected, saved = results(twin, x.double()), [pickle.dumps(layer)]
    with deformkit.patch_mmcv():
        saved.append(pickle.dumps(layer))
        layers = [copy.copy(layer), copy.deepcopy(layer), pickle.loads(saved[1])]
    assert not any(b"deformkit" in file for file in saved)
    for other in [layer, *layers, *map(pickle.loads, saved)]:
        assert our_operators(other, x.double()) == ["deform_conv2d"]
        assert_same(results(other, x.double()), expected)


@pytest.mark.parametrize("name", ["DCN", "DCNv2"])
def test_configs_build_layers_that_take_any_batch(name, ops):
    from mmcv.cnn import ConvModule

    block = ConvModule(4, 6, 3, padding=1, conv_cfg={"type": name}, norm_cfg={"type": "BN"})
    assert our_operators(block, torch.randn(33, 4, 5, 5)) == ["deform_conv2d"]


def test_configs_build_the_attention(ops):
    from mmcv.cnn.bricks import transformer

    assert transformer.MultiScaleDeformableAttention is ops.MultiScaleDeformableAttention
    config = {"type": "MultiScaleDeformableAttention", "embed_dims": 8, "num_levels": 1}
    layer = transformer.BaseTransformerLayer(config, operation_order=("self_attn", "norm"))
    levels = {"spatial_shapes": torch.tensor([[2, 3]]), "reference_points": torch.rand(1, 6, 1, 2)}
    names = our_operators(lambda: layer(torch.randn(6, 1, 8), **levels))
    assert names == ["multi_scale_deform_attn"]


def test_other_operators_work_or_ask_for_the_full_build(ops):
    assert isinstance(ops.get_compiler_version(), str)
    boxes = torch.tensor([[0.0, 0, 2, 2, 0]])
    if IS_FULL:
        assert ops.box_iou_rotated(boxes, boxes) == 1
    else:
        with pytest.raises(NotImplementedError, match="box_iou_rotated needs the full build"):
            ops.box_iou_rotated(boxes, boxes)


def test_a_fallback_for_an_operator_still_runs_and_stand_ins_outlast_undo(tmp_path):
    source = "try:\n from mmcv.ops{} import {}\nexcept ImportError:\n def {}(): pass"
    places = [(".carafe", "carafe"), ("", "box_iou_rotated"), (".carafe", "carafe")]
    for number, (module, name) in enumerate(places):
        (tmp_path / f"fusion{number}.py").write_text(source.format(module, name, name))
    code = """
        import sys, torch, deformkit

        sys.path.append(sys.argv[1])
        patch = deformkit.patch()
        import fusion0
        from mmcv.ops import ModulatedDeformConv2dPack, roi_align
        import fusion1, fusion2

        patch.undo()
        x = torch.ones(1, 1, 4, 4, requires_grad=True)
        box = torch.tensor([[0.0, 0, 0, 2, 2]])
        roi_align(ModulatedDeformConv2dPack(1, 1, 1)(x), box, 1).backward()
        functions = (fusion0.carafe, fusion1.box_iou_rotated, fusion2.carafe)
        print(*[f.__module__.startswith("fusion") for f in functions], x.grad.any().item())
    """
    assert run_python(code, tmp_path).split()[-4:] == [*[str(not IS_FULL)] * 3, "True"]


RATES = """
    def rates(layer):
        from mmengine.optim import DefaultOptimWrapperConstructor

        optimizer, groups = {"optimizer": {"type": "SGD", "lr": 1.0}}, []
        constructor = DefaultOptimWrapperConstructor(optimizer, {"dcn_offset_lr_mult": 0.1})
        constructor.add_params(groups, torch.nn.Sequential(layer))
        return [group.get("lr", 1.0) for group in groups]
"""


def test_the_offsets_own_learning_rate_applies_however_the_layer_was_made():
    code = f"""
    import torch, deformkit
    {RATES}
    print(rates(deformkit.compat.mmcv.DeformConv2dPack(2, 2, 3)))
    deformkit.patch()
    from mmcv.ops import DeformConv2dPack

    print(rates(DeformConv2dPack(2, 2, 3)))
    """
    assert [line for line in run_python(code).splitlines() if line.startswith("[")] == [
        "[1.0, 0.1, 0.1]"
    ] * 2
