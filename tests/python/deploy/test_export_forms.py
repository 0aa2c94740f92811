"""What `export_as` makes the tracer and torch.export write."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import deformkit
from conv_cases import layer_input
from conv_reference import reference_conv
from deformkit import ArgumentError, export_as
from deformkit._runtime.export import _chosen as form_being_chosen
from deformkit._torch_version import VERSION
from deformkit.compat.mmcv import ModulatedDeformConv2dPack
from deploy_cases import SERVED, check_network, make_case, network
from older_torch import lacks, skip_without
from support import OperatorLog, assert_near, jit

FORMS = ["torchvision", "grid_sample"]
NON_STRICT = "torch.export with strict=False, or of torch.cond"
NEEDS_DYNAMIC_SIZES = pytest.mark.needs("Dim.DYNAMIC in torch.export")
both_forms = pytest.mark.parametrize("form", FORMS)


def traced(model, inputs):
    """A module, and the text of its graph."""
    module = jit.trace(model, inputs, check_trace=False)
    return module, " ".join(node.kind() for node in module.inlined_graph.nodes())


def exported(model, inputs, **options):
    if lacks(NON_STRICT) and not options.pop("strict", True):
        skip_without(NON_STRICT)
    if form_being_chosen.get() == "torchvision":
        skip_without("torch.export of torchvision's operator")
    program = torch.export.export(model, inputs, **options)
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    return program.module(), targets.replace(".", "::")


both_recorders = pytest.mark.parametrize("record", [traced, exported])

# A strict export, the default before PyTorch 2.8, puts any model's error into one of its own.
every_recorder_s_error = pytest.mark.parametrize(
    ("record", "error"),
    [
        (traced, ArgumentError),
        (partial(exported, strict=False), ArgumentError),
        (partial(exported, strict=True), RuntimeError),
    ],
    ids=["traced", "exported", "strictly-exported"],
)


def assert_is_in_form(graph, form, kind="2d"):
    assert "deformkit::" not in graph
    assert ("torchvision::deform_conv2d" in graph) == (form == "torchvision")
    # The exporter of PyTorch 2.1 takes grid_sample apart.
    samples = "grid_sample" in graph or (VERSION == (2, 1) and "index::Tensor" in graph)
    assert samples == (form == "grid_sample" and kind != "attention-tensor")


@pytest.mark.parametrize(("form", "kind"), SERVED)
def test_a_trace_runs_at_other_sizes(form, kind):
    case, larger = make_case(kind), make_case(kind, grow=1)
    with export_as(form):
        module, graph = traced(case.model, case.inputs)
    assert_is_in_form(graph, form, kind)
    larger.check(module(*larger.inputs))


@pytest.mark.parametrize(("form", "kind"), SERVED)
@NEEDS_DYNAMIC_SIZES
def test_an_exported_program_runs_at_other_sizes(form, kind):
    case, larger = make_case(kind), make_case(kind, grow=1)
    with export_as(form):
        module, graph = exported(case.model, case.inputs, dynamic_shapes=case.dynamic_shapes)
    assert_is_in_form(graph, form, kind)
    larger.check(module(*larger.inputs))


@pytest.mark.parametrize("record", [traced, pytest.param(exported, marks=NEEDS_DYNAMIC_SIZES)])
def test_levels_follow_the_feature_maps(record):
    class Detector(torch.nn.Module):
        def forward(self, features, locations, weights):
            levels, value = [features.shape[1:3]], features.flatten(1, 2)
            return deformkit.multi_scale_deform_attn(value, levels, locations, weights)

    def make(size):
        case = make_case("attention-list", shapes=[size])
        return case, (case.inputs[0].unflatten(1, size).clone(), *case.inputs[1:])

    options = {}
    if record is exported:
        options["dynamic_shapes"] = [dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC), None, None]
    with export_as("grid_sample"):
        module, graph = record(Detector(), make((4, 6))[1], **options)
    assert_is_in_form(graph, "grid_sample")
    larger, inputs = make((7, 5))
    larger.check(module(*inputs))


@both_forms
@both_recorders
def test_another_library_s_layer(form, record):
    layer, input = ModulatedDeformConv2dPack(4, 6, 3, deform_groups=2), layer_input(2)
    torch.nn.init.normal_(layer.conv_offset.weight, std=0.3)
    with export_as(form):
        module, graph = record(layer, (input,))
    assert_is_in_form(graph, form)
    check_network(layer, input, module(input))


@both_forms
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.needs("torch.export with dynamic sizes")
def test_sizes_keep_the_range_that_was_asked_for(form, strict):
    class Network(torch.nn.Sequential):
        """With dynamic sizes, PyTorch 2.9 cannot run its strict export of a bare Sequential."""

        def forward(self, input):
            return super().forward(input)

    if form == "grid_sample":
        skip_without("torch.export of a named size after a stride")
    model, larger = Network(*network()), layer_input(2, batch=2, grow=3)
    axes = {
        0: torch.export.Dim("batch"),
        2: torch.export.Dim("height", min=4),
        3: torch.export.Dim("width", min=4),
    }
    with export_as(form):
        module, graph = exported(model, (layer_input(2),), dynamic_shapes=[axes], strict=strict)
    assert_is_in_form(graph, form)
    check_network(model, larger, module(larger))


@pytest.mark.parametrize(("form", "kind"), SERVED)
def test_strict_export(form, kind):
    case = make_case(kind)
    with export_as(form):
        module, graph = exported(case.model, case.inputs, strict=True)
    assert_is_in_form(graph, form, kind)
    case.check(module(*case.inputs))


@both_forms
@pytest.mark.parametrize(
    "changes",
    [
        {"bias": False, "mask": False},
        {"channels": 12, "out_channels": 9, "groups": 3, "offset_groups": 2},
        {"size": (1, 1), "kernel": 3, "padding": 1, "dilation": 1, "batch": 1},
        {"dtype": torch.float64},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "offset_dtype": torch.float32},
    ],
    ids=str,
)
def test_options_and_far_offsets_arrive(form, changes):
    case = make_case("2d", **changes)
    case.inputs[1][0, :2, 0, 0] = torch.tensor([3e4, -3e4])
    with export_as(form):
        module, _ = traced(case.model, case.inputs)
    case.check(module(*case.inputs))


@both_forms
def test_padding_that_differs_by_side(form):
    layer = deformkit.DeformConv2d(4, 6, (2, 4), padding="same")
    input, offset = layer_input(2), 2 * torch.randn(3, 16, 9, 7)
    with export_as(form):
        module, _ = traced(layer, (input, offset))
    tensors = {"input": input, "offset": offset, "mask": None, **layer.state_dict()}
    expected = reference_conv(tensors, torch.zeros(3, 6, 9, 7), (1, 1), (0, 1), (1, 1))
    assert_near(module(input, offset), expected["output"])


@both_forms
def test_autocast_gives_the_dtype_of_an_eager_call(form):
    model, input = network()[:2].requires_grad_(False), layer_input(2)
    with export_as(form), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        (module, graph), expected = traced(model, input), model(input)
    assert_is_in_form(graph, form)
    assert module(input).dtype == expected.dtype == torch.bfloat16
    assert_near(module(input), expected)


@both_forms
@both_recorders
def test_beside_a_patched_torchvision(form, record):
    model, input = network(), layer_input(2)
    with deformkit.patch_torchvision(), export_as(form):
        module, graph = record(model, (input,))
    assert_is_in_form(graph, form)
    check_network(model, input, module(input))


def test_a_patched_call_of_torchvision_keeps_its_operator():
    from torchvision.ops import DeformConv2d

    with deformkit.patch_torchvision(), export_as("grid_sample"):
        _, graph = traced(DeformConv2d(2, 2, 1), (torch.ones(1, 2, 3, 3),) * 2)
    assert_is_in_form(graph, "torchvision")


@pytest.mark.needs(NON_STRICT)
def test_a_branch_of_torch_cond_takes_the_form_of_each_export():
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = deformkit.PackedDeformConv2d(2, 2, 1)
            self.plain = deformkit.DeformConv2d(2, 2, 1)

        def forward(self, input):
            return torch.cond(input.sum() > 0, self.packed, lambda x: self.plain(x, x), (input,))

    model, input = Branching(), torch.rand(1, 2, 3, 4)
    with export_as("grid_sample"):
        in_form = torch.export.export(model, (input,))
    ours = torch.export.export(model, (input,))
    for program, count in ((in_form, 0), (ours, 2)):
        graphs = program.graph_module.modules()
        assert sum(graph.code.count("ops.deformkit") for graph in graphs) == count
        assert_near(program.module()(input), model.packed(input).double())
        assert_near(program.module()(-input), model.plain(-input, -input).double())


@every_recorder_s_error
@pytest.mark.parametrize("kind", ["3d", "aggregate", "attention-list"])
def test_what_torchvision_cannot_express_is_refused(kind, record, error):
    case = make_case(kind)
    pattern = r"torchvision has only a convolution of images. Use export_as\('grid_sample'\)"
    with export_as("torchvision"), pytest.raises(error, match=pattern):
        record(case.model, case.inputs)


@both_forms
@every_recorder_s_error
def test_a_bad_call_gets_our_message(form, record, error):
    case = make_case("2d", mask=False)
    input, offset = case.inputs
    with export_as(form), pytest.raises(error, match="offset is 6x4 but the output is 5x3"):
        record(case.model, (input, F.pad(offset, [0, 1, 0, 1])))


@pytest.mark.parametrize("form", ["onnx", None, torch.nn.ReLU()], ids=str)
def test_an_unknown_form_is_refused(form):
    with pytest.raises(ArgumentError, match="form must be 'torchvision' or 'grid_sample' but is"):
        export_as(form)


def test_eager_calls_and_torch_compile_keep_our_operator():
    case, graphs = make_case("2d"), []
    with export_as("grid_sample"):
        # A default device watches calls in the way that torch.export does.
        with torch.device("cpu"), OperatorLog() as log:
            case.model(*case.inputs)
        compiled = torch.compile(case.model, backend=lambda graph, _: graphs.append(graph) or graph)
        compiled(*case.inputs)
    assert log.names == ["deformkit::deform_conv2d"]
    (graph,) = graphs
    assert "ops.deformkit.deform_conv2d" in graph.code


def test_a_block_holds_for_its_own_thread_until_it_ends():
    case, graphs = make_case("2d"), []

    def trace():
        graphs.append(traced(case.model, case.inputs)[1])

    with export_as("grid_sample"):
        with pytest.raises(KeyError), export_as("torchvision"):
            trace()
            raise KeyError
        trace()
        thread = threading.Thread(target=trace)
        thread.start()
        thread.join()
    trace()
    inner, outer, other_thread, after = graphs
    assert_is_in_form(inner, "torchvision")
    assert_is_in_form(outer, "grid_sample")
    assert "deformkit::deform_conv2d" in other_thread
    assert "deformkit::deform_conv2d" in after
