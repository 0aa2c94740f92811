import numpy as np
import onnx
import pytest

from deformkit_onnx import optimize
from graphs import (
    Attention,
    assert_close,
    assert_computes,
    assert_left_alone,
    at,
    normal,
    op_types,
    run,
    session,
)

LAYERS = {
    "plain": {},
    "one level": {"points": (4,)},
    "uneven points": {"points": (3, 6, 1)},
    "transposed first": {"splits_first": False},
    "one head": {"heads": 1},
    "opset 16": {"opset": 16},
    "opset 20": {"opset": 20},
    "float16": {"dtype": np.float16, "points": (1, 2)},
}


def rewritten(layer):
    model = optimize(layer.model())
    assert "GridSample" not in op_types(model)
    assert op_types(model).count(f"DeformAttention{len(layer.points)}") == 1
    assert model.opset_import[0].version == layer.opset
    return model


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_becomes_one_node(name):
    layer = Attention(**LAYERS[name])
    feed = layer.feed()
    assert_close(run(layer.model(), feed), layer.expected(feed))
    assert_computes(rewritten(layer), feed, layer.expected(feed))


@pytest.mark.parametrize("name", ["plain", "uneven points", "transposed first"])
def test_dynamic_sizes_stay_dynamic(name):
    layer = Attention(is_dynamic=True, **LAYERS[name])
    model = rewritten(layer)
    for feed in (layer.feed(1, (130, 70), 9), layer.feed(4, (5, 200), 1)):
        assert_computes(model, feed, layer.expected(feed))


def test_grids_that_were_folded_into_constants_are_joined():
    layer = Attention(has_constant_grid=True, points=(1, 3))
    assert_computes(rewritten(layer), layer.feed(), layer.expected(layer.feed()))


@pytest.mark.parametrize("place", ["grid", "grid by head", "weights", "sums"])
def test_a_limit_beside_the_layer_stays(place):
    layer = Attention(edit=at(place, lambda g, v: g.Clip(v, -0.5, 0.5)), is_dynamic=True)
    assert_computes(rewritten(layer), layer.feed(), run(layer.model(), layer.feed()))


def test_rewriting_twice_changes_nothing():
    once = rewritten(Attention())
    assert optimize(once) == once


@pytest.mark.parametrize(
    "sampling", [("align_corners", 1), ("mode", "nearest"), ("padding_mode", "border")]
)
def test_other_sampling_is_left_alone(sampling):
    assert_left_alone(Attention(sampling=(sampling,)).model(), "{}={}".format(*sampling))


def test_levels_in_another_order_than_their_points_are_left_alone():
    model = Attention(edit=at("levels", lambda g, levels: levels[::-1])).model()
    assert_left_alone(model, "computes something else")


def test_weights_for_each_channel_are_left_alone():
    model = Attention(edit=at("weights", lambda g, v: g.Mul(v, np.ones((3, 1, 1))))).model()
    assert_left_alone(model, "each element")


def test_a_limit_that_acts_only_on_large_inputs_is_left_alone():
    def first_queries(g, place, value):
        is_limited = place in ("grid by head", "weights")
        return g.Slice(value, [0], [1000], [2]) if is_limited else value

    assert_left_alone(Attention(is_dynamic=True, edit=first_queries).model(), "at every size")


def test_samples_that_are_also_an_output_are_left_alone():
    kept = []
    layer = Attention(edit=at("samples", lambda g, v: kept.append(v) or v))
    g = layer.graph()
    assert_left_alone(g.model(layer.write(g), *kept), "also read from outside")


def test_a_model_that_cannot_run_at_the_guessed_sizes_is_left_alone():
    layer = Attention(is_dynamic=True, edit=at("weights", lambda g, v: g.Reshape(v, [4, 1, 5, 6])))
    assert_left_alone(layer.model(), "with image as (2, 6, 256, 320)")


def test_a_model_that_runs_at_one_size_is_rewritten_when_that_is_given():
    layer = Attention(is_dynamic=True, edit=at("grid", lambda g, v: g.Reshape(v, [0, 5, 2, 6, 2])))
    assert_left_alone(layer.model(), "give them by --shape")
    model = optimize(layer.model(), shapes={n: a.shape for n, a in layer.feed(batch=1).items()})
    assert "GridSample" not in op_types(model)
    feed = layer.feed(3, (40, 50))
    assert_computes(model, feed, layer.expected(feed))


def test_a_grid_in_float64_is_narrowed():
    layer = Attention(edit=at("grid", lambda g, v: g.Cast(v, to=onnx.TensorProto.DOUBLE)))
    assert_computes(rewritten(layer), layer.feed(), layer.expected(layer.feed()))


def test_a_layer_in_float64_is_left_alone():
    assert_left_alone(Attention(dtype=np.float64).model(), "it is in double")


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_what_all_heads_share_is_expanded_and_changes_no_bit(is_dynamic):
    kept = []

    def located(g, offsets):
        centres = g.ReduceMean(offsets, axes=[2, 3])
        kept.append(g.Sub(g.Add(centres, g.Mul(offsets, normal(6, 1))), 0.25))
        return kept[-1]

    layer = Attention(is_dynamic=is_dynamic, edit=at("grid", located))
    g = layer.graph()
    model = g.model(layer.write(g), *kept)
    faster = optimize(model)
    assert op_types(faster).count("Expand") == 2
    before, after = (session(each).run(None, layer.feed()) for each in (model, faster))
    assert_close(after[0], before[0])
    np.testing.assert_array_equal(after[1], before[1])
