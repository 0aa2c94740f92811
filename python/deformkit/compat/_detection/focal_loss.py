"""The sigmoid focal loss of each sample and class, and its slope."""

import torch
from torch import Tensor

from deformkit._runtime.checks import check_floats, check_shape, fail
from deformkit._runtime.portable import widened

_OP = "sigmoid_focal_loss"


def _focal(logits: Tensor, target: Tensor, gamma: float, alpha: float, slope: bool) -> Tensor:
    """A target that is no class's index is the background."""
    check_floats(_OP, input=(logits, ("samples", "classes")))
    check_shape(_OP, "target", target, logits.shape[0])
    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margin = widened(torch.where(is_target, logits, -logits))
    error = torch.sigmoid(-margin)
    if slope:
        right = torch.sigmoid(margin)
        term = error**gamma * (gamma * torch.xlogy(right, right) - error)
        return torch.where(is_target, alpha * term, (alpha - 1) * term)
    term = error**gamma * torch.nn.functional.logsigmoid(margin)
    return torch.where(is_target, -alpha * term, (alpha - 1) * term)


def _fill(output: Tensor, values: Tensor, target: Tensor, weight: Tensor) -> None:
    """mmcv weighs a whole sample by its target's class. An empty `weight` stands for none."""
    check_floats(_OP, input=(values, values.shape), output=(output, values.shape))
    if weight.numel():
        check_floats(_OP, input=(values, values.shape), weight=(weight, ["classes"]))
        if not ((target >= 0) & (target < len(weight))).all():
            fail(
                _OP,
                f"with a weight, target must be from 0 to {len(weight) - 1} but is from "
                f"{int(target.min())} to {int(target.max())}. The background has no weight.",
            )
        values = values * weight[target, None]
    output.copy_(values)


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _fill(output, _focal(input, target, gamma, alpha, slope=False), target, weight)


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    _fill(grad_input, _focal(input, target, gamma, alpha, slope=True), target, weight)


def sigmoid_focalloss_forward(
    logits: Tensor, targets: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    """maskrcnn_benchmark counts classes from 1, and ignores a sample with a negative target."""
    check_floats(_OP, logits=(logits, ("samples", num_classes)))
    losses = _focal(logits, targets - 1, gamma, alpha, slope=False)
    return losses.masked_fill_(targets[:, None] < 0, 0).to(logits.dtype)


def sigmoid_focalloss_backward(
    logits: Tensor, targets: Tensor, d_losses: Tensor, num_classes: int, gamma: float, alpha: float
) -> Tensor:
    check_floats(_OP, logits=(logits, ("samples", num_classes)), d_losses=(d_losses, logits.shape))
    slopes = _focal(logits, targets - 1, gamma, alpha, slope=True)
    return (slopes.masked_fill_(targets[:, None] < 0, 0) * d_losses).to(logits.dtype)
