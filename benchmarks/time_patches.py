"""Times whole models before and after their patch, in turns, and prints a Markdown table.

The models are full-size with random weights, so nothing is downloaded.
"""

import argparse
import math
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import deformkit
from deformkit._cli.bench.timer import Effort, seconds_per_call, take_turns
from deformkit.compat._patches.start_up import SUSPENDED

# Relative to the output's largest value. Rounding differences add up over a hundred layers.
TOLERANCE = 1e-3


class DeformableLayer(nn.Module):
    """DCNv2 as people write it with torchvision, in the place of `conv`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        import torchvision

        super().__init__()
        options: dict[str, Any] = {"kernel_size": 3, "stride": conv.stride, "padding": 1}
        self.predictor = nn.Conv2d(conv.in_channels, 27, **options)
        self.conv = torchvision.ops.DeformConv2d(
            conv.in_channels, conv.out_channels, bias=False, **options
        )

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.predictor(x).split([18, 9], 1)
        output: Tensor = self.conv(x, offset, mask.sigmoid())
        return output


def resnet50_dcn() -> nn.Module:
    """The usual detection backbone: 13 deformable layers, in the last three stages."""
    import torchvision

    model: Any = torchvision.models.resnet50()
    for block in (*model.layer2, *model.layer3, *model.layer4):
        block.conv2 = DeformableLayer(block.conv2)
    return nn.Sequential(model)


class Detector(nn.Module):
    """A Hugging Face detector, with its scores and boxes as one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # Fresh layers sample a fixed pattern at pixel centres, which no trained model does.
        for name, parameter in model.named_parameters():
            if name.endswith("sampling_offsets.weight"):
                nn.init.normal_(parameter, std=0.05)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        return torch.cat([output.logits, output.pred_boxes], 2)


def deformable_detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone)
    return Detector(transformers.DeformableDetrForObjectDetection(config))


def rt_detr() -> nn.Module:
    import transformers

    return Detector(transformers.RTDetrForObjectDetection(transformers.RTDetrConfig()))


class Case(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    patch: Callable[[], Any]


CASES = {
    "resnet": Case("ResNet-50, DCNv2", resnet50_dcn, (1, 3, 448, 448), deformkit.patch_torchvision),
    "deformable-detr": Case(
        "Deformable DETR", deformable_detr, (1, 3, 480, 640), deformkit.patch_transformers
    ),
    "rt-detr": Case("RT-DETR", rt_detr, (1, 3, 480, 480), deformkit.patch_transformers),
}


def median_seconds(work: Callable[[], object], case: Case, turns: int) -> list[float]:
    """Without the patch and with it."""

    def patched() -> float:
        with case.patch():
            return seconds_per_call(work)

    both = take_turns([lambda: seconds_per_call(work), patched], Effort(turns, math.inf))
    return [statistics.median(times) for times in both]


def measure(case: Case, turns: int) -> list[str]:
    torch.manual_seed(0)
    model, images = case.build(), torch.randn(case.shape)
    # A rate of zero keeps the work the same from turn to turn.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    @torch.inference_mode()
    def forward() -> Any:
        return model(images)

    def training_step() -> None:
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()

    # Without the statistics of one batch, the signal dies away in the random layers.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad(), case.patch():
        model(images)

    model.eval()
    before = forward()
    with case.patch():
        difference = ((forward() - before).abs().max() / before.abs().max()).item()
    if not difference < TOLERANCE:
        raise SystemExit(f"{case.title}: the patch changes the output by {difference:.1e}.")

    cells = [case.title, "×".join(map(str, case.shape))]
    for work in (forward, training_step):
        model.train(work is training_step)
        slow, fast = median_seconds(work, case, turns)
        cells += [f"{1e3 * slow:.0f} → {1e3 * fast:.0f}", f"{slow / fast:.2f}×"]
    return [*cells, f"{difference:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--turns", type=int, default=3, help="timings per figure, for the median")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if min(options.turns, options.threads) < 1:
        parser.error("--turns and --threads must be at least 1")
    torch.set_num_threads(options.threads)
    # An enabled environment would patch both sides, as soon as a model imports its library.
    os.environ[SUSPENDED] = "1"

    print(f"float32, {options.threads} threads, PyTorch {torch.__version__}\n")
    header = ["Model", "Input", "Forward, ms", "Speed-up", "Training step, ms"]
    print("|", " | ".join([*header, "Speed-up", "Output differs by"]), "|")
    print("|---" * 2 + "|---:" * 5 + "|")
    for name in options.models:
        print("|", " | ".join(measure(CASES[name], options.turns)), "|", flush=True)


if __name__ == "__main__":
    main()
