"""patch_transformers, on small models with random weights."""

import copy
import importlib
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import deformkit
from compat_support import assert_same, our_operators, results
from test_drop_in_networks import TOOL

ATTENTION = "multi_scale_deform_attn"
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SIZES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "num_queries": 7,
}


def deformable_detr():
    backbone = transformers.ResNetConfig(**BACKBONE, out_indices=[2, 3, 4])
    for_version_4 = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **for_version_4, **SIZES)
    return transformers.DeformableDetrForObjectDetection(config)


def rt_detr():
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**BACKBONE, out_indices=[2, 3, 4]),
        encoder_in_channels=[8, 16, 16],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        **SIZES,
    )
    return transformers.RTDetrForObjectDetection(config)


@pytest.mark.parametrize(("build", "layers"), [(deformable_detr, 3), (rt_detr, 2)])
def test_outputs_and_gradients_stay_the_same(build, layers):
    model = runpy.run_path(TOOL)["Detector"](build()).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    images = torch.randn(2, 3, 64, 96, dtype=torch.float64)
    expected = results(model, images)
    assert all(g.any() for name, g in expected.items() if "sampling_offsets" in name)
    with deformkit.patch_transformers(), deformkit.patch_transformers():
        assert_same(results(model, images), expected)
        assert our_operators(model, images) == [ATTENTION] * layers
        with torch.autocast("cpu"):
            assert model.float()(images.float()).isfinite().all()
    assert our_operators(model, images.float()) == []


@pytest.mark.parametrize(
    ("model", "suffix", "points", "options"),
    [
        ("mask2former", "", (2, 3), ()),
        ("rt_detr_v2", "_v2", (6,), ([3, 3],)),
        ("d_fine", "_v2", (7,), ([2, 5],)),
        ("d_fine", "_v2", (7,), ([2, 5], "discrete")),
    ],
)
def test_models_that_call_a_function(model, suffix, points, options):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")

    def call(value, locations, weights):
        function = getattr(module, f"multi_scale_deformable_attention{suffix}")
        return function(value, [(4, 5), (2, 3)], locations, weights, *options)

    shapes = [(2, 26, 3, 4), (2, 5, 3, *points, 2), (2, 5, 3, *points)]
    tensors = [1.4 * torch.rand(shape, dtype=torch.float64) - 0.2 for shape in shapes]
    expected = results(call, *tensors)
    with deformkit.patch_transformers():
        assert_same(results(call, *tensors), expected)
        assert our_operators(call, *tensors) == [ATTENTION]


@pytest.mark.parametrize(("model", "prefix"), [("d_fine", "DFine"), ("deimv2", "Deimv2")])
def test_layers_that_keep_the_function_switch_revert_and_pickle(model, prefix):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    config = getattr(transformers, f"{prefix}Config")(d_model=16, num_feature_levels=2)
    config.decoder_n_points = [2, 5]
    build = getattr(module, f"{prefix}MultiscaleDeformableAttention")
    value, locations, weights = (
        torch.rand(1, 26, 2, 4),
        torch.rand(1, 5, 2, 7, 2),
        torch.rand(1, 5, 2, 7),
    )

    def runs(layer):
        arguments = (value, [(4, 5), (2, 3)], locations, weights, [2, 5])
        return our_operators(layer.ms_deformable_attn_core, *arguments)

    layers = [build(config)]
    with deformkit.patch_transformers():
        layers.append(build(config))
        layers += [*copy.deepcopy(layers), *pickle.loads(pickle.dumps(layers))]
        assert all(runs(layer) == [ATTENTION] for layer in layers)
    assert not any(map(runs, pickle.loads(pickle.dumps(layers)) + layers))


@pytest.mark.filterwarnings("error:deformkit left")
def test_every_model_that_has_the_attention_is_switched():
    paths = Path(transformers.__path__[0]).glob("models/*/modeling_*.py")
    marks = (b"class MultiScaleDeformableAttention(", b"def multi_scale_deformable_attention")
    paths = [path for path in paths if any(mark in path.read_bytes() for mark in marks)]
    assert len(paths) > 10
    with deformkit.patch() as patch:
        for path in paths:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            assert f"{module.__name__}: " in str(patch)


def test_it_says_when_it_finds_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.import_module("transformers"), "__path__", [str(tmp_path)])
    with pytest.warns(RuntimeWarning, match="found nothing to patch"):
        deformkit.patch_transformers().undo()


def test_it_leaves_a_form_that_it_does_not_know(monkeypatch):
    module = importlib.import_module("transformers.models.rt_detr.modeling_rt_detr")
    monkeypatch.setattr(module.MultiScaleDeformableAttention, "forward", lambda self, value: value)
    with pytest.warns(RuntimeWarning, match="rt_detr.* alone"), deformkit.patch_transformers():
        assert module.MultiScaleDeformableAttention()(3) == 3
