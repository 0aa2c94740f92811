"""The benchmark's grid_sample forms compute what the operators do."""

import pytest
import torch

from benchmarks import contestants
from deformkit._cli.bench.cases import AggregateCase, AttentionCase, Settings
from support import assert_near

CASES = [
    AggregateCase("aggregate", "", 3, size=5, groups=2),
    AttentionCase("encoder", "", 2, ((6, 7), (3, 4))),
    AttentionCase("decoder", "", 1, ((6, 7), (3, 4)), queries=5),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_both_contestants_agree(case):
    tensors = case.tensors(Settings())
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    outputs = [case.ours(tensors)(), contestants.yardstick(case).prepare(case, tensors)()]
    pull = torch.randn_like(outputs[0])
    ours, theirs = ((output, *torch.autograd.grad(output, leaves, pull)) for output in outputs)
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected)
