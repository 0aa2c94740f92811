import numpy as np
import onnx
import pytest

import reference
from deformkit_onnx import optimize
from graphs import Attention, Graph, assert_computes, assert_left_alone, normal, op_types, run


def private_model(op_type, domain, feed, weights=(), dynamic=(), opset=11, **attributes):
    g = Graph(opset, next(iter(feed.values())).dtype)
    for name, array in feed.items():
        shape = [f"{name}{a}" if a in dynamic else size for a, size in enumerate(array.shape)]
        g.input(name, shape, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    return g.model(g.Identity(getattr(g, op_type)(*feed, *weights, domain=domain, **attributes)))


def translated(model):
    result = optimize(model)
    assert {opset.domain for opset in result.opset_import} <= {"", "deformkit"}
    return result


CONV = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 2, "deform_groups": 2}
WEIGHT, BIAS = normal(6, 2, 3, 3), normal(6)


def conv_feed(size=(4, 9)):
    offset = normal(2, 36, *size, scale=2)
    return {"input": normal(2, 4, 7, 9), "offset": offset, "mask": normal(2, 18, *size)}


def conv_expected(input, offset, mask=None, bias=None):
    return reference.deform_conv(input, WEIGHT, offset, bias, mask, (2, 1), (1, 2), (1, 2))


@pytest.mark.parametrize(("domain", "padding"), [("mmcv", [1, 2]), ("mmdeploy", [1, 1, 2, 2])])
def test_deform_conv(domain, padding):
    feed = conv_feed()
    del feed["mask"]
    model = private_model("MMCVDeformConv2d", domain, feed, [WEIGHT], **CONV | {"padding": padding})
    assert_computes(translated(model), feed, conv_expected(**feed))


@pytest.mark.parametrize("bias", [[], [BIAS]], ids=["no bias", "bias"])
def test_modulated_deform_conv(bias):
    feed = conv_feed()
    model = translated(
        private_model("MMCVModulatedDeformConv2d", "mmcv", feed, [WEIGHT, *bias], **CONV)
    )
    assert op_types(model) == ["DeformConv", "Identity"]
    assert_computes(model, feed, conv_expected(*feed.values(), *bias))


@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)], ids=["fixed", "dynamic"])
def test_oversized_offsets_are_read_as_flat_memory(dynamic):
    feed, fitting = conv_feed((7, 9)), conv_feed()
    model = private_model("MMCVModulatedDeformConv2d", "mmdeploy", feed, [WEIGHT], dynamic, **CONV)
    flat = {
        name: array.reshape(2, -1)[:, : fitting[name][0].size].reshape(fitting[name].shape)
        for name, array in feed.items()
    }
    assert_computes(translated(model), feed, conv_expected(**flat))


def attention_feed(dtype=np.float32):
    return {
        "value": normal(2, 26, 2, 4, dtype=dtype),
        "shapes": np.array([[4, 5], [2, 3]], np.int64),
        "starts": np.array([0, 20], np.int64),
        "locations": normal(2, 7, 2, 2, 3, 2, dtype=dtype, scale=0.4) + dtype(0.5),
        "weights": normal(2, 7, 2, 2, 3, dtype=dtype),
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_attention(dtype):
    feed = attention_feed(dtype)
    feed["locations"][0, 0, 0, 0, 0] = 6e4
    model = translated(private_model("MMCVMultiScaleDeformableAttention", "mmdeploy", feed))
    places, weights = feed["locations"].reshape(2, 7, 2, 6, 2), feed["weights"].reshape(2, 7, 2, 6)
    assert run(model, feed).dtype == dtype
    assert_computes(
        model, feed, reference.attention(feed["value"], feed["shapes"], places, weights, 3)
    )


def test_attention_over_levels_that_overlap_is_left_alone():
    feed, g = attention_feed(), Graph(11)
    value, places, weights = (g.input(n, feed[n].shape) for n in ("value", "locations", "weights"))
    inputs = (value, feed["shapes"], [0, 3], places, weights)
    model = g.model(g.MMCVMultiScaleDeformableAttention(*inputs, domain="mmdeploy"))
    assert_left_alone(model, "do not follow one another")


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
def test_attention_of_private_samplers(is_dynamic):
    options = {"domain": "mmdeploy", "interpolation_mode": 0, "padding_mode": 0, "align_corners": 0}
    layer = Attention(is_dynamic=is_dynamic, opset=15, sampling=tuple(options.items()))
    model = layer.model()
    for node in model.graph.node:
        node.op_type = node.op_type.replace("GridSample", "grid_sampler")
    model = translated(model)
    assert "GridSample" not in op_types(model)
    assert_computes(model, layer.feed(), layer.expected(layer.feed()))


@pytest.mark.parametrize("dynamic", [(), (0, 1, 2)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("remove_center", [0, 1])
def test_dcn_v3(remove_center, dynamic):
    options = {"kernel": (3, 5), "stride": (2, 1), "pad": (1, 3), "dilation": (1, 2)}
    taps = 15 - remove_center
    feed = {
        "input": normal(2, 7, 9, 8),
        "offset": normal(2, 4, 7, 4 * taps, scale=2),
        "mask": normal(2, 4, 7, 2 * taps),
    }
    attributes = {f"{n}_{a}": pair[i] for n, pair in options.items() for i, a in enumerate("hw")}
    attributes |= {"group": 2, "group_channels": 4, "offset_scale": 1.5}
    attributes |= {"remove_center": 1} if remove_center else {}
    model = translated(private_model("TRTDCNv3", "mmdeploy", feed, (), dynamic, **attributes))
    expected = reference.dcn_v3(*feed.values(), *options.values(), 2, 1.5, remove_center)
    assert_computes(model, feed, expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stride": [0, 1]}, "attribute stride"),
        ({"groups": None}, "attribute groups must hold integers from 1 on, but is missing"),
        ({"dilation": "wide"}, "attribute dilation"),
        ({"padding": [1, 2, 1, 2]}, "differs between two sides"),
        ({"opset": 10}, "opset 10 cannot be converted safely"),
    ],
)
def test_a_node_that_is_not_understood_is_left_alone(change, reason):
    model = private_model(
        "MMCVModulatedDeformConv2d", "mmcv", conv_feed(), [WEIGHT], **CONV | change
    )
    assert_left_alone(model, reason)


def test_other_nodes_keep_their_meaning_in_the_new_opset():
    def neighbours(g, image):
        boxes = np.array([[0.5, 1, 6, 3]])
        image = g.Resize(g.Softmax(image, axis=1), np.zeros(0), [1.0, 1, 2, 1.5], mode="linear")
        pooled = g.RoiAlign(image, boxes, [1], output_height=2, output_width=2)
        first, second = g.Split(pooled, axis=1, outputs=2)
        rows = g.Unsqueeze(g.ReduceSum(second, axes=[2], keepdims=0), axes=[3])
        return g.Add(g.ReduceMean(first, axes=[3]), rows)

    feed, g, rest = conv_feed(), Graph(11), Graph(11)
    inputs = [g.input(name, array.shape) for name, array in feed.items()]
    layer = g.MMCVModulatedDeformConv2d(*inputs, WEIGHT, domain="mmcv", **CONV)
    model = g.model(neighbours(g, layer))
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    image = conv_expected(**feed).astype(np.float32)
    expected = run(rest.model(neighbours(rest, rest.input("image", image.shape))), {"image": image})
    result = translated(model)
    assert result.metadata_props == model.metadata_props
    assert [input.name for input in result.graph.input] == inputs
    assert_computes(result, feed, expected)
