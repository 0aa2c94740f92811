"""The operators' schemas, which the CPU library defines as it loads."""

import re
from pathlib import Path

import torch

from deformkit._runtime.internals import OpOverload, add_tags
from deformkit._torch_version import TAGS

_LINES = Path(__file__).with_suffix(".txt").read_text(encoding="ascii").splitlines()
SCHEMAS = {line.partition("(")[0]: line for line in _LINES if not line.startswith("#")}


def find_op(name: str) -> OpOverload:
    return getattr(torch.ops.deformkit, name).default


def differentiable_arguments(name: str) -> list[str]:
    """The names of an operator's leading tensors, for which its backward operator has results."""
    count = SCHEMAS[f"{name}_backward"].partition("->")[2].count("Tensor")
    return re.findall(r"Tensor\?? (\w+)", SCHEMAS[name])[:count]


def define_missing(registry: torch.library.Library) -> None:
    """Without the CPU library, defines the operators here."""
    for name, schema in SCHEMAS.items():
        if not hasattr(torch.ops.deformkit, name):
            registry.define(schema)
        add_tags(find_op(name), TAGS)
