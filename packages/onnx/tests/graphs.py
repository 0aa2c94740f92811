"""Small models in the forms that exporters write, and ways to run them."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

import deformkit_onnx
import reference
from deformkit_onnx._rewrite import rewrite


def normal(*shape, dtype=np.float32, scale=1, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


class Graph:
    """`g.Add(a, b)` adds a node, and gives its output's name. Other operands become constants."""

    def __init__(self, opset=17, dtype=np.float32):
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.proto = onnx.GraphProto(name="test")
        self.element = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.names = (f"v{n}" for n in itertools.count())

    def input(self, name, shape, element=None):
        self.proto.input.append(helper.make_tensor_value_info(name, element or self.element, shape))
        return name

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(self.dtype if array.dtype.kind == "f" else np.int64)
        self.proto.initializer.append(numpy_helper.from_array(array, next(self.names)))
        return self.proto.initializer[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=0, **attributes):
            names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
            results = [next(self.names) for _ in range(outputs or 1)]
            self.proto.node.append(helper.make_node(op_type, names, results, **attributes))
            return results if outputs else results[0]

        return add

    def model(self, *outputs):
        domains = {node.domain: 1 for node in self.proto.node} | {"": self.opset}
        imports = [helper.make_opsetid(*pair) for pair in domains.items()]
        self.proto.output.extend(
            helper.make_tensor_value_info(n, self.element, None) for n in outputs
        )
        version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        return helper.make_model(self.proto, opset_imports=imports, ir_version=max(version, 4))


def session(model, with_kernels=False, options=None):
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if with_kernels:
        deformkit_onnx.register(options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feed, with_kernels=False):
    return session(model, with_kernels).run(None, feed)[0]


def assert_close(found, expected):
    """To a few roundings of the result's type, or of a position in float32."""
    tolerance = {2: 2e-3, 4: 2e-5, 8: 1e-12}[found.dtype.itemsize]
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_computes(model, feed, expected):
    for with_kernels in (False, True):
        assert_close(run(model, feed, with_kernels), expected)


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def assert_left_alone(model, reason):
    rewritten = ir.from_proto(model)
    (outcome,) = rewrite(rewritten)
    assert not outcome.is_replaced
    assert reason in outcome.text
    assert op_types(ir.to_proto(rewritten)) == op_types(model)


def unchanged(g, place, value):
    return value


def at(wanted, change):
    """An `edit` that passes the tensor at one place of a layer through `change(g, value)`."""
    return lambda g, place, value: change(g, value) if place == wanted else value


@dataclass
class GatherConv:
    """A convolution of gathers. `edit(g, place, value)` may put other nodes in."""

    size: tuple = (7, 9)
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    batch: int = 1
    channels: int = 4
    out_channels: int = 6
    groups: int = 1
    offset_groups: int = 1
    has_mask: bool = True
    by_elements: bool = False
    opset: int = 17
    dtype: type = np.float32
    edit: object = unchanged

    def __post_init__(self):
        spans = np.multiply(self.dilation, np.subtract(self.kernel, 1)) + 1
        output = ((self.size + 2 * np.array(self.padding) - spans) // self.stride + 1).tolist()
        self.output, self.taps = output, math.prod(self.kernel)
        per_tap = self.offset_groups * self.taps
        self.feed = {
            "input": normal(self.batch, self.channels, *self.size, dtype=self.dtype),
            "offset": normal(self.batch, 2 * per_tap, *output, dtype=self.dtype, scale=3),
        }
        if self.has_mask:
            self.feed["mask"] = normal(self.batch, per_tap, *output, dtype=self.dtype, seed=1)
        per_group = self.channels // self.groups
        self.weight = normal(self.out_channels, per_group, *self.kernel, dtype=self.dtype)
        self.bias = normal(self.out_channels, dtype=self.dtype)

    def expected(self):
        input, offset, mask = map(self.feed.get, ("input", "offset", "mask"))
        options = (self.stride, self.padding, self.dilation)
        return reference.deform_conv(input, self.weight, offset, self.bias, mask, *options)

    def graph(self):
        g = Graph(self.opset, self.dtype)
        for name, array in self.feed.items():
            g.input(name, array.shape)
        return g

    def model(self):
        g = self.graph()
        return g.model(self.write(g))

    def write(self, g):
        lead, border = [self.batch, self.offset_groups], np.maximum(self.padding, 1)
        padded, part = (self.size + 2 * border).tolist(), self.channels // self.offset_groups
        taps = np.indices(self.kernel).reshape(2, -1).T * self.dilation + border - self.padding
        pixels = np.indices(self.output) * np.reshape(self.stride, (2, 1, 1))
        grid = self.edit(g, "grid", (taps[:, :, None, None] + pixels)[None, None].astype(float))
        offset = self.edit(g, "offset", "offset")
        position = g.Add(grid, g.Reshape(offset, [*lead, self.taps, 2, *self.output]))
        floor = g.Floor(position)
        fraction = self.edit(g, "fraction", g.Sub(position, floor))
        cell = self.edit(g, "cell", g.Cast(floor, to=onnx.TensorProto.INT64))
        image = self.edit(g, "padded", g.Pad("input", [0, 0, *border] * 2))
        image = g.Reshape(image, [*lead, part, *padded])
        spread, terms = [*lead, 1, self.taps, *self.output], []
        for corner in itertools.product((0, 1), repeat=2):
            index, share = [], []
            for axis, step in enumerate(corner):
                pixel, after = (g.Slice(v, [axis], [axis + 1], [3]) for v in (cell, fraction))
                last = self.edit(g, "last pixel", padded[axis] - 1)
                index.append(g.Clip(g.Add(pixel, step), 0, last))
                share.append(after if step else g.Sub(1.0, after))
            values = self._gather(g, image, *index, [*lead, part], padded[1])
            values = g.Reshape(values, [*lead, part, *spread[3:]])
            terms.append(g.Mul(g.Reshape(g.Mul(*share), spread), values))
        samples = self.edit(g, "samples", g.Sum(*terms))
        if self.has_mask:
            samples = g.Mul(samples, g.Reshape("mask", spread))
        tiles = g.Reshape(samples, [self.batch, self.channels, *self.kernel, *self.output])
        tiles = g.Transpose(tiles, perm=[0, 1, 4, 2, 5, 3])
        tiles = g.Reshape(
            tiles, [self.batch, self.channels, *np.multiply(self.output, self.kernel)]
        )
        sums = g.Conv(tiles, self.weight, group=self.groups, strides=self.kernel)
        return g.Add(self.edit(g, "sums", sums), self.bias.reshape(1, -1, 1, 1))

    def _gather(self, g, image, y, x, lead, width):
        count = self.taps * math.prod(self.output)
        if self.by_elements:
            index = g.Reshape(g.Add(g.Mul(y, width), x), [*lead[:2], 1, count])
            rows = g.Reshape(image, [*lead, -1])
            return g.GatherElements(rows, g.Expand(index, [*lead, count]), axis=3)
        index = g.Concat(*(g.Reshape(v, [*lead[:2], count, 1]) for v in (y, x)), axis=3)
        pixels = g.GatherND(g.Transpose(image, perm=[0, 1, 3, 4, 2]), index, batch_dims=2)
        return g.Transpose(pixels, perm=[0, 1, 3, 2])


@dataclass
class Attention:
    """Attention over a pyramid of one image, whose levels take every 16th, 32nd... pixel."""

    points: tuple = (2, 2, 2)
    heads: int = 2
    channels: int = 3
    is_dynamic: bool = False
    splits_first: bool = True
    has_constant_grid: bool = False
    opset: int = 17
    dtype: type = np.float32
    sampling: tuple = ()
    edit: object = unchanged

    def feed(self, batch=2, size=(64, 96), queries=5):
        rows = (batch, queries, self.heads * sum(self.points))
        feed = {
            "image": normal(batch, self.heads * self.channels, *size, dtype=self.dtype),
            "grid": normal(*rows[:2], 2 * rows[2], dtype=self.dtype, scale=0.7),
            "weights": normal(*rows, dtype=self.dtype),
        }
        return feed

    def expected(self, feed):
        maps = [feed["image"][:, :, :: 16 << n, :: 16 << n] for n in range(len(self.points))]
        value = np.concatenate([m.reshape(len(m), self.heads, self.channels, -1) for m in maps], 3)
        weights = feed["weights"].reshape(*feed["weights"].shape[:2], self.heads, -1)
        locations = (feed["grid"].astype(np.float64).reshape(*weights.shape, 2) + 1) / 2
        levels = [m.shape[2:] for m in maps]
        value = value.transpose(0, 3, 1, 2)
        return reference.attention(value, levels, locations, weights, self.points)

    def graph(self):
        g = Graph(self.opset, self.dtype)
        for name, array in self.feed().items():
            dims = ["batch", None, "height", "width"] if name == "image" else ["batch", "queries"]
            pairs = itertools.zip_longest(dims if self.is_dynamic else [], array.shape)
            g.input(name, [dim or size for dim, size in pairs])
        return g

    def model(self):
        g = self.graph()
        return g.model(self.write(g))

    def write(self, g):
        heads, channels, count = self.heads, self.channels, len(self.points)
        maps = [g.Slice("image", [0, 0], [2**62] * 2, [2, 3], [16 << n] * 2) for n in range(count)]
        sides = [(g.Shape(m, start=2, end=3), g.Shape(m, start=3)) for m in maps]
        areas = g.Concat(*(g.Mul(*pair) for pair in sides), axis=0)
        value = g.Concat(*(g.Reshape(m, [0, 0, -1]) for m in maps), axis=2)
        value = g.Reshape(g.Neg(g.Transpose(g.Neg(value), perm=[0, 2, 1])), [0, 0, heads, channels])
        rows, queries = g.Mul(g.Shape(value, end=1), [heads]), g.Shape("grid", start=1, end=2)

        def by_head(tensor, *shape):
            return g.Reshape(tensor, g.Concat(rows, *shape, axis=0))

        if self.splits_first:
            parts = g.Split(value, areas, axis=1, outputs=count)
            parts = [g.Transpose(part, perm=[0, 2, 3, 1]) for part in parts]
        else:
            planes = by_head(g.Transpose(value, perm=[0, 2, 3, 1]), [channels, -1])
            parts = g.Split(planes, areas, axis=2, outputs=count)
        if self.has_constant_grid:
            grid = self.feed()["grid"].reshape(2, 5, heads, -1, 2).transpose(0, 2, 1, 3, 4)
            grids = np.split(grid.reshape(2 * heads, 5, -1, 2), np.cumsum(self.points)[:-1], 2)
        else:
            grid = self.edit(g, "grid", g.Reshape("grid", [0, 0, heads, -1, 2]))
            grid = self.edit(g, "grid by head", g.Transpose(grid, perm=[0, 2, 1, 3, 4]))
            grids = g.Split(
                by_head(grid, [-1, sum(self.points), 2]), self.points, axis=2, outputs=count
            )
        samples = [
            g.GridSample(by_head(part, [channels], *pair), grid, **dict(self.sampling))
            for part, pair, grid in zip(parts, sides, grids, strict=True)
        ]
        samples = g.Concat(*self.edit(g, "levels", samples), axis=3)
        weights = g.Transpose(g.Reshape("weights", [0, 0, heads, -1]), perm=[0, 2, 1, 3])
        weights = self.edit(g, "weights", by_head(weights, [1], queries, [-1]))
        sums = g.ReduceSum(g.Mul(self.edit(g, "samples", samples), weights), [-1], keepdims=0)
        sums = g.Reshape(sums, g.Concat(g.Shape(value, end=1), [heads * channels, -1], axis=0))
        return g.Transpose(self.edit(g, "sums", sums), perm=[0, 2, 1])
