"""Non-maximum suppression. With an offset of 1, a box includes its last row and column."""

import torch
from torch import Tensor

from deformkit._runtime.checks import check_floats, check_shape, fail
from deformkit._runtime.internals import tracer_paused
from deformkit._runtime.portable import widened

_NAIVE, _LINEAR, _GAUSSIAN = _METHODS = range(3)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The indices of the boxes that stay, best first."""
    with tracer_paused():
        import torchvision

        check_floats("nms", boxes=(boxes, ("boxes", 4)), scores=(scores, boxes.shape[:1]))
        # Within an autograd function, the older ONNX exporter fails on adding a plain number.
        margins = boxes.new_tensor([0, 0, offset, offset])
    dtype = torch.float64 if torch.float64 in (boxes.dtype, scores.dtype) else torch.float32
    return torchvision.ops.nms(boxes.to(dtype) + margins, scores.to(dtype), iou_threshold)


def maskrcnn_nms(dets: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """maskrcnn_benchmark keeps the boxes in their order."""
    return nms(dets, scores, threshold, 1).sort().values


def ml_nms(dets: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Only boxes of one label suppress each other. Shifting them apart would round them."""
    check_floats("ml_nms", dets=(dets, ("boxes", 4)), scores=(scores, dets.shape[:1]))
    check_shape("ml_nms", "labels", labels, len(dets))
    stays = torch.zeros_like(scores, dtype=torch.bool)
    for group in labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()):
        stays[group[nms(dets[group], scores[group], threshold, 1)]] = True
    return stays.nonzero()[:, 0]


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """As `nms`. The first rows of `dets` get the boxes that stay, each with its lowered score."""
    check_floats("softnms", boxes=(boxes, ("boxes", 4)))
    check_floats("softnms", scores=(scores, [len(boxes)]), dets=(dets, [len(boxes), 5]))
    if method not in _METHODS:
        fail("softnms", f"method must be 0 (naive), 1 (linear) or 2 (gaussian) but is {method!r}.")
    boxes, scores = widened(boxes), widened(scores).clone()
    areas = (boxes[:, 2:] - boxes[:, :2] + offset).prod(1)
    # `rest` is kept in the order of mmcv's swaps, which decides between equal scores.
    kept, rest = [], torch.arange(len(boxes), device=boxes.device)
    while len(rest):
        place = int(scores[rest].argmax())
        kept.append(best := int(rest[place]))
        rest[place] = rest[0]
        rest = rest[1:]
        box, others = boxes[best], boxes[rest]
        sides = others[:, 2:].minimum(box[2:]) - others[:, :2].maximum(box[:2]) + offset
        shared = sides.clamp(min=0).prod(1)
        iou = shared / (areas[best] + areas[rest] - shared)
        if method == _GAUSSIAN:
            scores[rest] *= torch.exp(-iou * iou / sigma)
        else:
            scores[rest] *= torch.where(iou >= iou_threshold, (1 - iou) * (method == _LINEAR), 1)
        drops = scores[rest] < min_score
        if drops.any():
            count = len(rest) - int(drops.sum())
            rest, last = rest[:count], rest[count:]
            rest[drops[:count]] = last[~drops[count:]].flip(0)
    dets[: len(kept)] = torch.cat([boxes[kept], scores[kept, None]], 1)
    return rest.new_tensor(kept)
