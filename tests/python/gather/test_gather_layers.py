"""DeformAggregate2d and MultiScaleDeformAttn, against their definitions in float64."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F

from callers import attention
from compat_support import assert_same, our_operators, randomise, results
from deformkit import ArgumentError, DeformAggregate2d, MultiScaleDeformAttn
from deformkit._torch_version import VERSION
from deformkit.compat.dcnv4 import DCNv4, FlashDeformAttn
from support import FLOAT16, NEEDS_FLOAT16, OperatorLog, assert_near, jit

SHAPES = [(3, 4), (2, 1)]
KINDS = ["aggregation", "points", "boxes", "tensor"]


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def aggregation_by_definition(layer, input, borders):
    """Pixel by pixel and tap by tap. `borders` is (top, left, bottom, right)."""
    (kh, kw), (sh, sw), (dh, dw) = layer.kernel_size, layer.stride, layer.dilation
    (top, left, bottom, right), (batch, height, width, _) = borders, input.shape
    padded = F.pad(input, (0, 0, left, right, top, bottom))
    rows = range(0, padded.shape[1] - dh * (kh - 1), sh)
    columns = range(0, padded.shape[2] - dw * (kw - 1), sw)
    maps, outputs = layer.value_proj(input).movedim(3, 1).chunk(layer.groups, 1), []
    for y, x in itertools.product(rows, columns):
        centre = padded[:, y + dh * (kh - 1) // 2, x + dw * (kw - 1) // 2]
        grid = [(x - left + j * dw, y - top + i * dh) for j in range(kw) for i in range(kh)]
        predictions = layer.offset_mask(centre).chunk(layer.groups, 1)
        for image, prediction in zip(maps, predictions, strict=True):
            offset, mask = prediction.split([2 * kh * kw, kh * kw], 1)
            places = offset.unflatten(1, (-1, 2)) + input.new_tensor(grid)
            scaled = (2 * places + 1) / input.new_tensor([width, height]) - 1
            samples = F.grid_sample(image, scaled[:, None], align_corners=False)
            outputs.append((samples[:, :, 0] * mask[:, None]).sum(2))
    return layer.output_proj(torch.cat(outputs, 1).view(batch, len(rows), len(columns), -1))


def attention_by_definition(layer, query, value, references, padding_mask=None, shapes=SHAPES):
    axes = (layer.heads, layer.levels, layer.points)
    offsets = layer.sampling_offsets(query).unflatten(2, (*axes, 2))
    weights = layer.attention_weights(query).unflatten(2, (layer.heads, -1)).softmax(3)
    maps = layer.value_proj(value)
    maps = maps if padding_mask is None else maps * ~padding_mask[..., None]
    locations = []
    for level, (height, width) in enumerate(shapes):
        at = references[:, :, level % references.shape[2], None, None]
        pixel = query.new_tensor([1 / width, 1 / height])
        step = pixel if at.shape[4] == 2 else at[..., 2:] / 2 / layer.points
        locations.append(at[..., :2] + offsets[:, :, :, level] * step)
    maps = maps.unflatten(2, (layer.heads, -1))
    return layer.output_proj(attention(maps, shapes, torch.stack(locations, 3), weights))


class Defined(torch.nn.Module):
    """Computes `function(layer, ...)`, and has the layer's parameters under the same names."""

    def __init__(self, layer, function, **options):
        super().__init__()
        self._orig_mod, self.function, self.options = layer, function, options

    def forward(self, *tensors):
        return self.function(self._orig_mod, *tensors, **self.options)


@pytest.mark.parametrize(
    ("options", "borders"),
    [
        ({"kernel_size": 3, "padding": 1, "groups": 2}, (1, 1, 1, 1)),
        ({"kernel_size": 3, "stride": 2, "padding": 1, "groups": 3}, (1, 1, 1, 1)),
        ({"kernel_size": 2, "stride": 2}, (0, 0, 0, 0)),
        ({"kernel_size": (3, 2), "stride": (1, 3), "padding": (0, 3), "dilation": 2}, (0, 3, 0, 3)),
        ({"kernel_size": (2, 4), "padding": "same", "dilation": (3, 1)}, (1, 1, 2, 2)),
        ({"kernel_size": 3, "padding": "valid"}, (0, 0, 0, 0)),
    ],
)
def test_aggregation_and_its_gradients(options, borders):
    layer, input = randomise(DeformAggregate2d(6, **options), 0.5).double(), draw(2, 5, 6, 6)
    definition = Defined(layer, aggregation_by_definition, borders=borders)
    assert_same(results(layer, input), results(definition, input))
    assert (
        layer(input).shape[1:3] == torch.nn.Conv2d(6, 6, **options)(torch.ones(6, 5, 6)).shape[1:]
    )
    assert layer(input[:0]).shape == (0, *layer(input).shape[1:])


def test_a_fresh_aggregation_averages_and_can_learn_its_offsets():
    layer, input = DeformAggregate2d(4, 3, 2, 1, groups=2).double(), draw(2, 5, 6, 4)
    pooled = F.avg_pool2d(layer.value_proj(input).movedim(3, 1), 3, 2, 1).movedim(1, 3)
    torch.testing.assert_close(layer(input), layer.output_proj(pooled))
    assert results(layer, input)["offset_mask.weight"].all()


def test_aggregation_with_stride_1_is_dcnv4():
    theirs, ours = randomise(DCNv4(8, group=2)), DeformAggregate2d(8, 3, padding=1, groups=2)
    ours.load_state_dict({key: tensor[:54] for key, tensor in theirs.state_dict().items()})
    input = torch.randn(2, 4, 4, 8)
    torch.testing.assert_close(ours(input).flatten(1, 2), theirs(input.flatten(1, 2)))


@pytest.mark.parametrize(
    "references", [(2, 5, 2, 2), (2, 5, 2, 4), (1, 5, 1, 2), (2, 5, 1, 4), (2, 1, 2, 4)]
)
@pytest.mark.parametrize("shapes", [SHAPES, torch.tensor(SHAPES)], ids=["list", "tensor"])
def test_attention_and_its_gradients(references, shapes):
    layer = randomise(MultiScaleDeformAttn(6, 2, 2, 3), 0.5).double()
    tensors = (draw(2, 5, 6), draw(2, 14, 6), draw(*references).sigmoid(), draw(2, 14) > 0.5)
    call = Defined(layer, lambda layer, *t: layer(*t[:3], shapes, t[3]))
    assert_same(results(call, *tensors), results(Defined(layer, attention_by_definition), *tensors))
    assert layer(tensors[0][:, :0], tensors[1], tensors[2][:, :0], shapes).shape == (2, 0, 6)


def test_fresh_attention_has_the_parameters_of_deformable_detrs():
    torch.manual_seed(1)
    ours = MultiScaleDeformAttn(16).state_dict()
    torch.manual_seed(1)
    torch.testing.assert_close(ours, FlashDeformAttn(16).state_dict())


def test_a_16_bit_attention_layer_keeps_offsets_of_a_quarter_pixel():
    layer = MultiScaleDeformAttn(1, 1, 1, 1).bfloat16()
    state = {key: torch.full_like(t, "proj.weight" in key) for key, t in layer.state_dict().items()}
    layer.load_state_dict({**state, "sampling_offsets.bias": torch.tensor([0.25, 0])})
    stripes = (torch.arange(1024) % 2).view(1, 1024, 1).bfloat16()
    # The reference lies between pixels 767 and 768, which hold 1 and 0.
    reference = torch.tensor([[[[0.75, 0.5]]]]).bfloat16()
    assert layer(stripes[:, :1], stripes, reference, [(1, 1024)]).item() == 0.25


class Decoder(torch.nn.Module):
    """Takes its shapes from its feature maps, as detectors do."""

    def __init__(self):
        super().__init__()
        self.layer = MultiScaleDeformAttn(6, 2, 2, 3)

    def forward(self, query, fine, coarse, references):
        value = torch.cat([fine.flatten(1, 2), coarse.flatten(1, 2)], 1)
        shapes = [(fine.shape[1], fine.shape[2]), (coarse.shape[1], coarse.shape[2])]
        return self.layer(query, value, references, shapes)


class Case:
    """A model, and inputs of any size with the right output."""

    def __init__(self, kind):
        self.kind, is_aggregation = kind, kind == "aggregation"
        self.model = DeformAggregate2d(6, 3, 2, (1, 0), groups=2) if is_aggregation else Decoder()
        self.axes = [(0, 1, 2)] if is_aggregation else [(0, 1), (0, 1, 2), (0, 1, 2), (0, 1)]
        if kind == "tensor":
            self.model, self.axes = self.model.layer, [(0, 1), (0, 1), (0, 1), ()]
        randomise(self.model.eval())

    def call(self, grow=0):
        batch, wide = 5 + grow, copy.deepcopy(self.model).double()
        if self.kind == "aggregation":
            input = torch.randn(batch, 7 + grow, 8 + grow, 6)
            return (input,), aggregation_by_definition(wide, input.double(), (1, 0, 1, 0))
        shapes = [(9 + grow, 11 + grow), (7 + grow, 8 + grow)]
        query, maps = torch.randn(batch, 13 + grow, 6), [torch.randn(batch, *s, 6) for s in shapes]
        references = torch.rand(*query.shape[:2], 2, 4 if self.kind == "boxes" else 2)
        tensors = (query, torch.cat([level.flatten(1, 2) for level in maps], 1), references)
        layer = getattr(wide, "layer", wide)
        expected = attention_by_definition(layer, *(t.double() for t in tensors), shapes=shapes)
        if self.kind == "tensor":
            return (*tensors, torch.tensor(shapes)), expected
        return (query, *maps, references), expected

    def dynamic_shapes(self):
        return tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in self.axes)

    def check(self, function, grow=3):
        inputs, expected = self.call(grow)
        assert_near(function(*inputs), expected)


@pytest.fixture(params=KINDS)
def case(request):
    return Case(request.param)


def test_compile_serves_every_size_with_one_graph(case):
    torch.compiler.reset()
    compiled = torch.compile(case.model, fullgraph=True, dynamic=True, backend="aot_eager")
    case.check(compiled, grow=2)
    with torch._dynamo.config.patch(error_on_recompile=True):
        case.check(compiled, grow=5)
    inputs = case.call(2)[0]
    gradients = [
        torch.autograd.grad(model(*inputs).sum(), [*case.model.parameters()])
        for model in (compiled, case.model)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.needs("Dim.DYNAMIC in torch.export")
def test_export_saved_and_loaded(case):
    file = io.BytesIO()
    program = torch.export.export(case.model, case.call()[0], dynamic_shapes=case.dynamic_shapes())
    torch.export.save(program, file)
    file.seek(0)
    case.check(torch.export.load(file).module())


@pytest.mark.parametrize(
    ("options", "borders"),
    [((3, 2, 1), (1, 1, 1, 1)), ((2, 2), (0, 0, 0, 0)), ((3, (1, 3), (2, 0)), (2, 0, 2, 0))],
)
@pytest.mark.needs("torch.export of a named size after a stride")
def test_a_strided_aggregation_exports_with_named_sizes(options, borders):
    layer, input = randomise(DeformAggregate2d(8, *options)), torch.randn(1, 7, 9, 8)
    axes = {1: torch.export.Dim("height", min=6), 2: torch.export.Dim("width", min=6)}
    if VERSION == (2, 8):  # It cannot name the width before any stride and linear layer.
        axes[2] = torch.export.Dim.DYNAMIC
    program = torch.export.export(layer, (torch.randn(1, 12, 14, 8),), dynamic_shapes=[axes])
    found = program.module()(input)
    assert_near(found, aggregation_by_definition(layer.double(), input.double(), borders))


@pytest.mark.parametrize("shapes", [SHAPES, torch.tensor(SHAPES)], ids=["list", "tensor"])
def test_attention_copies_no_sizes_to_the_device(shapes):
    """The meta device stands for a GPU, which would wait for such a copy."""
    layer = MultiScaleDeformAttn(6, 2, 2, 3, device="meta")
    tensors = [torch.empty(s, device="meta") for s in ((2, 5, 6), (2, 14, 6), (2, 5, 2, 2))]
    with OperatorLog() as log:
        assert layer(*tensors, shapes).shape == (2, 5, 6)
    assert not {"aten::_to_copy", "aten::copy_", "aten::lift_fresh"} & set(log.names)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_torchscript(case):
    case.check(jit.script(case.model))
    case.check(jit.trace(case.model, case.call()[0]))


@pytest.mark.parametrize(
    ("kind", "dynamo"),
    [
        *((kind, False) for kind in KINDS),
        *(pytest.param(kind, True, marks=pytest.mark.large) for kind in KINDS),
    ],
)
def test_onnx_runtime_runs_the_export_at_other_sizes(kind, dynamo, tmp_path):
    import onnxruntime  # Here, so that the other tests run on a machine that lacks it.

    case, path = Case(kind), str(tmp_path / "model.onnx")
    names = [f"input{index}" for index in range(len(case.axes))]
    axes = {n: {axis: f"{n}_{axis}" for axis in a} for n, a in zip(names, case.axes, strict=True)}
    dynamic = {"dynamic_shapes": case.dynamic_shapes()} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(case.model, case.call()[0], path, input_names=names, dynamo=dynamo, **dynamic)

    def run(*inputs):
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feed)[0])

    case.check(run)


@pytest.mark.parametrize("dtype", [FLOAT16, torch.bfloat16])
def test_autocast(case, dtype):
    inputs, expected = case.call()
    with torch.autocast("cpu", dtype):
        output = case.model(*inputs)
        assert len(our_operators(case.model, *inputs)) == 1
    output.sum().backward()
    assert output.dtype == dtype
    assert all(parameter.grad.any() for parameter in case.model.parameters())
    # Three projections round their operands and results, beside the operator.
    tolerance = 6 * torch.finfo(dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=tolerance)


def call_with(name, dtype, layer_dtype):
    """A layer, and its arguments, of which only `name` has `dtype`."""
    shapes = {"query": (2, 5, 4), "value": (2, 14, 4)}
    if name == "input":
        layer, shapes, others = DeformAggregate2d(4, 3), {"input": (2, 3, 3, 4)}, ()
    else:
        layer, others = MultiScaleDeformAttn(4, 2, 2), (torch.rand(2, 5, 2, 2), SHAPES)
    tensors = (torch.ones(s, dtype=dtype if n == name else layer_dtype) for n, s in shapes.items())
    return layer.to(layer_dtype), (*tensors, *others)


@pytest.mark.parametrize("name", ["input", "query", "value"])
@pytest.mark.parametrize("autocast", [pytest.param(False, marks=NEEDS_FLOAT16), True])
def test_a_dtype_is_refused_by_name_exactly_where_a_linear_layer_refuses_it(name, autocast):
    for found, own in itertools.product(["float64", "float32", "float16", "bfloat16"], repeat=2):
        dtype, layer_dtype = getattr(torch, found), getattr(torch, own)
        layer, arguments = call_with(name, dtype, layer_dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            try:
                expected = layer.value_proj(torch.ones(1, 4, dtype=dtype))
            except RuntimeError:
                with pytest.raises(ArgumentError, match=f"{name} is {found} but must be {own}"):
                    layer(*arguments)
            else:
                assert layer(*arguments).dtype == expected.dtype


@pytest.mark.parametrize("way", ["hook", "forward", "wrapper"])
def test_a_projection_may_convert_its_own_input(way):
    layer, (query, value, *others) = call_with("value", torch.float64, torch.float32)
    expected, linear = layer(query, value.float(), *others), layer.value_proj
    if way == "hook":
        linear.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    elif way == "forward":
        linear.forward = lambda input: F.linear(input.float(), linear.weight, linear.bias)
    else:
        layer.value_proj = Defined(linear, lambda linear, input: linear(input.float()))
    torch.testing.assert_close(layer(query, value, *others), expected)


def attend(**changes):
    arguments = {
        "query": torch.ones(2, 5, 4),
        "value": torch.ones(2, 14, 4),
        "reference_points": torch.ones(2, 5, 2, 2),
        "spatial_shapes": SHAPES,
    }
    return MultiScaleDeformAttn(4, 2, 2)(**arguments | changes)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: DeformAggregate2d(6, 3, groups=4), "channels must be divisible by groups"),
        (lambda: DeformAggregate2d(6, 0), "kernel_size must be at least 1"),
        (lambda: DeformAggregate2d(6, 3, 2, "same"), "'same' needs stride 1"),
        (lambda: DeformAggregate2d(6, 3)(None), "input must be a tensor"),
        (lambda: DeformAggregate2d(6, 3)(torch.ones(1, 6, 4, 4)), "channels come last"),
        (lambda: DeformAggregate2d(6, 5)(torch.ones(1, 2, 9, 6)), "kernel is larger than"),
        (lambda: MultiScaleDeformAttn(12), "channels must be divisible by heads"),
        (lambda: MultiScaleDeformAttn(8, levels=0), "levels must be an integer of at least 1"),
        (lambda: attend(query=torch.ones(5, 4)), r"query must be \(batch, queries, 4\)"),
        (lambda: attend(value=torch.ones(14, 2, 4)), "batch size 14 but query has 2"),
        (lambda: attend(value=torch.ones(2, 15, 4)), "covers 14 pixels but value has 15"),
        (lambda: attend(reference_points=SHAPES), "reference_points must be a tensor"),
        (lambda: attend(reference_points=torch.ones(2, 5, 2)), r"unsqueeze\(2\)"),
        (lambda: attend(reference_points=torch.ones(2, 5, 2, 3)), r"must be \(2, 5, 2, 2\)"),
        (lambda: attend(spatial_shapes=[(2, 7)]), r"each of 2 levels, but has shape \(1, 2\)"),
        (lambda: attend(spatial_shapes=torch.ones(2)), r"each of 2 levels, but has shape \(2\)"),
        (lambda: attend(spatial_shapes=(2, 7)), r"A single level is \[\(height, width\)\]"),
        (lambda: attend(spatial_shapes=torch.ones(2, 2)), "must be int64 or int32"),
        (lambda: attend(padding_mask=torch.ones(2, 14)), "booleans on cpu but is torch.float32"),
        (lambda: attend(padding_mask=torch.ones(2, 5) > 0), r"\(2, 14\) booleans .* is \(2, 5\)"),
        (lambda: attend(padding_mask=[True]), "padding_mask must be .* of type list"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ArgumentError, match=text):
        call()
