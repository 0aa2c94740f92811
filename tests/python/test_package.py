"""What users' saved files and type checkers rely on, and the oldest PyTorch."""

from importlib.resources import files

import pytest
import torch

import deformkit
from conv_cases import RANKS
from deformkit._runtime.operator import OPERATORS
from support import ROOT, run_python

# Exported and scripted programs store calls to these. An entry may never change.
CONV_ARGUMENTS = (
    "Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, "
    "int[] stride, int[] padding, int[] dilation, bool edge_gradient"
)
SCHEMAS = {f"deform_conv{rank}d": (CONV_ARGUMENTS, 5) for rank in RANKS}
SCHEMAS["deform_aggregate2d"] = (
    "Tensor input, Tensor offset, Tensor mask, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, int groups, float offset_scale, bool remove_center, bool edge_gradient",
    3,
)
SCHEMAS["multi_scale_deform_attn"] = (
    "Tensor value, Tensor sampling_locations, Tensor attention_weights, Tensor? spatial_shapes, "
    "SymInt[] level_sizes, bool edge_gradient",
    3,
)


def test_every_operator_has_a_pinned_schema():
    assert set(OPERATORS) == set(SCHEMAS)


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_never_change(name):
    arguments, gradients = SCHEMAS[name]
    forward, backward = (getattr(torch.ops.deformkit, name + end) for end in ("", "_backward"))
    assert str(forward.default._schema) == f"deformkit::{name}({arguments}) -> Tensor"
    assert str(backward.default._schema) == (
        f"deformkit::{name}_backward(Tensor grad_output, {arguments}, bool[] output_mask) -> "
        f"({', '.join(['Tensor'] * gradients)})"
    )


@pytest.mark.parametrize("rank", RANKS)
def test_names_in_checkpoints_never_change(rank):
    packed = f"PackedDeformConv{rank}d"
    keys = list(getattr(deformkit, packed)(2, 2, 1).state_dict())
    assert keys == ["weight", "bias", "predictor.weight", "predictor.bias"]


def test_the_changelog_names_this_version():
    assert f"\n## {deformkit.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_package_is_marked_as_typed():
    assert (files("deformkit") / "py.typed").is_file()


def test_an_old_pytorch_is_refused_before_anything_else_is_imported():
    output = run_python("""
        import sys, types

        for version in ("2.0.1+cu118", "1.13.1", "2.1.0a0+32f93b1"):
            sys.modules["torch"] = types.SimpleNamespace(__version__=version)
            try:
                import deformkit
            except (ImportError, AttributeError) as error:
                print(error)
    """)
    first, second, prerelease = output.splitlines()
    assert "needs PyTorch 2.1 or later" in first
    assert "this is PyTorch 2.0.1+cu118. Upgrade it" in first
    assert "this is PyTorch 1.13.1" in second
    assert "2.1 or later" not in prerelease
