import copy
import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import deformkit
from deformkit import PackedDeformConv2d, convert

pytestmark = pytest.mark.filterwarnings("ignore:convert takes the model")


def converted_names(model):
    return [name for name, module in model.named_modules() if hasattr(module, "predictor")]


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(8),
        nn.Sequential(
            nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, (1, 3), padding="same", dilation=2, groups=4)
        ),
        nn.Unflatten(1, (2, 4)),
        nn.Conv3d(2, 3, 2),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 3),
    ).double()


def test_output_is_unchanged_and_the_offsets_can_learn():
    model, input = network().eval(), torch.randn(2, 3, 9, 9, dtype=torch.float64)
    before, expected = copy.deepcopy(model.state_dict()), model(input)
    assert convert(model) is model
    assert converted_names(model) == ["0", "2.1", "4", "6"]
    assert not any(module.training for module in model.modules())
    output = model(input)
    assert_close(output, expected)
    output.square().sum().backward()
    assert all(model.get_submodule(n).predictor.weight.grad.any() for n in converted_names(model))
    missing, unexpected = model.load_state_dict(before, strict=False)
    assert not unexpected and all(".predictor." in key for key in missing)
    assert converted_names(convert(model)) == ["0", "2.1", "4", "6"]


def test_where_replaces_the_default_choice():
    model = convert(network(), where=lambda name, conv: name.startswith("2."))
    assert converted_names(model) == ["2.0", "2.1"]


def test_a_bare_convolution_is_returned_converted():
    assert isinstance(convert(nn.Conv2d(1, 1, 3)), PackedDeformConv2d)


def test_what_was_shared_stays_shared():
    shared, tied = nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)
    tied.weight = shared.weight.requires_grad_(False)
    model = convert(nn.Sequential(shared, nn.Sequential(shared), tied))
    assert isinstance(model[0], PackedDeformConv2d) and model[0] is model[1][0]
    assert model[0].weight is model[2].weight and not model[0].weight.requires_grad


def test_offset_predictors_are_left_alone():
    block = nn.ModuleDict(
        {"conv_offset": nn.Conv2d(2, 18, 3), "dcn": deformkit.DeformConv2d(2, 2, 3)}
    )
    assert converted_names(convert(block)) == []


class Doubled(nn.Conv2d):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), "padding_mode='reflect'"),
        (lambda: Doubled(2, 2, 3), "is a Doubled"),
        (lambda: nn.utils.spectral_norm(nn.Conv2d(2, 2, 3)), "has hooks"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), "Parametrized"),
        (lambda: nn.LazyConv2d(2, 3), "is a LazyConv2d"),
    ],
)
def test_a_convolution_that_would_change_is_not_converted(make, reason):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), make())
    with pytest.raises(ValueError, match=reason):
        convert(model, where=lambda name, conv: True)
    assert converted_names(model) == []
    with pytest.warns(UserWarning, match=reason):
        assert converted_names(convert(model)) == ["0"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="model must be an nn.Module"):
        convert(network().state_dict())
    with pytest.raises(ValueError, match="where must be a function"):
        convert(network(), where="layer4")


def convnext():
    with torch.device("meta"):
        return torchvision.models.convnext_tiny()


def with_an_obstacle():
    return nn.Sequential(nn.Conv2d(64, 64, 3), Doubled(64, 64, 3), nn.Conv2d(64, 64, 7, groups=64))


@pytest.mark.filterwarnings("ignore:convert leaves")
@pytest.mark.parametrize(
    ("make", "growth", "kept"),
    [(convnext, r"28,589,128 to 76,3\d\d,\d+", 4), (with_an_obstacle, "77,056 to 553,774", 1)],
)
def test_growth_by_more_than_half_is_announced_with_a_choice_that_avoids_it(make, growth, kept):
    with pytest.warns(UserWarning, match=f"from {growth} parameters") as caught:
        convert(make())
    assert caught[-1].filename == __file__
    where = eval(str(caught[-1].message).partition("where=")[2])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(converted_names(convert(make(), where))) == kept


def test_half_is_the_limit_and_a_warning_made_an_error_changes_nothing():
    warnings.simplefilter("error")
    # The predictor of a 3x3 kernel has 27 outputs.
    assert converted_names(convert(nn.Sequential(nn.Conv2d(2, 54, 3)))) == ["0"]
    model = nn.Sequential(nn.Conv2d(2, 53, 3))
    with pytest.raises(UserWarning, match="Even the widest layers add more than half"):
        convert(model)
    assert converted_names(model) == []
