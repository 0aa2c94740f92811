"""The benchmark's grid_sample forms compute what the operators do."""

import pytest
import torch

from deformkit._cli.bench.case import Settings
from deformkit._cli.bench.gather import AggregateCase, AttentionCase
from support import assert_near

CASES = [
    AggregateCase("aggregate", "", 3, size=5, groups=2),
    AttentionCase("encoder", "", 2, ((6, 7), (3, 4)), heads=2),
    AttentionCase("decoder", "", 1, ((6, 7), (3, 4)), queries=5),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_both_contestants_agree(case):
    tensors = case.tensors(Settings())
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    outputs = [contestant.prepare(case, tensors, Settings())() for contestant in case.contestants()]
    pull = torch.randn_like(outputs[0])
    ours, theirs = ((output, *torch.autograd.grad(output, leaves, pull)) for output in outputs)
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected)
    forward_bytes, backward_bytes = case.planned_scratch(tensors)
    assert 0 < forward_bytes < backward_bytes
