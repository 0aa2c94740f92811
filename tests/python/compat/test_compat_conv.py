"""compat.mmcv, compat.basicsr and compat.dcn_v2. against_mmcv.py compares with mmcv itself."""

import copy
import math
import pickle
import warnings

import onnxruntime
import pytest
import torch
from torch import nn

import deformkit
from compat_support import randomise
from conv_cases import make_call, small_call
from conv_reference import reference_conv
from deformkit.compat import _legacy_view, basicsr, dcn_v2, legacy_offset_view, mmcv
from support import assert_near, jit

V1 = [mmcv.deform_conv2d, mmcv.DeformConv2dFunction.apply, basicsr.deform_conv]
V2 = {
    "mmcv": mmcv.modulated_deform_conv2d,
    "mmcv.apply": mmcv.ModulatedDeformConv2dFunction.apply,
    "basicsr": basicsr.modulated_deform_conv,
    "dcn_v2": lambda *arguments: dcn_v2.dcn_v2_conv(*arguments[:8], arguments[9]),
}
PACKS = [
    mmcv.DeformConv2dPack,
    mmcv.ModulatedDeformConv2dPack,
    basicsr.DeformConvPack,
    basicsr.ModulatedDeformConvPack,
    dcn_v2.DCN,
]


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(_legacy_view, "_has_warned", False)


def flat_reading(tensor, size):
    count = tensor.shape[1] * math.prod(size)
    images = [image.flatten().tolist()[:count] for image in tensor]
    return torch.tensor(images, dtype=tensor.dtype).view(*tensor.shape[:2], *size)


@pytest.mark.parametrize("spread", [0, 1.5])
@pytest.mark.parametrize("function", V1)
def test_v1_matches_the_reference(function, spread, device):
    call = small_call(2, device, bias=False, mask=False, edge_gradient=False, spread=spread)
    options = (call.stride, call.padding, call.dilation, 2, 2)
    call.check(call.run(function=lambda x, offset, w, b, mask: function(x, offset, w, *options)))


@pytest.mark.parametrize("spread", [0, 1.5])
@pytest.mark.parametrize("name", V2)
def test_v2_matches_the_reference(name, spread, device):
    groups = 1 if name == "dcn_v2" else 2
    call = small_call(2, device, groups=groups, edge_gradient=False, spread=spread)
    options = (call.stride, call.padding, call.dilation, groups, 2)
    call.check(call.run(function=lambda x, o, w, b, mask: V2[name](x, o, mask, w, b, *options)))


@pytest.mark.parametrize("batch", [0, 1, 31, 33, 97])
def test_im2col_step_has_no_effect(batch):
    call = make_call(batch=batch, size=(2, 2), bias=False, mask=False, edge_gradient=False)
    x, offset, weight = list(call.tensors.values())[:3]
    found = mmcv.deform_conv2d(x, offset, weight, 1, 1, 1, 1, 2, False, 32)
    assert torch.equal(found, deformkit.deform_conv2d(x, offset, weight, padding=1))


@pytest.mark.parametrize("pack", PACKS)
def test_a_pack_splits_its_prediction(pack):
    layer = randomise(pack(4, 6, (3, 2), 2, 1, 1, *([] if pack is dcn_v2.DCN else [1]), 2)).double()
    x = torch.randn(2, 4, 7, 6, dtype=torch.float64)
    (predictor,) = layer.children()
    maps = predictor(x)
    tensors = {"input": x, "offset": maps[:, :24], "weight": layer.weight}
    tensors["bias"] = getattr(layer, "bias", None)
    tensors["mask"] = maps[:, 24:].sigmoid() if maps.shape[1] > 24 else None
    found = layer(x)
    assert_near(found, reference_conv(tensors, found, (2, 2), (1, 1), (1, 1))["output"])


@pytest.mark.parametrize(
    ("layer_type", "keys", "bound"),
    [
        (mmcv.DeformConv2d, "weight", 6**0.5),
        (mmcv.DeformConv2dPack, "weight conv_offset.weight conv_offset.bias", 6**0.5),
        (mmcv.ModulatedDeformConv2d, "weight bias", 1),
        (mmcv.ModulatedDeformConv2dPack, "weight bias conv_offset.weight conv_offset.bias", 1),
        (basicsr.DeformConv, "weight", 1),
        (basicsr.DeformConvPack, "weight conv_offset.weight conv_offset.bias", 1),
        (basicsr.ModulatedDeformConv, "weight bias", 1),
        (basicsr.ModulatedDeformConvPack, "weight bias conv_offset.weight conv_offset.bias", 1),
        (dcn_v2.DCNv2, "weight bias", 1),
        (dcn_v2.DCN, "weight bias conv_offset_mask.weight conv_offset_mask.bias", 1),
    ],
)
def test_keys_and_initialisation(layer_type, keys, bound):
    layer = layer_type(16, 32, 3, 1, 1)
    state = layer.state_dict()
    assert list(state) == keys.split()
    assert 0.99 < state.pop("weight").abs().max() * 12 / bound <= 1
    assert not any(tensor.any() for tensor in state.values())
    assert hasattr(layer, "bias") == ("bias" in keys.split())


def test_attributes_that_dependants_read():
    v1, v2 = mmcv.DeformConv2dPack(4, 6, 3, 2, 1), mmcv.ModulatedDeformConv2d(4, 6, 3, bias=False)
    assert (v1.kernel_size, v1.stride, v1.padding, v1.dilation) == ((3, 3), (2, 2), (1, 1), (1, 1))
    assert (v1.transposed, v1.output_padding, v1.im2col_step) == (False, (0,), 32)
    assert v2.bias is None
    assert hasattr(v2, "init_weights") and not hasattr(v1, "init_weights")
    old = basicsr.ModulatedDeformConvPack(4, 6, 3, 2, 1, deformable_groups=2)
    assert (old.stride, old.padding, old.with_bias, old.deformable_groups) == (2, 1, True, 2)


@pytest.mark.parametrize("pack", PACKS[:2])
def test_the_old_keyword(pack):
    with pytest.warns(DeprecationWarning, match="deform_groups"):
        layer = pack(4, 4, 3, deformable_groups=2)
    assert layer.deform_groups == 2 and not hasattr(layer, "deformable_groups")
    with pytest.raises(AssertionError, match="both are given"):
        pack(4, 4, 3, deformable_groups=2, deform_groups=1)


@pytest.mark.parametrize("pack", PACKS[:2])
def test_old_checkpoint_keys(pack):
    source, layer = randomise(pack(4, 4, 3)), pack(4, 4, 3)
    layer.load_state_dict({k.removeprefix("conv"): v for k, v in source.state_dict().items()})
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_subclass_predicts_from_a_second_tensor():
    class Aligner(mmcv.ModulatedDeformConv2dPack):
        def forward(self, x, guide):
            first, second, mask = self.conv_offset(guide).chunk(3, 1)
            options = (self.stride, self.padding, self.dilation, self.groups, self.deform_groups)
            offset = torch.cat([first, second], 1)
            return mmcv.modulated_deform_conv2d(
                x, offset, mask.sigmoid(), self.weight, self.bias, *options
            )

    layer, x = randomise(Aligner(4, 6, 3, padding=1, deform_groups=2)), torch.randn(2, 4, 5, 6)
    torch.testing.assert_close(layer(x, x), mmcv.ModulatedDeformConv2dPack.forward(layer, x))
    assert not torch.allclose(layer(x, x), layer(x, x.flip(0)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_the_offset_sets_the_dtype(dtype, autocast, device):
    layer = mmcv.ModulatedDeformConv2d(4, 6, 3, padding=1).to(device)
    x, offset, mask = (torch.randn(2, n, 5, 6, device=device) for n in (4, 18, 9))
    with torch.autocast(device.type, enabled=autocast):
        output = layer(x.contiguous(memory_format=torch.channels_last), offset.to(dtype), mask)
    assert output.dtype == dtype and output.is_contiguous()
    output.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_legacy_offset_view_is_the_flat_reading():
    maps = torch.randn(2, 27, 8, 10)
    view = legacy_offset_view(maps[:, :18], (4, 5))
    assert torch.equal(view, flat_reading(maps[:, :18], (4, 5)))
    assert view.data_ptr() == maps.data_ptr()
    last = maps.contiguous(memory_format=torch.channels_last)
    assert torch.equal(legacy_offset_view(last, 3), flat_reading(maps, (3, 3)))
    assert legacy_offset_view(maps[:0], maps.shape[2:]).shape == (0, 27, 8, 10)


def test_our_own_api_refuses_oversized_offsets_and_names_the_remedy():
    x, weight, offset = torch.randn(1, 2, 8, 8), torch.randn(2, 2, 3, 3), torch.randn(1, 18, 8, 8)
    with pytest.raises(ValueError, match="deformkit.compat.legacy_offset_view"):
        deformkit.deform_conv2d(x, offset, weight, stride=2, padding=1)
    with pytest.raises(ValueError, match="offset is 8x8 but the output is 4x4"):
        mmcv.deform_conv2d(x, offset, weight, 2, 1)


@pytest.mark.parametrize("name", V2)
def test_v2_reads_oversized_offsets_flat_and_warns_once(name):
    call = make_call(size=(8, 10), stride=2, offset_groups=1, edge_gradient=False)
    maps = torch.randn(2, 27, 8, 10, requires_grad=True)
    offset, mask = maps[:, :18], maps[:, 18:]
    call.tensors |= {"offset": flat_reading(offset, (4, 5)), "mask": flat_reading(mask, (4, 5))}
    x, _, weight, bias, _ = call.tensors.values()
    with pytest.warns(UserWarning, match="legacy_offset_view") as caught:
        outputs = [V2[name](x, offset, mask, weight, bias, 2, 1, 1, 1, 1) for _ in range(2)]
    assert len(caught) == 1
    expected = call.reference()
    assert_near(outputs[0], expected["output"])
    outputs[0].backward(call.grad_output)
    gradient = maps.grad[:, :18].flatten(1)
    assert_near(gradient[:, :360], expected["offset"].flatten(1))
    assert not gradient[:, 360:].any()


def test_a_dilated_dcn_keeps_its_undilated_predictor():
    layer = dcn_v2.DCN(2, 2, 3, 1, 2, dilation=2)
    assert layer.conv_offset_mask.dilation == (1, 1)
    with pytest.warns(UserWarning, match="flat memory"):
        assert layer(torch.randn(1, 2, 6, 6)).shape == (1, 2, 6, 6)


X, OFFSET, MASK = (torch.zeros(1, channels, 5, 5) for channels in (4, 18, 9))
WEIGHT = torch.zeros(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: mmcv.DeformConv2d(4, 4, 3, bias=True), AssertionError, "bias must be False"),
        (lambda: basicsr.DeformConv(4, 4, 3, bias=True), AssertionError, "bias must be False"),
        (lambda: mmcv.DeformConv2d(4, 4, 3, groups=3), AssertionError, "divisible by groups"),
        (lambda: dcn_v2.DCN(4, 4, 3, 1, 1, 1, 3), ValueError, "divisible by deformable_groups"),
        (lambda: V1[0](X, OFFSET, WEIGHT, 1, 1, bias=True), AssertionError, "bias must be False"),
        (lambda: V1[0](X[0], OFFSET, WEIGHT, 1, 1), ValueError, "input must have 4 dimensions"),
        (lambda: V1[0](X, None, WEIGHT, 1, 1), ValueError, "offset must be a tensor"),
        (lambda: V1[0](X, OFFSET.long(), WEIGHT, 1, 1), ValueError, "offset must be float32"),
        (lambda: V1[0](X, OFFSET, WEIGHT, 1, 1, 1, 2), ValueError, "with groups=2 takes 8"),
        (lambda: V1[0](X, OFFSET, WEIGHT, 1, 1, 1, 1, 2), ValueError, "needs 36"),
        (lambda: V1[0](X, torch.zeros(1, 27, 5, 5), WEIGHT, 1, 1), ValueError, "holds the mask"),
        (lambda: V2["mmcv"](X, OFFSET, MASK, WEIGHT, None, 0, 1), ValueError, "stride must be"),
        (lambda: V2["mmcv"](X, OFFSET, MASK, WEIGHT, None, 1, 2), ValueError, "offset is 5x5"),
        (lambda: V2["mmcv"](X, OFFSET, MASK, WEIGHT, None, 1, 0, 9), ValueError, "no output"),
        (lambda: legacy_offset_view(OFFSET, (5, 6)), ValueError, "fewer pixels"),
        (lambda: legacy_offset_view(OFFSET, (1, 2, 2)), ValueError, "must have 2 values"),
        (lambda: legacy_offset_view(OFFSET, -2), ValueError, "at least 1x1"),
        (lambda: legacy_offset_view(OFFSET, 2.5), ValueError, "must be an integer"),
        (lambda: legacy_offset_view(OFFSET[0], 2), ValueError, "must have 4 dimensions"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_packs_script_trace_and_pickle():
    model = randomise(nn.Sequential(*(pack(4, 4, 3, 1, 1) for pack in PACKS)))
    x = torch.randn(2, 4, 5, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = jit.trace(model, torch.randn(1, 4, 7, 7))
    for twin in (
        jit.script(model),
        traced,
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        torch.testing.assert_close(twin(x), model(x))


def test_a_layer_with_oversized_offsets_compiles_whole():
    layer = randomise(mmcv.ModulatedDeformConv2d(2, 2, 3, stride=2, padding=1))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    arguments = [torch.randn(3, channels, 8, 10) for channels in (2, 18, 9)]
    with pytest.warns(UserWarning, match="flat memory"):
        found = compiled(*arguments)
    torch.testing.assert_close(found, layer(*arguments))
    arguments = [torch.randn(4, channels, 12, 14) for channels in (2, 18, 9)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(compiled(*arguments), layer(*arguments))
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(*arguments), layer(*arguments))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.large)])
def test_packs_export_to_onnx(dynamo, tmp_path):
    model = randomise(nn.Sequential(PACKS[0](4, 4, 3, 1, 1), PACKS[1](4, 4, 3, 2, 1))).eval()
    path, names = str(tmp_path / "model.onnx"), {0: "batch", 2: "height", 3: "width"}
    axes = {"dynamic_shapes": (names,)} if dynamo else {"dynamic_axes": {"x": names}}
    example = (torch.randn(2, 4, 9, 11),)
    torch.onnx.export(model, example, path, input_names=["x"], dynamo=dynamo, **axes)
    x = torch.randn(3, 4, 6, 16)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


@pytest.mark.filterwarnings("ignore:.*flat memory")
@pytest.mark.parametrize("dilation", [1, 2])
def test_dbnets_checkpoints_load_into_basicsrs_pack(dilation):
    def pack():
        layer = basicsr.ModulatedDeformConvPack(4, 3, 3, padding=dilation, dilation=dilation)
        return torch.nn.Sequential(randomise(layer)).double()

    # DBNet's layer has the keys and the undilated predictor of dcn_v2's.
    theirs = torch.nn.Sequential(randomise(dcn_v2.DCN(4, 3, 3, 1, dilation, dilation))).double()
    first, second, own, x = pack(), pack(), pack(), torch.randn(2, 4, 6, 7, dtype=torch.float64)
    first.load_state_dict(theirs.state_dict())
    second.load_state_dict(first.state_dict())
    for model in (first, second):
        torch.testing.assert_close(model(x), theirs(x))
    first.load_state_dict(own.state_dict())
    torch.testing.assert_close(first(x), own(x))
    assert list(first.state_dict()) == list(own.state_dict())
