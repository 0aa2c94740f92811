"""Trains a small deformable network on several processes, with DDP or FSDP.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --strategy fsdp

For several machines, replace --standalone with --nnodes, --node-rank and --master-addr.
The network learns to undo a shift of random images, so there is no data to download.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from deformkit import PackedDeformConv2d

BATCH = 24


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        PackedDeformConv2d(3, 16, 3, padding=1),
        nn.GELU(),
        PackedDeformConv2d(16, 3, 3, padding=1, offset_groups=2),
    )


def make_batch(step: int) -> tuple[Tensor, Tensor]:
    noise = torch.randn(BATCH, 3, 6, 6, generator=torch.Generator().manual_seed(step))
    images = F.interpolate(noise, scale_factor=4, mode="bicubic")
    return images.roll((3, -2), (2, 3)), images


def train(
    model: nn.Module, steps: int, device: torch.device, rank: int = 0, world: int = 1
) -> None:
    """Each of `world` processes takes an equal share of every batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        shifted, target = (part[rank::world].to(device) for part in make_batch(step))
        loss = F.mse_loss(model(shifted), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains with DDP or FSDP, under torchrun.")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", help="a file for the trained state dict")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if BATCH % world != 0:
        parser.error(f"the number of processes must divide the batch of {BATCH}")

    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = make_model().to(device)
    if options.strategy == "ddp":
        train(nn.parallel.DistributedDataParallel(model), options.steps, device, rank, world)
        state = model.state_dict()
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (world,))
        for part in (*model.children(), model):
            fully_shard(part, mesh=mesh)
        train(model, options.steps, device, rank, world)
        state = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    if options.save and rank == 0:
        torch.save(state, options.save)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
