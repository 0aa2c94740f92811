"""The detectors' other kernels, called by mmcv's own Python, against their definitions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from compat_support import results
from deformkit import ArgumentError
from deformkit.compat._detection import MASKRCNN_KERNELS, MMCV_KERNELS
from detection_support import ROIS, crowded_boxes, on_our_kernels
from older_torch import lacks
from support import DTYPES, assert_near


def mmcv(module, function=None):
    return getattr(on_our_kernels(module), function or module)


def draw(*shape):
    """Every dtype holds these values exactly."""
    return torch.randn(shape).bfloat16().double()


def check(function, expected, tensors, device):
    """In every dtype, with inputs that are not contiguous and must stay as they are."""
    for dtype in DTYPES:
        moved = [
            t.to(device, dtype).transpose(0, -1).contiguous().transpose(0, -1) for t in tensors
        ]

        def call(*leaves):
            call.leaves = leaves
            return function(*leaves)

        found = results(call, *moved)
        assert found.keys() == expected.keys()
        assert all(map(torch.equal, call.leaves, moved))
        for name, tensor in found.items():
            assert tensor.dtype == dtype
            assert_near(tensor, expected[name], f"{name} in {dtype}")


def neighbours(position, size):
    """The two pixels that mmcv reads along an axis, and the second one's share."""
    position = min(max(position, 0), size - 1)
    return int(position), min(int(position) + 1, size - 1), position % 1


def pool_by_definition(input, offset, ratio, aligned=True):
    """The `results` for 2x3 bins, a spatial scale of 0.5 and a gamma of 0.25, sample by sample."""
    output = input.new_zeros(len(ROIS), input.shape[1], 2, 3)
    upstream = results(lambda x: x, output)["argument 0"]
    grad_input, grad_offset = torch.zeros_like(input), torch.zeros_like(offset)
    height, width = input.shape[2:]
    for (box, roi), row, column in itertools.product(enumerate(ROIS), range(2), range(3)):
        start, extent = roi[1:3] / 2 - 0.5 * aligned, (roi[3:] - roi[1:3]) / 2
        extent = extent if aligned else extent.clamp(min=1)
        size = extent / torch.tensor([3, 2])
        corner = start + size * torch.tensor([column, row])
        corner = corner + 0.25 * extent * offset[box, :, row, column]
        counts = [ratio or math.ceil(length) for length in size]
        image, grad_image = input[int(roi[0])], grad_input[int(roi[0])]
        for cell in itertools.product(*map(range, counts)):
            x, y = (corner + size * (torch.tensor(cell) + 0.5) / torch.tensor(counts)).tolist()
            if not (-1 <= x <= width and -1 <= y <= height):
                continue
            (left, right, across), (top, bottom, down) = neighbours(x, width), neighbours(y, height)
            gradient = upstream[box, :, row, column] / math.prod(counts)
            for (i, a), (j, b) in itertools.product(
                [(top, 1 - down), (bottom, down)], [(left, 1 - across), (right, across)]
            ):
                output[box, :, row, column] += a * b * image[:, i, j] / math.prod(counts)
                grad_image[:, i, j] += a * b * gradient
            # The CUDA kernel weighs the differences by the position before it was clamped.
            in_rows, in_columns = (
                image[..., right] - image[..., left],
                image[:, bottom] - image[:, top],
            )
            along_x = in_rows[:, top] * (bottom - y) + in_rows[:, bottom] * (y - top)
            along_y = in_columns[:, left] * (right - x) + in_columns[:, right] * (x - left)
            slopes = torch.stack([along_x, along_y]) @ gradient
            grad_offset[box, :, row, column] += 0.25 * extent * slopes
    return {"output": output, "argument 0": grad_input, "argument 1": grad_offset}


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_pooling(ratio, device):
    tensors = [draw(3, 2, 7, 9), draw(len(ROIS), 2, 2, 3)]
    tensors[1][5] = 0

    def pool(x, offset):
        return mmcv("deform_roi_pool")(x, ROIS.to(x), offset, (2, 3), 0.5, ratio, 0.25)

    check(pool, pool_by_definition(*tensors, ratio), tensors, device)


def test_within_the_map_the_offsets_gradient_is_the_true_one():
    tensors = [draw(3, 2, 9, 11).requires_grad_(), (draw(1, 2, 2, 3) / 9).requires_grad_()]
    pool = mmcv("deform_roi_pool")
    assert torch.autograd.gradcheck(lambda x, o: pool(x, ROIS[:1], o, (2, 3), 0.5), tensors)


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (3, True), (0, False), (2, False)])
def test_roi_align_and_pooling_without_offsets(ratio, aligned, device):
    x = draw(3, 2, 7, 9)
    expected = pool_by_definition(x, x.new_zeros(len(ROIS), 2, 2, 3), ratio, aligned)
    del expected["argument 1"]
    layers = [mmcv("roi_align", "RoIAlign")((2, 3), 0.5, ratio, aligned=aligned)]
    layers += [mmcv("deform_roi_pool", "DeformRoIPool")((2, 3), 0.5, ratio)] * aligned
    for layer in layers:
        check(lambda x, layer=layer: layer(x, ROIS.to(x.device)), expected, [x], device)
        empty = results(lambda x, layer=layer: layer(x, ROIS[:0]), x)
        assert empty["output"].shape == (0, 2, 2, 3)
        assert not empty["argument 0"].any()


def test_an_offset_that_is_not_a_number_spoils_its_own_bin_alone():
    offset = torch.zeros(1, 2, 2, 3)
    offset[0, 0, 0, :2] = torch.tensor([math.nan, math.inf])
    output = mmcv("deform_roi_pool")(torch.ones(3, 1, 7, 9), ROIS[:1], offset, (2, 3), 0.5)
    assert_near(output.flatten(), torch.tensor([math.nan, 0, 1, 1, 1, 1]))


class WrittenElements(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        tensors = result if isinstance(result, tuple | list) else [result]
        self.count += sum(t.numel() for t in tensors if isinstance(t, torch.Tensor))
        return result


def test_the_work_of_poolings_backward_pass_grows_as_the_batch_does():
    def work(batch):
        x = torch.randn(batch, 64, 12, 12, requires_grad=True)
        offset = torch.zeros(64 * batch, 2, 3, 3, requires_grad=True)
        rois = torch.tensor([[image, 2.0, 2, 8, 8] for image in range(batch)] * 64)
        loss = mmcv("deform_roi_pool")(x, rois, offset, 3).sum()
        with WrittenElements() as written:
            loss.backward()
        return written.count

    assert 9 < work(40) / work(4) <= 10


def focal_by_definition(logits, is_target, gamma, alpha):
    p = logits.sigmoid()
    hit, miss = alpha * (1 - p) ** gamma * p.log(), (1 - alpha) * p**gamma * (1 - p).log()
    return -torch.where(is_target, hit, miss)


@pytest.mark.parametrize(("gamma", "alpha"), [(2, 0.25), (0, 0.5), (0.5, 0.875)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_focal_loss(gamma, alpha, is_weighted, device):
    logits, weight = 2 * draw(12, 5), draw(5) if is_weighted else None
    target = torch.arange(12) % (5 if is_weighted else 6)

    def definition(x):
        losses = focal_by_definition(x, F.one_hot(target, 6)[:, :5] == 1, gamma, alpha)
        return losses * weight[target, None] if is_weighted else losses

    def loss(x):
        options = (gamma, alpha, weight.to(x) if is_weighted else None, "none")
        return mmcv("focal_loss", "sigmoid_focal_loss")(x, target.to(device), *options)

    check(loss, results(definition, logits), [logits], device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_focal_loss_of_extreme_logits(dtype):
    logits = torch.tensor([[-1000, 1000, -math.inf], [1000, -1000, -math.inf]], dtype=dtype)
    loss = mmcv("focal_loss", "sigmoid_focal_loss")
    losses = loss(logits.requires_grad_(), torch.tensor([0, 0]), 2, 0.25, None, "none")
    losses.sum().backward()
    assert_near(losses, torch.tensor([[250, 750, 0], [0, 0, 0]]))
    assert logits.grad.tolist() == [[-0.25, 0.75, 0], [0, 0, 0]]


def test_maskrcnns_focal_loss(device):
    logits, targets = 2 * draw(12, 4), torch.arange(12, dtype=torch.int32) % 6 - 1
    is_target, counts = targets[:, None] == torch.arange(1, 5), targets[:, None] >= 0
    expected = results(lambda x: focal_by_definition(x, is_target, 1.5, 0.25) * counts, logits)
    upstream = results(lambda x: x, logits)["argument 0"]
    for dtype in DTYPES:
        tensors = (logits.to(device, dtype), targets.to(device))
        losses = MASKRCNN_KERNELS["sigmoid_focalloss_forward"](*tensors, 4, 1.5, 0.25)
        backward = MASKRCNN_KERNELS["sigmoid_focalloss_backward"]
        gradient = backward(*tensors, upstream.to(losses), 4, 1.5, 0.25)
        assert losses.dtype == gradient.dtype == dtype
        assert_near(losses, expected["output"])
        assert_near(gradient, expected["argument 0"])


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 1), ((3, 5), (1, 2)), (3, 3)])
def test_masked_convolution(kernel, padding, device):
    layer = mmcv("masked_conv", "MaskedConv2d")(3, 4, kernel, padding=padding).bfloat16().double()
    x, mask = draw(1, 3, 6, 7), draw(1, 6, 7)
    expected = layer(x)
    expected *= F.pad(mask > 0, (0, expected.shape[3] - 7, 0, expected.shape[2] - 6))
    with torch.autocast(device.type, torch.bfloat16):
        found = layer.to(device).float()(x.to(device).float(), mask.to(device))
    assert_near(found, expected, dtype=torch.bfloat16)
    # mmcv's own Python multiplies.
    lacks_float16 = lacks("float16 in the CPU's autocast and dense layers")
    for dtype in [dtype for dtype in DTYPES if not (dtype == torch.float16 and lacks_float16)]:
        assert_near(layer.to(dtype)(x.to(device, dtype), mask.to(device)), expected)


@pytest.mark.parametrize(("size", "groups", "scale"), [(5, 1, 2), (3, 2, 3), (1, 4, 1)])
def test_carafe(size, groups, scale, device):
    def definition(x, masks):
        windows = F.unfold(x, size, padding=size // 2).view(2, groups, -1, size * size, 3, 4)
        windows = windows.repeat_interleave(scale, 4).repeat_interleave(scale, 5)
        return (windows * masks.unflatten(1, (groups, 1, -1))).sum(3).flatten(1, 2)

    tensors = [draw(2, 4, 3, 4), draw(2, groups * size * size, 3 * scale, 4 * scale)]
    layer = mmcv("carafe", "CARAFE")(size, groups, scale)
    check(layer, results(definition, *tensors), tensors, device)
    assert results(layer, *(t[:0] for t in tensors))["output"].shape == (0, 4, 3 * scale, 4 * scale)


def overlap(a, b, offset):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (area(*a) + area(*b) - shared)


def suppress_by_definition(boxes, scores, offset, decay, min_score=1e-9):
    """The last score of each box that stays, by its index, best first."""
    boxes, rest, kept = boxes.tolist(), dict(enumerate(scores.tolist())), {}
    while rest:
        best = max(rest, key=rest.get)
        kept[best] = rest.pop(best)
        rest = {i: s * decay(overlap(boxes[best], boxes[i], offset)) for i, s in rest.items()}
        rest = {i: score for i, score in rest.items() if score >= min_score}
    return kept


@pytest.mark.parametrize(("offset", "count"), [(0, 60), (1, 60), (0, 1), (0, 0)])
def test_nms(offset, count, device):
    boxes, scores = crowded_boxes(count, levels=20)
    expected = suppress_by_definition(boxes, scores, offset, lambda iou: iou <= 0.25)
    for dtype in DTYPES:
        _, kept = mmcv("nms")(boxes.to(device, dtype), scores.to(device), 0.25, offset)
        assert kept.tolist() == list(expected)


DECAYS = {
    "naive": lambda iou: iou < 0.25,
    "linear": lambda iou: 1 - iou * (iou >= 0.25),
    "gaussian": lambda iou: math.exp(-iou * iou / 0.5),
}


@pytest.mark.parametrize("method", DECAYS)
@pytest.mark.parametrize(("offset", "count"), [(0, 40), (1, 40), (0, 1), (0, 0)])
def test_soft_nms(method, offset, count, device):
    boxes, scores = crowded_boxes(count)
    expected = suppress_by_definition(boxes, scores, offset, DECAYS[method], 0.021)
    for dtype in DTYPES:
        tensors = [boxes.to(device, dtype, copy=True), scores.to(device, dtype, copy=True)]
        dets, kept = mmcv("nms", "soft_nms")(*tensors, 0.25, 0.5, 0.021, method, offset)
        assert kept.tolist() == list(expected)
        assert dets[:, :4].tolist() == boxes[list(expected)].tolist()
        assert_near(dets[:, 4], torch.tensor(list(expected.values()), dtype=torch.float64))
        assert [t.tolist() for t in tensors] == [boxes.tolist(), scores.tolist()]


@pytest.mark.parametrize("count", [80, 0])
def test_maskrcnns_nms(count, device):
    (boxes, scores), labels = crowded_boxes(count), torch.randint(3, (count,)) * 1e7

    def definition(chosen):
        kept = suppress_by_definition(boxes[chosen], scores[chosen], 1, lambda iou: iou <= 0.25)
        return chosen.nonzero()[list(kept), 0].tolist()

    for dtype in DTYPES:
        tensors = (boxes.to(device, dtype), scores.to(device, dtype))
        assert MASKRCNN_KERNELS["nms"](*tensors, 0.25).tolist() == sorted(definition(labels >= 0))
        kept = MASKRCNN_KERNELS["ml_nms"](*tensors, labels.to(device), 0.25)
        assert kept.tolist() == sorted(i for n in labels.unique() for i in definition(labels == n))


@pytest.mark.parametrize("name", ["RoIAlign", "DeformRoIPool"])
@pytest.mark.parametrize(
    ("row", "ratio"),
    [
        ([3, 0, 0, 4, 4], 0),
        ([-1, 0, 0, 4, 4], 0),
        ([math.nan, 0, 0, 4, 4], 0),
        ([0, 0, 0, math.nan, 4], 2),
        ([0, -3e38, 0, 3e38, 4], 2),
        ([0, 0, 0, 1e30, 0], 0),
        ([0, 0, 0, 7e4, 7e4], 0),
        ([0, 0, 0, 4, 4], 2**16),
    ],
)
def test_boxes_that_would_crash_a_kernel_are_refused(name, row, ratio):
    layer = mmcv("roi_align" if name == "RoIAlign" else "deform_roi_pool", name)(2, 1.0, ratio)
    with pytest.raises(ArgumentError, match="index, from 0 to 2, .* must be finite"):
        layer(torch.zeros(3, 2, 7, 9), torch.tensor([[0.0, 1, 1, 2, 2], row]))


X, BOXES, INDEX = torch.ones(1, 2, 4, 4), torch.ones(3, 4), torch.zeros(3, dtype=torch.long)
ROI = torch.tensor([[0.0, 0, 0, 2, 2]])
BAD_CALLS = {
    r"offset must be \(1, 2, 2, 3\) but is \(1, 2, 4, 4\)": lambda: mmcv("deform_roi_pool")(
        X, ROI, X, (2, 3)
    ),
    r"input must be \(batch, channels, height, width\)": lambda: mmcv("roi_align")(X[0], ROI, 2),
    "only the batch may be empty": lambda: mmcv("roi_align")(X[:, :, :0], ROI, 2),
    "output_size must be an integer of at least 1": lambda: mmcv("roi_align")(X, ROI, 0),
    "rois must be float32, .* but is int64": lambda: mmcv("roi_align")(X, ROI.long(), 2),
    "rois is on meta but input is on cpu": lambda: mmcv("roi_align")(X, ROI.to("meta"), 2),
    r"scores must be \(3\) but is \(3, 4\)": lambda: mmcv("nms")(BOXES, BOXES, 0.5),
    r"labels must be \(3\)": lambda: MASKRCNN_KERNELS["ml_nms"](BOXES, BOXES[:, 0], INDEX[1:], 0.5),
    "method must be 0": lambda: MMCV_KERNELS["softnms"](
        BOXES, BOXES[:, 0], torch.ones(3, 5), 0.5, 0.5, 0, 3, 0
    ),
    "The background has no weight": lambda: mmcv("focal_loss", "sigmoid_focal_loss")(
        BOXES, INDEX + 4, 2, 0.25, BOXES[0]
    ),
    r"logits must be \(samples, 5\)": lambda: MASKRCNN_KERNELS["sigmoid_focalloss_forward"](
        BOXES, INDEX, 5, 2, 0.25
    ),
    "mask must lie within the output, 2x2": lambda: mmcv("masked_conv", "MaskedConv2d")(2, 2, 3)(
        X, X[:, 0]
    ),
    r"col must be \(2, pixels\)": lambda: mmcv("masked_conv", "MaskedConv2d")(3, 2, 1)(X, X[:, 0]),
    r"masks must be \(1, 1, 4, 4\)": lambda: mmcv("carafe")(X, torch.ones(2, 1, 4, 4), 1, 1, 1),
}


@pytest.mark.parametrize("text", BAD_CALLS)
def test_bad_arguments(text):
    with pytest.raises(ArgumentError, match=text):
        BAD_CALLS[text]()


def test_max_pooling_is_refused():
    with pytest.raises(NotImplementedError, match="pool_mode='max' needs the full build"):
        mmcv("roi_align")(X, ROI, 2, 1.0, 0, "max")
