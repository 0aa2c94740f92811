"""Our kernels against those that the full mmcv has for the CPU. `make test-mmcv` runs this file."""

import inspect
import io
import re

import mmcv._ext
import mmcv.ops as theirs
import onnx
import pytest
import torch

from compat_support import assert_same, results
from deformkit.compat._detection import MMCV_KERNELS
from detection_support import UPRIGHT_ROIS, crowded_boxes, on_our_kernels
from support import assert_near


@pytest.mark.parametrize("name", MMCV_KERNELS)
def test_the_arguments_are_the_extensions(name):
    signature = getattr(mmcv._ext, name).__doc__.splitlines()[0]
    assert list(inspect.signature(MMCV_KERNELS[name]).parameters) == re.findall(
        r"(\w+): ", signature
    )


@pytest.mark.parametrize("ratio", [0, 1, 3])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align(ratio, aligned):
    x, options = torch.randn(3, 4, 7, 9, dtype=torch.float64), ((2, 3), 0.5, ratio)

    def run(function, *arguments):
        return results(lambda x: function(x, UPRIGHT_ROIS, *arguments), x)

    expected = run(theirs.roi_align, *options, "avg", aligned)
    assert_same(run(on_our_kernels("roi_align").roi_align, *options, "avg", aligned), expected)
    if aligned:
        assert_same(
            run(on_our_kernels("deform_roi_pool").deform_roi_pool, None, *options), expected
        )


@pytest.mark.parametrize("ratio", [0, 2])
def test_an_offset_moves_its_bin_as_moving_the_box_would(ratio):
    x, rois = torch.randn(3, 4, 7, 9, dtype=torch.float64), UPRIGHT_ROIS
    offset = torch.randn(len(rois), 2, 2, 3).bfloat16().double()
    found = on_our_kernels("deform_roi_pool").deform_roi_pool(
        x, rois, offset, (2, 3), 0.5, ratio, 0.25
    )
    for row, column in torch.ones(2, 3).nonzero().tolist():
        shift = 0.25 * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, row, column]
        moved = torch.cat([rois[:, :1], rois[:, 1:] + shift.repeat(1, 2)], 1)
        expected = theirs.roi_align(x, moved, (2, 3), 0.5, ratio)
        assert_near(found[..., row, column], expected[..., row, column])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [0, 1, 2, 200])
@pytest.mark.parametrize("options", [{}, {"score_threshold": 0.01, "max_num": 9}])
def test_nms(options, count, offset):
    """The scores differ, as mmcv leaves the order of equal ones to a sort that is not stable."""
    arguments = (*crowded_boxes(count), 0.5, offset)
    found = on_our_kernels("nms").nms(*arguments, **options)
    torch.testing.assert_close(found, theirs.nms(*arguments, **options), rtol=0, atol=0)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("count", "levels"), [(0, None), (1, None), (200, None), (200, 4)])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_nms_keeps_the_order_even_of_equal_scores(method, count, levels, offset):
    arguments = (*crowded_boxes(count, levels), 0.25, 0.25, 0.005, method, offset)
    found = on_our_kernels("nms").soft_nms(*arguments)
    torch.testing.assert_close(found, theirs.soft_nms(*arguments), rtol=5e-6, atol=0)


class Detector(torch.nn.Module):
    def forward(self, maps, boxes, scores):
        dets, _ = on_our_kernels("nms").nms(boxes, scores, 0.5)
        rois = torch.cat([torch.zeros_like(dets[:, :1]), dets[:, :4]], 1)
        return on_our_kernels("roi_align").roi_align(maps, rois, (2, 2), 0.25, 0, "avg", True)


def test_a_trace_and_an_export_choose_their_boxes_anew():
    example, other = ((torch.randn(1, 2, 9, 9), *crowded_boxes(count)) for count in (20, 50))
    assert torch.jit.trace(Detector(), example)(*other).equal(Detector()(*other))
    torch.onnx.export(Detector(), example, file := io.BytesIO(), dynamo=False, opset_version=16)
    nodes = onnx.load_from_string(file.getvalue()).graph.node
    assert {"NonMaxSuppression", "RoiAlign"} <= {node.op_type for node in nodes}
