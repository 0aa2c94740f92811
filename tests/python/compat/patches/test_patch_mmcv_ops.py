"""`patch()` on mmcv, whose own classes stay: its layers, nms, RoIAlign and deformable pooling."""

import copy
import importlib.util
import itertools
import math
import pickle

import pytest
import torch
import torchvision

import deformkit
from compat_support import assert_same, our_operators, randomise, results
from support import DTYPES, assert_near, run_python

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


@pytest.fixture(scope="module")
def ops():
    with deformkit.patch():
        import mmcv.ops

        yield mmcv.ops


def pool_by_definition(input, offset, ratio):
    """With 2x3 bins, a spatial scale of 0.5 and a gamma of 0.25."""

    def read(image, position):
        size = torch.tensor(image.shape[:0:-1])
        if ((position < -1) | (position > size)).any():
            return 0 * position.sum()
        grid = 2 * position / (size - 1) - 1
        return torch.grid_sampler(image[None], grid.view(1, 1, 1, 2), 0, 1, True).flatten()

    output = input.new_zeros(len(ROIS), input.shape[1], 2, 3)
    for (box, roi), row, column in itertools.product(enumerate(ROIS), range(2), range(3)):
        start, extent = roi[1:3] / 2 - 0.5, (roi[3:] - roi[1:3]) / 2
        size = extent / torch.tensor([3, 2])
        corner = start + size * torch.tensor([column, row])
        corner = corner + 0.25 * extent * offset[box, :, row, column]
        counts = [ratio or math.ceil(length) for length in size]
        for cell in itertools.product(*map(range, counts)):
            position = corner + size * (torch.tensor(cell) + 0.5) / torch.tensor(counts)
            output[box, :, row, column] += read(input[int(roi[0])], position) / math.prod(counts)
    return output


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_pooling(ratio, ops, device):
    tensors = [torch.randn(shape).bfloat16().double() for shape in ((3, 2, 7, 9), (6, 2, 2, 3))]
    expected = results(lambda *t: pool_by_definition(*t, ratio), *tensors)
    layer = ops.DeformRoIPool((2, 3), 0.5, ratio, 0.25)
    for dtype in DTYPES:
        found = results(
            lambda x, o: layer(x, ROIS.to(x), o), *(t.to(device, dtype) for t in tensors)
        )
        for name, tensor in found.items():
            assert tensor.dtype == dtype
            assert_near(tensor, expected[name], name)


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


@pytest.mark.parametrize(
    ("rois", "offset", "text"),
    [
        (ROIS[:, 1:], None, r"rois must be \(boxes, 5\)"),
        (ROIS + 1, None, "index, from 0 to 2"),
        (ROIS * torch.tensor([1, 1, 1, math.nan, 1]), None, "must be finite"),
        (ROIS * torch.tensor([1, 1, 1, 1e30, 1]), None, "must be finite"),
        (ROIS, torch.zeros(6, 2, 3, 2), r"offset must be \(6, 2, 2, 3\)"),
    ],
)
def test_bad_arguments_to_pooling(rois, offset, text, ops):
    with pytest.raises(ValueError, match=text):
        ops.deform_roi_pool(torch.zeros(3, 2, 7, 9), rois, offset, (2, 3))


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

    print(rates(earlier := DeformConv2dPack(2, 2, 3)))
    deformkit.patch_mmcv()
    print(rates(earlier))
    """
    assert [line for line in run_python(code).splitlines() if line.startswith("[")] == [
        "[1.0, 0.1, 0.1]"
    ] * 3
