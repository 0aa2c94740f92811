"""Trains a deformable layer to align two views of a photograph, beside a plain convolution.

The second view is the first under a known, smooth warp. Each network has to turn the first view
into the second, and sees nothing of the warp but the difference in pixels.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from PIL import Image, ImageOps
from torch import Tensor, nn

import deformkit
from deformkit import viz

LONGER_SIDE = 320
CHANNELS = 32
# The offsets are a sum of grids with these many points a side. The coarse ones find large motion.
GRID_SIZES = (4, 8, 16)
WARP_PIXELS = 7.0


def load_photograph(path: Path | None) -> Tensor:
    if path is None:
        from sklearn.datasets import load_sample_image

        # By Daniel Buechele, under CC BY 2.0.
        photograph = Image.fromarray(load_sample_image("china.jpg"))
    else:
        photograph = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    photograph = ImageOps.contain(photograph, (LONGER_SIDE, LONGER_SIDE), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(photograph)).permute(2, 0, 1)[None].contiguous() / 255


def known_warp(view: Tensor) -> tuple[Tensor, Tensor]:
    """The second view, and the flow (dx, dy) from each of its pixels to the first view."""
    height, width = view.shape[2:]
    y, x = torch.meshgrid(
        torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij"
    )
    waves = torch.stack([torch.sin(1.3 * math.pi * y + x), torch.cos(1.6 * math.pi * x - y)])
    # It fades toward the frame, so that all of the second view is visible in the first.
    flow = WARP_PIXELS * waves * (1 - x**8) * (1 - y**8)
    grid = torch.stack([x + 2 * flow[0] / (width - 1), y + 2 * flow[1] / (height - 1)], -1)
    return F.grid_sample(view, grid[None], align_corners=True), flow[None]


class Aligner(nn.Module):
    """Colours to features, one 3x3 layer, and back to colours. It starts as the identity."""

    def __init__(self, layer_class: Callable[..., nn.Module]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encode = nn.Conv2d(3, CHANNELS, 1, bias=False)
        self.layer = layer_class(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.decode = nn.Conv2d(CHANNELS, 3, 1, bias=False)
        with torch.no_grad():
            nn.init.orthogonal_(self.encode.weight)
            nn.init.dirac_(self.layer.get_parameter("weight"))
            self.decode.weight.copy_(self.encode.weight.transpose(0, 1))
        self.deformable = not isinstance(self.layer, nn.Conv2d)
        self.grids = nn.ParameterList(
            torch.zeros(1, 2, n, n) for n in GRID_SIZES if self.deformable
        )

    def flow(self, size: torch.Size) -> Tensor:
        levels = [F.interpolate(g, 48, mode="bicubic", align_corners=True) for g in self.grids]
        return F.interpolate(torch.stack(levels).sum(0), size, mode="bilinear", align_corners=True)

    def forward(self, view: Tensor) -> Tensor:
        features = self.encode(view)
        if self.deformable:
            offset = deformkit.offset_from_flow(self.flow(view.shape[2:]), kernel_size=3)
            return self.decode(self.layer(features, offset))
        return self.decode(self.layer(features))


class Training:
    def __init__(
        self, layer_class: Callable[..., nn.Module], views: tuple[Tensor, Tensor], steps: int
    ) -> None:
        self.model = model = Aligner(layer_class).to(views[0].device)
        self.views = views
        self.errors: list[float] = []
        self.step_seconds: list[float] = []
        weights = [p for name, p in model.named_parameters() if not name.startswith("grids")]
        groups = [{"params": weights, "lr": 1e-3}]
        groups += [{"params": [grid], "lr": 1.2 / grid.shape[-1]} for grid in model.grids]
        self.optimizer = torch.optim.Adam(groups)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)

    def step(self) -> None:
        start = time.perf_counter()
        first, second = self.views
        loss = F.l1_loss(self.model(first), second)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.errors.append(255 * loss.item())
        self.step_seconds.append(time.perf_counter() - start)

    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.step_seconds)


def print_step_times(deformable: Training, plain: Training) -> None:
    ours = deformable.milliseconds()
    print("\nOne training step of the whole network takes")
    print(f"{ours:9.1f} ms with deformkit.DeformConv2d")
    print(f"{plain.milliseconds():9.1f} ms with nn.Conv2d")
    try:
        import torchvision
    except ImportError:
        print("Install torchvision to see its time too.")
        return
    peer = Training(torchvision.ops.DeformConv2d, deformable.views, steps=3)
    for _ in range(3):
        peer.step()
    theirs = peer.milliseconds()
    print(
        f"{theirs:9.1f} ms with torchvision.ops.DeformConv2d, {theirs / ours:.1f} times deformkit's"
    )


@torch.no_grad()
def save_picture(path: Path, deformable: Training, plain: Training, flow_error: float) -> None:
    first, second = deformable.views
    height, width = first.shape[2:]
    panel_height = min(4.2 * height / width, 6)
    figure, axes = pyplot.subplots(2, 3, figsize=(13, 2 * panel_height + 1), layout="constrained")
    for ax, image, title in (
        (axes[0, 0], first, "First view: the input"),
        (axes[0, 1], second, "Second view: the target"),
        (
            axes[1, 0],
            plain.model(first),
            f"Plain convolution's output: error {plain.errors[-1]:.1f}",
        ),
        (
            axes[1, 1],
            deformable.model(first),
            f"Deformable layer's output: error {deformable.errors[-1]:.1f}",
        ),
    ):
        ax.imshow(image[0].permute(1, 2, 0).clamp(0, 1).cpu())
        ax.set_title(title)
        ax.set_axis_off()

    offset = deformkit.offset_from_flow(deformable.model.flow(first.shape[2:]), kernel_size=3)
    ax = viz.plot_offsets(offset, ax=axes[0, 2])
    ax.set_title(f"Learnt offsets: {flow_error:.2f} pixels from the true warp")
    ax.set_axis_off()

    ax = axes[1, 2]
    ax.plot(plain.errors, color="tab:gray", label="plain convolution")
    ax.plot(deformable.errors, color="tab:blue", label="deformable layer")
    ax.set(title="Mean error, in grey levels of 255", xlabel="training step", ylim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="default: one from scikit-learn")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.output.parent.is_dir():
        parser.error(f"the folder of --output, {arguments.output.parent}, does not exist")
    try:
        first = load_photograph(arguments.photograph)
    except OSError as error:
        parser.error(f"cannot read the photograph: {error}")
    height, width = first.shape[2:]
    if min(height, width) < 32:
        parser.error(f"the photograph is too narrow: it scales to {width}x{height}")

    second, true_flow = known_warp(first)
    if torch.cuda.is_available():
        first, second, true_flow = first.cuda(), second.cuda(), true_flow.cuda()
        hardware = torch.cuda.get_device_name()
    else:
        hardware = (
            f"the CPU ({torch.ops.deformkit._cpu_isa()} kernels, {torch.get_num_threads()} threads)"
        )
    print(f"Aligning two {width}x{height} views on {hardware}.")

    deformable = Training(deformkit.DeformConv2d, (first, second), arguments.steps)
    plain = Training(nn.Conv2d, (first, second), arguments.steps)
    print("\nMean error, in grey levels of 255\n step  deformable  plain convolution")
    for step in range(1, arguments.steps + 1):
        deformable.step()
        plain.step()
        if step == 1 or step % math.ceil(arguments.steps / 10) == 0:
            print(f"{step:5} {deformable.errors[-1]:11.2f} {plain.errors[-1]:18.2f}", flush=True)

    flow_error = (deformable.model.flow(first.shape[2:]) - true_flow).norm(dim=1).median().item()
    print(
        f"\nThe warp moves a pixel by {true_flow.norm(dim=1).median():.2f} pixels, and the learnt "
        f"offsets miss it by {flow_error:.2f} (medians)."
    )
    print_step_times(deformable, plain)
    save_picture(arguments.output, deformable, plain, flow_error)
    print(f"\nSaved the views, the results and the offsets in {arguments.output}")


if __name__ == "__main__":
    main()
