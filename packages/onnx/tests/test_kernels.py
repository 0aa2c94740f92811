import importlib
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import deformkit_onnx
import reference
from graphs import Attention, Graph, assert_close, normal, run, session


def conv_model(feed, weight=None, opset=19, **attributes):
    """Every size is dynamic, so that only the kernel can object to one."""
    g = Graph(opset, feed["X"].dtype)
    for name, array in feed.items():
        g.input(name, [None] * array.ndim)
    names = [name if name in feed else "" for name in ("X", "W", "offset", "B", "mask")]
    names[1] = names[1] or weight
    return g.model(g.DeformConv(*names, **attributes))


def conv_feed(size=(6, 7), batch=2, dtype=np.float32):
    rank = len(size)
    return {
        "X": normal(batch, 4, *size, dtype=dtype),
        "W": normal(6, 2, *[3] * rank, dtype=dtype),
        "offset": normal(batch, 2 * rank * 3**rank, *size, dtype=dtype, scale=2),
        "mask": normal(batch, 2 * 3**rank, *size, dtype=dtype),
    }


def conv_options(rank=2):
    return {"pads": [2] * rank + [0] * rank, "group": 2, "offset_group": 2}


def conv_expected(feed):
    return reference.deform_conv(feed["X"], feed["W"], feed["offset"], None, feed["mask"], pads=2)


def test_it_passes_the_conformance_cases_of_onnx():
    # Importing the module records its cases. Collecting those of all operators takes long.
    with warnings.catch_warnings(action="ignore"):
        cases = importlib.import_module("onnx.backend.test.case.node")
        importlib.import_module("onnx.backend.test.case.node.deformconv")
    assert len(cases._NodeTestCases) >= 4
    for case in cases._NodeTestCases:
        ((inputs, (expected,)),) = case.data_sets
        feed = {
            info.name: array for info, array in zip(case.model.graph.input, inputs, strict=True)
        }
        np.testing.assert_allclose(run(case.model, feed, True), expected, case.rtol, case.atol)


@pytest.mark.parametrize("opset", [19, 22])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [(9,), (6, 7), (3, 4, 5)], ids=["1D", "2D", "3D"])
def test_deform_conv_in_each_rank_and_type(size, dtype, opset):
    feed = conv_feed(size, dtype=dtype)
    model = conv_model(feed, opset=opset, **conv_options(len(size)))
    assert_close(run(model, feed, True), conv_expected(feed))


def test_a_weight_that_is_an_input_may_change_in_place():
    feed = conv_feed()
    loaded = session(conv_model(feed, **conv_options()), True)
    for _ in range(2):
        assert_close(loaded.run(None, feed)[0], conv_expected(feed))
        feed["W"] *= -2


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_a_session_at_changing_sizes(threads):
    feeds = [conv_feed((20 + n, 33 - n), batch=1 + n % 2) for n in range(4)]
    expected = list(map(conv_expected, feeds))
    weight, *_ = [feed.pop("W") for feed in feeds]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    loaded = session(conv_model(feeds[0], weight, **conv_options()), True, options)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: loaded.run(None, feed)[0], feeds * 10))
    for found, wanted in zip(results, expected * 10, strict=True):
        assert_close(found, wanted)


def test_an_empty_batch():
    feed = conv_feed(batch=0)
    assert run(conv_model(feed, **conv_options()), feed, True).shape == (0, 6, 6, 7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": 1}, "group is 1, but X"),
        ({"offset_group": 4}, "offset_group is 4, but an offset"),
        ({"kernel_shape": [1, 9]}, r"kernel_shape is \(1, 9\)"),
        ({"strides": [1]}, "strides must have 2 values"),
        ({"pads": [1] * 7}, "pads must have 4 values"),
        ({"strides": [0, 1]}, "stride"),
        ({"pads": [2**62] * 4}, "padding"),
        ({"strides": [2, 2]}, "offset is 6x7 but the output is 3x4"),
    ],
)
def test_deform_conv_refuses_attributes_that_do_not_fit(change, message):
    feed = conv_feed()
    with pytest.raises(Exception, match=message):
        run(conv_model(feed, **conv_options() | change), feed, True)


@pytest.mark.parametrize("name", ["X", "W", "offset", "mask"])
@pytest.mark.parametrize("shape", [(), (2,), (2, 0, 6, 7), (1, 1, 1, 1), (1,) * 9])
def test_deform_conv_refuses_shapes_that_do_not_fit(name, shape):
    feed = conv_feed() | {name: np.zeros(shape, np.float32)}
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        run(conv_model(feed, **conv_options()), feed, True)


def attention_call(points=(1, 2), **changes):
    feed = {
        "value": normal(1, 10, 2, 4),
        "level_sizes": np.array([[2, 3], [2, 2]], np.int64),
        "grid": normal(1, 5, 2, 3, 2),
        "weights": normal(1, 5, 2, 3),
    } | changes
    g = Graph()
    for name, array in feed.items():
        g.input(name, None, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    return run(g.model(g.DeformAttention2(*feed, domain="deformkit", points=points)), feed, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": None}, "points must have a count"),
        ({"points": (4, -1)}, "points must be positive"),
        ({"points": (1, 1, 1)}, r"level_sizes must have the shape \(3, 2\)"),
        ({"points": (2, 2)}, r"grid must have the shape \(batch, queries, heads, 4, 2\)"),
        ({"weights": normal(1, 4, 2, 3)}, r"weights must have the shape \(1, 5, 2, 3\)"),
        ({"level_sizes": np.array([[2, 3], [2, 9]], np.int64)}, "spatial_shapes"),
        ({"level_sizes": np.array([[-2, -3], [2, 2]], np.int64)}, "spatial_shapes"),
        ({"value": normal(1, 10, 8)}, "value"),
    ],
)
def test_attention_refuses_what_does_not_fit(change, message):
    with pytest.raises(Exception, match=message):
        attention_call(**change)


def test_the_points_that_a_level_lacks_read_no_pixel():
    value, grid = (
        np.full((1, 10, 2, 4), np.inf, np.float32),
        np.full((1, 5, 2, 3, 2), 9, np.float32),
    )
    assert not attention_call(value=value, grid=grid).any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("with_kernels", [False, True])
def test_the_kernel_wins_over_the_function(with_kernels, dtype, tmp_path):
    layer, options = Attention(dtype=dtype), onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    loaded = session(deformkit_onnx.optimize(layer.model()), with_kernels, options)
    loaded.run(None, layer.feed())
    with open(loaded.end_profiling()) as profile:
        ran = {event["args"].get("op_name") for event in json.load(profile)}
    assert ran & {"GridSample", "DeformAttention3"} == {
        "DeformAttention3" if with_kernels else "GridSample"
    }


def test_registering_twice_is_harmless():
    feed, options = conv_feed(), deformkit_onnx.register(onnxruntime.SessionOptions())
    loaded = session(conv_model(feed, **conv_options()), True, options)
    assert_close(loaded.run(None, feed)[0], conv_expected(feed))


def test_register_names_what_it_takes():
    with pytest.raises(TypeError, match="session_options must be an onnxruntime.SessionOptions"):
        deformkit_onnx.register(None)
