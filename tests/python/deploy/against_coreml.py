"""Converts the layers by the manual's recipe. Only macOS could run the result."""

import coremltools
import pytest
import torch
from torch import nn

from deformkit import DeformAggregate2d, MultiScaleDeformAttn, PackedDeformConv1d, export_as
from deploy_cases import network


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = MultiScaleDeformAttn(8, 2, 2, 3)

    def forward(self, query, value, references, padding):
        return self.layer(query, value, references, [(4, 5), (2, 3)], padding > 0.5)


MODELS = {
    "1d": (lambda: PackedDeformConv1d(4, 6, 3, max_offset=2), [(1, 4, 7)]),
    "2d": (network, [(1, 4, 7, 9)]),
    "aggregation": (lambda: DeformAggregate2d(8, 3, 2, 1, groups=2), [(1, 6, 7, 8)]),
    "points": (Attention, [(2, 5, 8), (2, 26, 8), (2, 5, 2, 2), (2, 26)]),
    "boxes": (Attention, [(1, 5, 8), (1, 26, 8), (1, 5, 1, 4), (1, 26)]),
}


@pytest.mark.parametrize("kind", MODELS)
def test_core_ml(kind, tmp_path):
    build, shapes = MODELS[kind]
    model, inputs = build().eval(), tuple(map(torch.rand, shapes))
    with export_as("grid_sample"):
        program = torch.export.export(model, inputs).run_decompositions({})
    converted = coremltools.convert(
        program,
        minimum_deployment_target=coremltools.target.iOS16,
        compute_precision=coremltools.precision.FLOAT32,
    )
    converted.save(str(tmp_path / "model.mlpackage"))
    spec = coremltools.utils.load_spec(str(tmp_path / "model.mlpackage"))
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    assert "resample" in {operation.type for operation in block.operations}
    (output,) = spec.description.output
    assert tuple(output.type.multiArrayType.shape) == model(*inputs).shape
