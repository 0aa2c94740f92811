"""The operators' schemas, which the CPU library defines as it loads."""

import re
from pathlib import Path

import torch

from deformkit._runtime.internals import add_tag

_LINES = Path(__file__).with_suffix(".txt").read_text(encoding="ascii").splitlines()
SCHEMAS = {line.partition("(")[0]: line for line in _LINES if not line.startswith("#")}


def differentiable_arguments(name: str) -> list[str]:
    """The names of an operator's leading tensors, for which its backward operator has results."""
    count = SCHEMAS[f"{name}_backward"].partition("->")[2].count("Tensor")
    return re.findall(r"Tensor\?? (\w+)", SCHEMAS[name])[:count]


def ensure_defined(registry: torch.library.Library, name: str) -> None:
    """Without the CPU library, defines the operator here, for the portable path to serve."""
    if not hasattr(torch.ops.deformkit, name):
        registry.define(SCHEMAS[name])
    add_tag(getattr(torch.ops.deformkit, name).default, torch.Tag.pt2_compliant_tag)
