"""`patch()` on each project that the package index lacks, through callers of the same form."""

import copy
import importlib
import importlib.metadata
import pickle
import sys

import pytest
import torch
import torchvision

import callers
import deformkit
from callers import LEVELS, STARTS, attention_inputs
from compat_support import assert_same, our_operators, randomise, results
from gather_reference import reference_aggregate
from support import DTYPES, assert_near

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

ATTENTION, CONV = ["multi_scale_deform_attn"], ["deform_conv2d"]
MSDA = "import MultiScaleDeformableAttention as MSDA"
TAIL = (3, 2, 1, 2, 1, 0, 1, 1, 2, 3, 1.5)
before_and_after = pytest.mark.parametrize("is_imported_first", [False, True])


def load_patched(tree, is_imported_first, name, *sources):
    tree.add(name, *sources)
    if is_imported_first:
        importlib.import_module(name)
    deformkit.patch()
    return importlib.import_module(name)


def attention(value, locations, weights):
    return callers.attention(value, LEVELS, locations, weights)


@pytest.fixture
def check_every_dtype(device):
    """On values that each dtype holds exactly, and then under autocast with mixed dtypes."""

    def check(function, definition, tensors):
        tensors = [tensor.bfloat16().double() for tensor in tensors]
        expected = results(definition, *tensors)
        for dtype in DTYPES:
            for name, found in results(function, *(t.to(device, dtype) for t in tensors)).items():
                assert found.dtype == dtype
                assert_near(found, expected[name], name)
        first, *rest = (tensor.to(device, torch.float32) for tensor in tensors)
        with torch.autocast(device.type, torch.bfloat16):
            mixed = results(function, first.bfloat16(), *rest)
        for name, found in mixed.items():
            assert_near(found, expected[name], name, dtype=torch.bfloat16)

    return check


@pytest.mark.parametrize(
    ("module", "imports", "extension"),
    [
        ("models.ops.functions.ms_deform_attn_func", MSDA, "MSDA"),
        ("groundingdino.caller", "from groundingdino import _C", "_C"),
        ("grounding_dino.groundingdino.caller", "from . import _C", "_C"),
        ("detrex.caller", "from detrex import _C", "_C"),
    ],
)
def test_the_attention_extension(module, imports, extension, tree, check_every_dtype):
    attend = load_patched(
        tree, False, module, imports, callers.attention_function(extension)
    ).attend
    check_every_dtype(
        lambda value, *rest: attend(value, LEVELS, STARTS, *rest, 64),
        attention,
        attention_inputs(2, 3),
    )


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
def test_an_optional_extension_that_was_missed_before_the_patch(
    module, imports, name, function, tree
):
    module = load_patched(tree, True, module, imports, callers.attention_function(name, function))
    tensors = attention_inputs(2, 3)
    found = results(lambda value, *rest: module.attend(value, LEVELS, STARTS, *rest, 64), *tensors)
    assert_same(found, results(attention, *tensors))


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
def test_plain_functions(module, name, points, is_imported_first, tree, check_every_dtype):
    module = load_patched(tree, is_imported_first, module, callers.plain_function(name))
    function, tensors = getattr(module, name), attention_inputs(*points)

    def call(value, *rest):
        return function(value, LEVELS, *rest)

    assert our_operators(call, *tensors) == ATTENTION
    check_every_dtype(call, attention, tensors)
    deformkit.patch().undo()
    assert our_operators(call, *tensors) == []


@pytest.mark.parametrize("package", ["rfdetr.models", "a_fork"])
def test_a_value_whose_pixels_come_last(package, tree, check_every_dtype):
    source = callers.plain_function("ms_deform_attn_core_pytorch", "value.permute(0, 3, 1, 2)")
    module = load_patched(tree, False, f"{package}.ops.functions.ms_deform_attn_func", source)

    def call(value, locations, weights):
        value, weights = value.permute(0, 2, 3, 1).contiguous(), weights.flatten(3)
        return module.ms_deform_attn_core_pytorch(value, LEVELS, locations, weights)

    assert our_operators(call, *attention_inputs(2, 3)) == ATTENTION
    check_every_dtype(call, attention, attention_inputs(2, 3))


def test_a_sampler_of_the_users_own_is_still_called(tree):
    source = """
        import callers

        def _bilinear_grid_sample(output):
            return output

        def ms_deform_attn_core_pytorch(
            value, value_spatial_shapes, sampling_locations, attention_weights,
            value_spatial_shapes_hw=None, grid_sample=_bilinear_grid_sample,
        ):
            return grid_sample(callers.attention(
                value.permute(0, 3, 1, 2), value_spatial_shapes, sampling_locations,
                attention_weights,
            ))
    """
    module = load_patched(tree, False, "rfdetr.models.ops.functions.ms_deform_attn_func", source)
    function = module.ms_deform_attn_core_pytorch
    value, locations, weights = tensors = attention_inputs(2, 3)
    arguments = (value.permute(0, 2, 3, 1).contiguous(), LEVELS, locations, weights.flatten(3))
    assert our_operators(function, *arguments) == ATTENTION
    assert_near(function(*arguments), attention(*tensors))
    assert_near(function(*arguments, grid_sample=torch.neg), -attention(*tensors))


@pytest.mark.parametrize("method", ["default", "discrete"])
@pytest.mark.parametrize("last_column", ["height - 1", "width - 1"])
@pytest.mark.parametrize("project", ["rtdetr", "dfine"])
def test_unequal_points_per_level(project, last_column, method, tree):
    is_split = project == "dfine"
    value = "torch.cat(value, 3).permute(0, 3, 1, 2)" if is_split else "value"
    module = tree.load(f"src.zoo.{project}.utils", callers.points_per_level(value, last_column))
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


def test_dcnv3_has_a_version_while_it_stands_in(tree):
    with deformkit.patch():
        importlib.import_module("DCNv3")
        assert float(importlib.metadata.version("DCNv3")) > 1.0
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("DCNv3")


@pytest.mark.parametrize("is_cloned", [False, True])
def test_the_dcnv4_package(is_cloned, tree, check_every_dtype):
    if is_cloned:
        tree.add("DCNv4.functions.dcnv4_func", "raise NotImplementedError('unknown GPU')")
        tree.add("DCNv4.__init__", "from .functions import dcnv4_func")
    deformkit.patch()
    import DCNv4
    from DCNv4 import ext
    from DCNv4.functions import DCNv4Function, FlashDeformAttnFunction
    from DCNv4.modules.flash_deform_attn import FlashDeformAttn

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


def conv_inputs():
    shapes = [(2, 4, 5, 6), (2, 18, 5, 6), (2, 9, 5, 6), (3, 4, 3, 3), (3,)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def convolution(input, offset, mask, weight, bias):
    """torchvision's own kernel, if the patch is off."""
    return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=1, mask=mask)


DCN_V2 = """
    import torch
    import _ext

    SIZES = (3, 3, 1, 1, 1, 1, 1, 1, 1)

    class _DCNv2(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx, input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups
        ):
            return _ext.dcn_v2_forward(input, weight, bias, offset, mask, *SIZES)

    dcn_v2_conv = _DCNv2.apply
"""


def test_dcn_v2(tree):
    input, offset, mask, weight, bias = tensors = conv_inputs()
    expected = results(convolution, *tensors)
    output, pull_back = expected["output"], torch.autograd.functional.vjp
    gradients = pull_back(convolution, tuple(tensors), output)[1]
    module = load_patched(tree, False, "networks.DCNv2.dcn_v2", DCN_V2)
    assert_same(results(lambda *t: module.dcn_v2_conv(*t, 1, 1, 1, 1), *tensors), expected)
    arguments = (input, weight, bias, offset, mask)
    assert_near(module._ext.dcn_v2_forward(*arguments, *module.SIZES), output)
    with torch.no_grad():
        found = module._ext.dcn_v2_backward(*arguments, output, *module.SIZES)
    torch.testing.assert_close(found, gradients)
    with pytest.raises(NotImplementedError, match="psroi_pooling_forward needs the full build"):
        module._ext.dcn_v2_psroi_pooling_forward(input)
    with pytest.raises(ModuleNotFoundError, match="_ext"):
        tree.load("unrelated", "import _ext")


def test_centernets_own_copy_of_dcn_v2(tree):
    tensors = conv_inputs()
    expected = results(convolution, *tensors)
    classes = "class DCNv2Function: pass\nclass DCNv2PoolingFunction: pass"
    tree.add("networks.DCNv2.dcn_v2_func", "from ._ext import dcn_v2 as _backend", classes)
    module = load_patched(tree, False, "networks.DCNv2.dcn_v2", "from .dcn_v2_func import *")
    deformkit.patch().undo()
    assert isinstance(module.DCNv2Function, type)
    deformkit.patch()
    assert_same(results(module.DCNv2Function(1, 1, 1, 1), *tensors), expected)
    with pytest.raises(NotImplementedError, match="Position-sensitive RoI pooling"):
        module.DCNv2PoolingFunction(1.0, 7, 4, True)


BASICSR = callers.gpu_only_convolutions("DeformConvFunction", "ModulatedDeformConvFunction")
NAMES = ("DeformConv", "ModulatedDeformConv", "deform_conv", "modulated_deform_conv")
DETECTRON2 = (
    callers.gpu_only_convolutions("_DeformConv", "_ModulatedDeformConv"),
    callers.dummies_without("detectron2", *NAMES),
)


@pytest.mark.parametrize(
    ("name", "sources", "is_imported_first"),
    [
        ("basicsr.ops.dcn.deform_conv", [BASICSR], False),
        ("basicsr.ops.dcn.deform_conv", [BASICSR], True),
        (
            "assets.ops.dcn.functions.deform_conv",
            ["from .. import deform_conv_cuda", BASICSR],
            False,
        ),
        ("detectron2.layers.deform_conv", DETECTRON2, False),
        ("detectron2.layers.deform_conv", DETECTRON2, True),
    ],
)
def test_layers_that_refuse_the_cpu(name, sources, is_imported_first, tree, check_every_dtype):
    input, offset, _, weight, _ = tensors = conv_inputs()
    expected = results(convolution, *tensors)
    expected_plain = convolution(input, offset, None, weight, None)
    tree.add(name, *sources)
    user = load_patched(tree, is_imported_first, "user", f"from {name} import {', '.join(NAMES)}")
    layer = user.ModulatedDeformConv()
    layer.held = user.modulated_deform_conv
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(results(twin, *tensors), expected)
        assert_same(results(lambda *t, twin=twin: twin.held(*t, 1, 1), *tensors), expected)
    assert_near(user.DeformConv()(input, offset, weight), expected_plain)
    assert_near(user.deform_conv(input, offset, weight, 1, 1), expected_plain)
    assert_same(results(torch.compile(layer, fullgraph=True, backend="eager"), *tensors), expected)
    check_every_dtype(layer, convolution, tensors)
    deformkit.patch().undo()
    for function in (layer, layer.held, user.modulated_deform_conv):
        with pytest.raises(NotImplementedError, match="GPU only"):
            function(*tensors)


def test_the_rest_of_detectron2_still_misses_its_extension(tree):
    load_patched(tree, False, "detectron2.layers.deform_conv", *DETECTRON2)
    source = "from detectron2 import _C\nclass COCOeval: pass\nclass COCOeval_opt(COCOeval): pass"
    evaluator = tree.load("detectron2.evaluation.fast_eval_api", source)
    assert evaluator.COCOeval_opt is evaluator.COCOeval
    with pytest.raises(ImportError):
        tree.load("detectron2.utils.collect_env", "from detectron2 import _C")


def test_dbnets_pooling_imports_and_says_that_it_is_missing(tree):
    source = "from .. import deform_pool_cuda\ndef deform_roi_pooling(): raise NotImplementedError"
    module = load_patched(tree, False, "assets.ops.dcn.functions.deform_pool", source)
    with pytest.raises(NotImplementedError, match="Position-sensitive RoI pooling needs"):
        module.deform_roi_pooling()


@before_and_after
def test_basicvsr_builds_its_alignment_without_a_gpu(is_imported_first, tree, monkeypatch):
    source = """
        import torch, torchvision

        class BasicVSRPlusPlus(torch.nn.Module):
            def __init__(self, channels=4):
                super().__init__()
                self.scale = torch.ones(1)
                if torch.cuda.is_available():
                    self.align = torchvision.ops.DeformConv2d(channels, 3, 3, padding=1)
    """
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    module = load_patched(tree, is_imported_first, "basicsr.archs.basicvsrpp_arch", source)
    model = randomise(module.BasicVSRPlusPlus()).double()
    assert our_operators(model.align, *conv_inputs()[:2]) == CONV
    deformkit.patch().undo()
    assert not hasattr(module.BasicVSRPlusPlus(), "align")


def test_internimages_plain_form(tree):
    source = """
        import torch

        def dcnv3_core_pytorch(
            input, offset, mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h,
            dilation_w, group, group_channels, offset_scale,
        ):
            from gather_reference import reference_aggregate

            options = dict(
                kernel_size=(kernel_h, kernel_w), stride=(stride_h, stride_w),
                padding=(pad_w, pad_h), dilation=(dilation_h, dilation_w), groups=group,
                offset_scale=offset_scale, remove_center=False, edge_gradient=True,
            )
            zeros = torch.zeros(*offset.shape[:3], input.shape[3])
            return reference_aggregate((input, offset, mask), zeros, options)[0].to(input.dtype)
    """
    function = tree.load("ops_dcnv3.functions.dcnv3_func", source).dcnv3_core_pytorch
    arguments = (*aggregation_inputs(6)[:3], *TAIL[:4], 0, 1, *TAIL[6:])
    expected = function(*arguments)
    deformkit.patch()
    assert our_operators(function, *arguments) == ["deform_aggregate2d"]
    assert_near(function(*arguments), expected)
