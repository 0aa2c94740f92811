"""`patch()` on the convolutions of research code, through callers of the same form."""

import copy
import pickle

import pytest
import torch
import torchvision

import callers
import deformkit
from compat_support import assert_same, our_operators, randomise, results
from deformkit.compat._patches import known
from deformkit.compat._patches.fingerprint import Version
from support import assert_near

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

CONV = ["deform_conv2d"]
before_and_after = pytest.mark.parametrize("is_imported_first", [False, True])


def conv_inputs():
    shapes = [(2, 4, 5, 6), (2, 18, 5, 6), (2, 9, 5, 6), (3, 4, 3, 3), (3,)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def convolution(input, offset, mask, weight, bias):
    """torchvision's own kernel, if the patch is off."""
    return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=1, mask=mask)


DCN_V2 = """
    import torch
    import _ext

    class _DCNv2(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, offset, mask, weight, bias, stride, padding, dilation, groups):
            ctx.sizes = (*weight.shape[2:], *[stride] * 2, *[padding] * 2, *[dilation] * 2, groups)
            ctx.save_for_backward(input, weight, bias, offset, mask)
            return _ext.dcn_v2_forward(input, weight, bias, offset, mask, *ctx.sizes)

        @staticmethod
        def backward(ctx, grad):
            return *_ext.dcn_v2_backward(*ctx.saved_tensors, grad, *ctx.sizes), *[None] * 4

    dcn_v2_conv = _DCNv2.apply
"""


def test_dcn_v2(tree, load_patched):
    expected = results(convolution, *(tensors := conv_inputs()))
    module = load_patched(False, "networks.DCNv2.dcn_v2", DCN_V2, checked=["_DCNv2"])
    assert_same(results(lambda *t: module.dcn_v2_conv(*t, 1, 1, 1, 1), *tensors), expected)
    with pytest.raises(NotImplementedError, match="psroi_pooling_forward needs the full build"):
        module._ext.dcn_v2_psroi_pooling_forward(tensors[0])
    with pytest.raises(ModuleNotFoundError, match="_ext"):
        tree.load("unrelated", "import _ext")


def test_a_dcn_v2_that_clamps_its_offsets_still_does(load_patched):
    expected = results(convolution, *(tensors := conv_inputs()))
    clamped = results(convolution, tensors[0], tensors[1].clamp(-0.5, 0.5), *tensors[2:])
    source = DCN_V2.replace("ctx.sizes = ", "offset = offset.clamp(-0.5, 0.5); ctx.sizes = ")
    with pytest.warns(RuntimeWarning, match="left dcn_v2._DCNv2 alone"):
        module = load_patched(False, "dcn_v2", source)
    assert not clamped["output"].allclose(expected["output"])
    assert_same(results(lambda *t: module.dcn_v2_conv(*t, 1, 1, 1, 1), *tensors), clamped)


def test_dcn_v2_as_a_package_that_is_not_installed(tree):
    with deformkit.patch():
        assert tree.load("fairmot", "from dcn_v2 import DCN").DCN is deformkit.compat.dcn_v2.DCN


def test_centernets_copy_of_dcn_v2_with_a_static_function(load_patched):
    source = """
        import torch
        from ._ext import dcn_v2 as _backend

        SIZES = (3, 3, 1, 1, 1, 1, 1, 1, 1)

        class DCNv2Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, offset, mask, weight, bias):
                ctx.save_for_backward(x, weight, bias, offset, mask)
                y = x.new_empty(2, 3, 5, 6)
                _backend.dcn_v2_cuda_forward(x, weight, bias, None, offset, mask, y, None, *SIZES)
                return y

            @staticmethod
            def backward(ctx, dy):
                x, weight, bias, offset, mask = ctx.saved_tensors
                dx, dweight, dbias, doffset, dmask = found = [0 * t for t in ctx.saved_tensors]
                _backend.dcn_v2_cuda_backward(
                    x, weight, bias, None, offset, mask, None, *found, dy, *SIZES
                )
                return dx, doffset, dmask, dweight, dbias
    """
    expected = results(convolution, *(tensors := conv_inputs()))
    with pytest.warns(RuntimeWarning, match="DCNv2Function alone"):
        module = load_patched(False, "networks.DCNv2.dcn_v2_func", source)
    assert_same(results(module.DCNv2Function.apply, *tensors), expected)


def test_centernets_copy_of_dcn_v2_whose_instances_are_called(tree, monkeypatch):
    expected = results(convolution, *(tensors := conv_inputs()))
    name = "networks.DCNv2.dcn_v2_func"
    owner = tree.load(name, "class DCNv2Function: 'dcn_v2_cuda_forward'").DCNv2Function
    monkeypatch.setitem(known.checked_versions(), Version(owner, ()).fingerprint, "dcn_v2_instance")
    module = tree.load("networks.DCNv2.dcn_v2", "from .dcn_v2_func import *")
    with deformkit.patch():
        assert_same(results(module.DCNv2Function(1, 1, 1, 1), *tensors), expected)
    assert module.DCNv2Function is owner


FUNCTIONS = ("DeformConvFunction", "ModulatedDeformConvFunction")
BASICSR = "try:\n from . import deform_conv_ext as _C\nexcept ImportError:\n pass"
DBNET = """
    from types import SimpleNamespace
    from .. import deform_conv_cuda as kernels, deform_pool_cuda

    _C = SimpleNamespace(
        deform_conv_forward=kernels.deform_conv_forward_cuda,
        deform_conv_backward_input=kernels.deform_conv_backward_input_cuda,
        deform_conv_backward_parameters=kernels.deform_conv_backward_parameters_cuda,
        modulated_deform_conv_forward=kernels.modulated_deform_conv_cuda_forward,
        modulated_deform_conv_backward=kernels.modulated_deform_conv_cuda_backward,
    )
"""
NAMES = ("DeformConv", "ModulatedDeformConv", "deform_conv", "modulated_deform_conv")
DETECTRON2 = (
    "detectron2.layers.deform_conv",
    callers.dummies_without("detectron2", *NAMES),
    ("_DeformConv", "_ModulatedDeformConv"),
)


@pytest.mark.parametrize(
    ("name", "imports", "functions", "is_imported_first"),
    [
        ("basicsr.ops.dcn.deform_conv", BASICSR, FUNCTIONS, False),
        ("basicsr.ops.dcn.deform_conv", BASICSR, FUNCTIONS, True),
        ("assets.ops.dcn.functions.deform_conv", DBNET, FUNCTIONS, False),
        ("maskrcnn_benchmark.layers.deform_conv", "from .. import _C", FUNCTIONS, False),
        (*DETECTRON2, False),
        (*DETECTRON2, True),
    ],
)
def test_layers_that_refuse_the_cpu(
    name, imports, functions, is_imported_first, tree, check, load_patched, check_every_dtype
):
    input, offset, _, weight, _ = tensors = conv_inputs()
    expected = results(convolution, *tensors)
    expected_plain = convolution(input, offset, None, weight, None)
    tree.add(name, callers.convolutions(*functions), imports)
    check(name, *functions)
    user = load_patched(is_imported_first, "user", f"from {name} import {', '.join(NAMES)}")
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


def test_an_edited_convolution_runs_on_the_kernels(load_patched, check_every_dtype):
    source = callers.convolutions(*FUNCTIONS, is_gpu_only=False)
    with pytest.warns(RuntimeWarning, match="Function alone"):
        module = load_patched(False, "basicsr.ops.dcn.deform_conv", BASICSR, source)
    deformkit.patch().undo()
    input, offset, _, weight, _ = tensors = conv_inputs()
    expected = results(lambda x, o, w: convolution(x, o, None, w, None), input, offset, weight)
    assert_same(results(module.DeformConv(), input, offset, weight), expected)
    check_every_dtype(module.ModulatedDeformConv(), convolution, tensors)
    with pytest.raises(deformkit.ArgumentError, match=r"output is \(2, 3, 5, 7\) but the result"):
        output, options = torch.empty(2, 3, 5, 7), (3, 3, *[1] * 9)
        module._C.deform_conv_forward(input, weight, offset, output, None, None, *options)


def test_the_rest_of_detectron2_still_misses_its_extension(tree, load_patched):
    name, imports, functions = DETECTRON2
    load_patched(False, name, callers.convolutions(*functions), imports, checked=functions)
    source = "from detectron2 import _C\nclass COCOeval: pass\nclass COCOeval_opt(COCOeval): pass"
    evaluator = tree.load("detectron2.evaluation.fast_eval_api", source)
    assert evaluator.COCOeval_opt is evaluator.COCOeval
    with pytest.raises(ImportError):
        tree.load("detectron2.utils.collect_env", "from detectron2 import _C")


@before_and_after
def test_basicvsr_builds_its_alignment_without_a_gpu(is_imported_first, load_patched, monkeypatch):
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
    module = load_patched(is_imported_first, "basicsr.archs.basicvsrpp_arch", source)
    model = randomise(module.BasicVSRPlusPlus()).double()
    assert our_operators(model.align, *conv_inputs()[:2]) == CONV
    deformkit.patch().undo()
    assert not hasattr(module.BasicVSRPlusPlus(), "align")
