"""The hardware and software that a run's figures belong to."""

import importlib.metadata
import platform
from pathlib import Path

import torch

from deformkit._cli.bench.case import Settings


def _cpu_field(*names: str) -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


def has_bfloat16_dot_product() -> bool:
    """One that the kernels use."""
    return (
        "avx512_bf16" in _cpu_field("flags").split() and _cpu_field("vendor_id") != "GenuineIntel"
    )


def describe_device(settings: Settings) -> str:
    if settings.device != "cpu":
        return torch.cuda.get_device_name(settings.device)
    model = _cpu_field("model name") or platform.processor() or platform.machine()
    return f"{model}, {torch.ops.deformkit._cpu_isa()}"


def versions(modules: list[str]) -> dict[str, str]:
    """Read from the packages' metadata, as importing a peer here could crash this process."""
    found = {}
    for module in modules:
        try:
            found[module] = importlib.metadata.version(module)
        except importlib.metadata.PackageNotFoundError:
            found[module] = "(version unknown)"
    return found
