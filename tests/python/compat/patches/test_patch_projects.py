"""`patch()` on the attention and aggregation of research code, through callers of the same form."""

import copy
import importlib
import importlib.metadata
import pickle
import sys

import pytest
import torch

import callers
import deformkit
from callers import LEVELS, STARTS, attention_inputs
from compat_support import assert_same, our_operators, results
from deformkit.compat._patches import known
from deformkit.compat._patches.fingerprint import Version
from gather_reference import reference_aggregate
from support import DTYPES, assert_near, jit

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

ATTENTION = ["multi_scale_deform_attn"]
MSDA = "import MultiScaleDeformableAttention as MSDA"
SIZES = LEVELS.tolist()  # An old torch.func cannot read a tensor's values.
TAIL = (3, 2, 1, 2, 1, 0, 1, 1, 2, 3, 1.5)
before_and_after = pytest.mark.parametrize("is_imported_first", [False, True])


def attention(value, locations, weights):
    return callers.attention(value, SIZES, locations, weights)


@pytest.mark.parametrize(
    ("module", "imports", "extension"),
    [
        ("models.ops.caller", MSDA, "MSDA"),
        ("groundingdino.caller", "from groundingdino import _C", "_C"),
        ("grounding_dino.groundingdino.caller", "from . import _C", "_C"),
        ("detrex.caller", "from detrex import _C", "_C"),
        ("ape.caller", "from ape import _C", "torch.ops.ape"),
    ],
)
@pytest.mark.parametrize("levels", [{"shapes": LEVELS, "starts": STARTS}, {"shapes": LEVELS}])
def test_the_attention_extension(
    module, imports, extension, levels, load_patched, check_every_dtype
):
    source = callers.attention_function(extension, levels=", ".join(levels))
    attend = load_patched(False, module, imports, source).attend
    check_every_dtype(
        lambda value, *rest: attend(value, *levels.values(), *rest, 64),
        attention,
        attention_inputs(2, 3),
    )


@before_and_after
@pytest.mark.parametrize(
    ("module", "imports", "name", "function"),
    [
        (
            "dinov3.utils.ms_deform_attn",
            f"try:\n {MSDA}\nexcept ImportError:\n MSDA = None",
            "MSDA",
            "MSDeformAttnFunction",
        ),
        (
            "groundingdino.models.GroundingDINO.ms_deform_attn",
            "try:\n from groundingdino import _C\nexcept ImportError:\n pass",
            "_C",
            "MultiScaleDeformableAttnFunction",
        ),
    ],
)
def test_an_optional_extension(module, imports, name, function, is_imported_first, load_patched):
    plain = "multi_scale_deformable_attn_pytorch"
    sources = (imports, callers.attention_function(name, function), callers.plain_function(plain))
    module = load_patched(is_imported_first, module, *sources, checked=[plain, function])
    tensors = attention_inputs(2, 3)
    found = results(lambda value, *rest: module.attend(value, LEVELS, STARTS, *rest, 64), *tensors)
    assert_same(found, results(attention, *tensors))


class Attention(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, value, locations, weights):
        batch, pixels, *_ = value.shape
        return self.attend(value.view(batch, pixels, 3, 4), LEVELS, STARTS, locations, weights, 64)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_known_autograd_function_traces_and_saves(load_patched, tmp_path):
    source = callers.attention_function("MSDA")
    module = load_patched(False, "ms_deform_attn", MSDA, source, checked=["MSDeformAttnFunction"])
    jit.save(jit.trace(Attention(module.attend), attention_inputs(2, 3)), tmp_path / "trace.pt")
    tensors = attention_inputs(2, 3)
    assert_near(jit.load(tmp_path / "trace.pt")(*tensors), attention(*tensors))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["ms_deform_attn", "edited"])
def test_the_older_onnx_exporter_writes_a_layer_on_the_stand_in(name, load_patched, tmp_path):
    import onnxruntime

    checked = [] if name == "edited" else ["MSDeformAttnFunction"]
    module = load_patched(False, name, MSDA, callers.attention_function("MSDA"), checked=checked)
    file, names = tmp_path / "layer.onnx", ["value", "locations", "weights"]
    example = tuple(attention_inputs(2, 3, dtype=torch.float32))
    torch.onnx.export(Attention(module.attend), example, file, input_names=names, dynamo=False)
    tensors = attention_inputs(2, 3, dtype=torch.float32)
    feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
    (found,) = onnxruntime.InferenceSession(file).run(None, feed)
    assert_near(torch.from_numpy(found), attention(*(tensor.double() for tensor in tensors)))


def test_mmcvs_extension_fills_the_callers_gradients(tree):
    deformkit.patch()
    from mmcv.utils.ext_loader import load_ext

    extension = load_ext("_ext", ["ms_deform_attn_backward", "ms_deform_attn_forward"])
    value, *rest = tensors = attention_inputs(2, 3)
    arguments, gradients = (value, LEVELS, STARTS, *rest), list(map(torch.zeros_like, tensors))
    expected, pull_back = torch.func.vjp(attention, *tensors)
    assert_near(extension.ms_deform_attn_forward(*arguments, im2col_step=64), expected)
    extension.ms_deform_attn_backward(*arguments, expected, *gradients, im2col_step=64)
    torch.testing.assert_close(gradients, list(pull_back(expected)))


@before_and_after
@pytest.mark.parametrize(
    ("module", "name", "points"),
    [
        ("oneformer.ops.functions.ms_deform_attn_func", "ms_deform_attn_core_pytorch", (2, 3)),
        ("a.GroundingDINO.ms_deform_attn", "multi_scale_deformable_attn_pytorch", (2, 3)),
        ("detrex.layers.multi_scale_deform_attn", "multi_scale_deformable_attn_pytorch", (2, 3)),
        ("ultralytics.nn.modules.utils", "multi_scale_deformable_attn_pytorch", (6,)),
        ("src.zoo.rtdetr.utils", "deformable_attention_core_func", (2, 3)),
    ],
)
def test_plain_functions(module, name, points, is_imported_first, load_patched, check_every_dtype):
    module = load_patched(is_imported_first, module, callers.plain_function(name), checked=[name])
    function, tensors = getattr(module, name), attention_inputs(*points)

    def call(value, *rest):
        return function(value, LEVELS, *rest)

    assert our_operators(call, *tensors) == ATTENTION
    check_every_dtype(call, attention, tensors)
    mixed = (tensors[0].bfloat16(), tensors[1].float(), tensors[2].bfloat16())
    with torch.autocast("cpu"):
        assert call(*mixed).dtype == torch.float32, "as grid_sample's"
    deformkit.patch().undo()
    assert our_operators(call, *tensors) == []


@pytest.mark.parametrize("package", ["rfdetr.models", "a_fork"])
def test_a_value_whose_pixels_come_last(package, load_patched, check_every_dtype):
    source = callers.plain_function("ms_deform_attn_core_pytorch", "value.permute(0, 3, 1, 2)")
    name = f"{package}.ops.functions.ms_deform_attn_func"
    module = load_patched(False, name, source, checked=["ms_deform_attn_core_pytorch"])

    def call(value, locations, weights):
        value, weights = value.permute(0, 2, 3, 1).contiguous(), weights.flatten(3)
        return module.ms_deform_attn_core_pytorch(value, LEVELS, locations, weights)

    assert our_operators(call, *attention_inputs(2, 3)) == ATTENTION
    check_every_dtype(call, attention, attention_inputs(2, 3))


def test_a_sampler_is_known_by_its_code_and_not_by_its_name(tree, check, load_patched):
    sampler = """
        import torch

        def {}(input, grid, padding_mode="zeros", align_corners=False):
            return torch.grid_sampler(input, grid, {}, 0, False)
    """
    source = """
        import callers

        def ms_deform_attn_core_pytorch(
            value, shapes, locations, weights, value_spatial_shapes_hw=None, grid_sample=None
        ):
            output = callers.attention(value.permute(0, 3, 1, 2), shapes, locations, weights)
            return output if grid_sample is None else "theirs"
    """
    tree.add("samplers", sampler.format("_bilinear_grid_sample", 0))
    check("samplers", "_bilinear_grid_sample")
    renamed = tree.load("renamed", sampler.format("sample", 0)).sample
    edited = tree.load("edited", sampler.format("_bilinear_grid_sample", 1))._bilinear_grid_sample
    name = "ms_deform_attn_core_pytorch"
    function = getattr(load_patched(False, "ms_deform_attn_func", source, checked=[name]), name)
    value, locations, weights = tensors = attention_inputs(2, 3)
    arguments = (value.permute(0, 2, 3, 1).contiguous(), LEVELS, locations, weights.flatten(3))
    assert_near(function(*arguments, grid_sample=renamed), attention(*tensors))
    with pytest.warns(RuntimeWarning, match='trusted=."edited._bilinear_grid_sample"') as found:
        assert {function(*arguments, grid_sample=edited) for _ in range(2)} == {"theirs"}
    assert len(found) == 1


@pytest.mark.parametrize("method", ["default", "discrete"])
@pytest.mark.parametrize("last_column", ["height - 1", "width - 1"])
@pytest.mark.parametrize("project", ["src.zoo.rtdetr", "engine.deim"])
def test_unequal_points_per_level(project, last_column, method, tree, check):
    is_split = project == "engine.deim"
    value = "torch.cat(value, 3).permute(0, 3, 1, 2)" if is_split else "value"
    tree.add(f"{project}.utils", callers.points_per_level(value, last_column))
    check(f"{project}.utils", "deformable_attention_core_func_v2")
    module = importlib.import_module(f"{project}.utils")
    earlier, tensors = module.Layer(method), attention_inputs(7)

    def through(layer):
        if is_split:
            return lambda value, *rest: layer(value.permute(0, 2, 3, 1).split([15, 8], 3), *rest)
        return layer

    expected = results(through(earlier), *tensors)
    with deformkit.patch():
        layers = [earlier, module.Layer(method), copy.deepcopy(earlier)]
        layers.append(pickle.loads(pickle.dumps(earlier)))
        for layer in layers:
            assert our_operators(through(layer), *tensors) == ATTENTION
            assert_same(results(through(layer), *tensors), expected)
    assert not any(our_operators(through(layer), *tensors) for layer in layers)


def aggregation(input, offset, mask, grad_output, remove_center=False, edge_gradient=False):
    options = {"kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 0), "dilation": (1, 1)}
    options |= {"groups": 2, "offset_scale": 1.5, "remove_center": remove_center}
    options["edge_gradient"] = edge_gradient
    return reference_aggregate((input, offset, mask), grad_output, options)


def aggregation_inputs(taps, dtype=torch.float64):
    shapes = [(2, 4, 6, 6), (2, 4, 3, 4 * taps), (2, 4, 3, 2 * taps), (2, 4, 3, 6)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "last"), [("DCNv3", ()), ("DCNv3", (1,)), ("detrex._C", ())])
def test_the_dcnv3_extension(name, last, dtype, tree):
    tree.add("detrex.layers")
    deformkit.patch()
    extension = importlib.import_module(name)
    *tensors, grad_output = aggregation_inputs(6 - len(last), dtype)
    with torch.autocast("cpu"):
        output = extension.dcnv3_forward(*tensors, *TAIL, 256, *last)
        gradients = extension.dcnv3_backward(*tensors, *TAIL, grad_output, 256, *last)
    expected = aggregation(*tensors, grad_output, bool(last))
    for found, wanted in zip((output, *gradients), expected, strict=True):
        assert found.dtype == dtype
        assert_near(found, wanted)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_older_onnx_exporter_writes_a_function_on_dcnv3s_stand_in(tree, tmp_path):
    import onnxruntime

    deformkit.patch()
    extension = importlib.import_module("DCNv3")

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda _, *tensors: extension.dcnv3_forward(*tensors, *TAIL, 256))

    class Layer(torch.nn.Module):
        def forward(self, input, offset, mask):
            return Function.apply(input, offset, mask)

    file, names = tmp_path / "layer.onnx", ["input", "offset", "mask"]
    example = tuple(aggregation_inputs(6, torch.float32)[:3])
    torch.onnx.export(Layer(), example, file, input_names=names, dynamo=False)
    tensors = aggregation_inputs(6, torch.float32)
    feed = {name: tensor.numpy() for name, tensor in zip(names, tensors[:3], strict=True)}
    (found,) = onnxruntime.InferenceSession(file).run(None, feed)
    assert_near(torch.from_numpy(found), aggregation(*tensors)[0])


def test_dcnv3_has_a_version_while_it_stands_in(tree):
    with deformkit.patch():
        importlib.import_module("DCNv3")
        assert float(importlib.metadata.version("DCNv3")) > 1.0
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("DCNv3")


def test_a_copy_of_dcnv4_runs_its_own_python(tree):
    source = """
        import torch
        from DCNv4 import ext

        if torch.cuda.get_device_properties(0).major not in (7, 8, 9):
            raise NotImplementedError
    """
    tree.add("DCNv4.functions.flash_deform_attn_func", source)
    tree.add("DCNv4.__init__", "from .functions import flash_deform_attn_func\nclass DCNv4: pass")
    query = torch.cuda.get_device_properties
    deformkit.patch()
    with pytest.warns(RuntimeWarning, match="none of the functions"):
        package = importlib.import_module("DCNv4")
    assert package.DCNv4.__module__ == "DCNv4"
    assert callable(package.functions.flash_deform_attn_func.ext.dcnv4_backward)
    assert torch.cuda.get_device_properties is query
    tree.forget()
    with pytest.raises(SyntaxError):
        tree.load("DCNv4.__init__", "def broken(:")


def test_the_dcnv4_package(tree, check_every_dtype):
    deformkit.patch()
    import DCNv4
    from DCNv4 import ext
    from DCNv4.functions import DCNv4Function, FlashDeformAttnFunction
    from DCNv4.modules.flash_deform_attn import FlashDeformAttn

    assert pickle.loads(b"cDCNv4.modules.dcnv4\nCenterFeatureScaleModule\n)R.").state_dict() == {}
    assert DCNv4.DCNv4 is deformkit.compat.dcnv4.DCNv4
    assert FlashDeformAttn is DCNv4.FlashDeformAttn is deformkit.compat.dcnv4.FlashDeformAttn

    def pack(offset, mask):
        return torch.cat([offset.unflatten(3, (2, -1)), mask.unflatten(3, (2, -1))], 4).flatten(3)

    input, offset, mask, grad_output = aggregation_inputs(6)
    output, grad_input, *rest = aggregation(input, offset, mask, grad_output)
    arguments = (input, pack(offset, mask), *TAIL, 256)
    assert_near(DCNv4Function.apply(*arguments, 0), output)
    assert_near(ext.dcnv4_forward(*arguments, 0, 8, 128, False), output)
    found = ext.dcnv4_backward(*arguments, grad_output, 0, 2, 128, False)
    torch.testing.assert_close(found, [grad_input, pack(*rest)])

    def definition(value, packed):
        locations = packed[..., :12].unflatten(3, (6, 2))
        return attention(value, locations, packed[..., 12:].softmax(3))

    value, packed = attention_inputs(18)[::2]
    check_every_dtype(
        lambda value, packed: FlashDeformAttnFunction.apply(value, LEVELS, STARTS, packed, 64, 3),
        definition,
        (value, packed),
    )
    output, pull_back = torch.func.vjp(definition, value, packed)
    arguments = (value, LEVELS, STARTS, packed)
    assert_near(ext.flash_deform_attn_forward(*arguments, 64, 3, 8, 128), output)
    found = ext.flash_deform_attn_backward(*arguments, output, 64, 3, 1, 128)
    torch.testing.assert_close(found, list(pull_back(output)))
    deformkit.patch().undo()
    assert not [name for name in sys.modules if name.startswith("DCNv4")]


def test_internimages_plain_form(tree, monkeypatch):
    source = """
        def dcnv3_core_pytorch(input, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, g, c, scale):
            raise NotImplementedError
    """
    function = tree.load("ops_dcnv3.functions.dcnv3_func", source).dcnv3_core_pytorch
    fingerprint = Version(function, ()).fingerprint
    monkeypatch.setitem(known.checked_versions(), fingerprint, "dcnv3_grid_sample")
    *tensors, grad_output = aggregation_inputs(6)
    expected = aggregation(*tensors, grad_output, edge_gradient=True)[0]
    deformkit.patch()
    # The original pads each axis by the other's amount.
    assert_near(function(*tensors, *TAIL[:4], 0, 1, *TAIL[6:]), expected)
