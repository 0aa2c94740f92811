import numpy as np
import onnx
import onnxruntime
import pytest

from deformkit_onnx import optimize
from graphs import (
    GatherConv,
    assert_close,
    assert_computes,
    assert_left_alone,
    at,
    op_types,
    run,
    session,
)

LAYERS = {
    "plain": {},
    "no mask": {"has_mask": False},
    "one tap": {"kernel": (1, 1), "padding": (0, 0)},
    "uneven": {"kernel": (2, 3), "stride": (2, 1), "padding": (0, 3), "dilation": (1, 2)},
    "groups": {"batch": 2, "channels": 6, "groups": 2, "offset_groups": 3},
    "one pixel": {"size": (4, 3), "stride": (3, 2), "padding": (0, 0)},
    "GatherElements": {"by_elements": True, "offset_groups": 2},
    "opset 12": {"opset": 12},
    "opset 22": {"opset": 22},
    "float16": {"dtype": np.float16},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_becomes_one_node(name):
    layer = GatherConv(**LAYERS[name])
    model = layer.model()
    before = model.SerializeToString()
    rewritten = optimize(model)
    assert model.SerializeToString() == before
    assert set(op_types(rewritten)) == {"Reshape", "DeformConv"}
    assert rewritten.opset_import[0].version == max(layer.opset, 19)
    assert run(rewritten, layer.feed).dtype == layer.dtype
    assert_computes(rewritten, layer.feed, layer.expected())


@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"float16"}))
def test_a_layer_is_found_after_the_runtime_has_simplified_it(name, tmp_path):
    layer, options = GatherConv(**LAYERS[name]), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "simple.onnx")
    assert_close(session(layer.model(), options=options).run(None, layer.feed)[0], layer.expected())
    rewritten = optimize(onnx.load(tmp_path / "simple.onnx"))
    assert op_types(rewritten) == ["DeformConv"]
    assert_computes(rewritten, layer.feed, layer.expected())


def test_a_file_that_only_claims_dynamic_sizes_is_rewritten():
    layer = GatherConv()
    model = layer.model()
    for input in model.graph.input:
        for axis in (0, 2, 3):
            input.type.tensor_type.shape.dim[axis].dim_param = f"{input.name}{axis}"
    rewritten = optimize(model)
    assert "GatherND" not in op_types(rewritten)
    assert_computes(rewritten, layer.feed, layer.expected())


def test_a_limit_on_the_offsets_stays():
    layer = GatherConv(edit=at("offset", lambda g, v: g.Clip(v, -2.0, 2.0)))
    rewritten = optimize(layer.model())
    assert op_types(rewritten) == ["Clip", "Reshape", "DeformConv"]
    assert_computes(rewritten, layer.feed, run(layer.model(), layer.feed))


def test_sums_that_are_also_read_without_the_bias_keep_their_value():
    kept = []
    layer = GatherConv(edit=at("sums", lambda g, v: kept.append(v) or v))
    g = layer.graph()
    rewritten = optimize(g.model(layer.write(g), *kept))
    assert "GatherND" not in op_types(rewritten)
    output, sums = session(rewritten).run(None, layer.feed)
    assert_close(output, layer.expected())
    assert_close(sums, layer.expected() - layer.bias[:, None, None])


def one_tap_moved(g, grid):
    grid[0, 0, 4, 0, 3, 5] += 1
    return grid


LOOKALIKES = {
    "squared fractions": ("fraction", lambda g, v: g.Mul(v, v), "computes something else"),
    "one tap of one pixel moved": ("grid", one_tap_moved, "computes something else"),
    "half a pixel off": ("grid", lambda g, v: v + 0.5, "convolution's grid"),
    "stops short of the border": ("last pixel", lambda g, v: v - 1, "Clip that is no part"),
    "wraps far away": (
        "cell",
        lambda g, v: g.Cast(g.Cast(v, to=onnx.TensorProto.INT16), to=onnx.TensorProto.INT64),
        "Cast that is no part",
    ),
    "limits what is rare": ("fraction", lambda g, v: g.Clip(v, 1e-9, 1.0), "Clip that is no part"),
    "limits large pixels": ("padded", lambda g, v: g.Clip(v, -99.0, 99.0), "border of zeros"),
    "scaled by an input": (
        "fraction",
        lambda g, v: g.Mul(v, g.input("scale", [])),
        "also depends on the input scale",
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_alone(name):
    place, change, reason = LOOKALIKES[name]
    assert_left_alone(GatherConv(edit=at(place, change)).model(), reason)


def test_a_border_that_repeats_the_edge_is_left_alone():
    model = GatherConv().model()
    (pad,) = (node for node in model.graph.node if node.op_type == "Pad")
    pad.attribute.append(onnx.helper.make_attribute("mode", "edge"))
    assert_left_alone(model, "computes something else")


def test_samples_that_are_also_an_output_are_left_alone():
    kept = []
    layer = GatherConv(edit=at("samples", lambda g, v: kept.append(v) or v))
    g = layer.graph()
    assert_left_alone(g.model(layer.write(g), *kept), "also read from outside")


def test_a_layer_in_a_branch_is_reported():
    layer = GatherConv()
    outer, inner = layer.graph(), layer.graph()
    inner.proto.ClearField("input")
    branch, outer.names = inner.model(layer.write(inner)).graph, inner.names
    other = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["input"], ["n"])], "else", [], [])
    other.output.add(name="n")
    flag = outer.input("flag", [], onnx.TensorProto.BOOL)
    model = outer.model(outer.If(flag, then_branch=branch, else_branch=other))
    assert_left_alone(model, "inside a branch")
