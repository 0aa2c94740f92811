"""A copy of a known function is switched, and no mutant is. `make test-projects` has more."""

import runpy
import sys

import pytest

import mutants
from callers import plain_function
from deformkit.compat._patches import known
from support import ROOT

MMCV = [
    ("mmcv.ops.deform_conv", "DeformConv2dFunction"),
    ("mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"),
    ("mmcv.ops.multi_scale_deform_attn", "MultiScaleDeformableAttnFunction"),
    ("mmcv.ops.multi_scale_deform_attn", "multi_scale_deformable_attn_pytorch"),
]
TRANSFORMERS = [
    ("transformers.models.rt_detr.modeling_rt_detr", "MultiScaleDeformableAttention.forward"),
    ("transformers.models.mask2former.modeling_mask2former", "multi_scale_deformable_attention"),
    ("transformers.models.d_fine.modeling_d_fine", "multi_scale_deformable_attention_v2"),
]


@pytest.mark.parametrize(("module", "name"), MMCV)
def test_mmcv(module, name, tmp_path):
    mutants.check_known_function(module, name, tmp_path)


@pytest.mark.parametrize(("module", "name"), TRANSFORMERS)
def test_transformers(module, name, tmp_path):
    mutants.check_known_function(module, name, tmp_path)


def test_each_checked_version_has_a_form():
    forms = {*known.PLAIN_FORMS, *known.AUTOGRAD_FORMS}
    assert forms - set(known.checked_versions().values()) <= {"split_points"}
    assert set(known.checked_versions().values()) <= forms


@pytest.mark.parametrize(
    ("edit", "status", "printed"),
    [("pass", 0, " grid_sample new.attend\n"), ("value = value.detach()", 1, "")],
)
def test_the_tool_prints_a_fingerprint_after_comparing(
    edit, status, printed, tree, capsys, monkeypatch
):
    tree.add("new", plain_function("attend", edit=edit))
    monkeypatch.setattr(sys, "argv", ["fingerprint.py", "new.attend"])
    assert runpy.run_path(ROOT / "tools/fingerprint.py")["main"]() == status
    assert capsys.readouterr().out[16:] == printed
