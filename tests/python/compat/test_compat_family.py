"""compat.dcnv3, compat.dcnv4 and mmcv's attention, against their definitions in grid_sample."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import deformkit
from compat_support import assert_same, randomise, results
from deformkit.compat.dcnv3 import DCNv3, DCNv3Function
from deformkit.compat.dcnv4 import DCNv4, DCNv4Function, FlashDeformAttn, FlashDeformAttnFunction
from deformkit.compat.mmcv import MultiScaleDeformableAttention, MultiScaleDeformableAttnFunction
from support import jit


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def sample(image, x, y):
    """Samples (batch, height, width, channels) at (batch, rows, columns) positions, in pixels."""
    grid = torch.stack([(2 * x + 1) / image.shape[2], (2 * y + 1) / image.shape[1]], 3) - 1
    return F.grid_sample(image.movedim(3, 1), grid, align_corners=False).movedim(1, 3)


def aggregate(
    input, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, group, _, scale, step, no_center
):
    taps = [(i, j) for j in range(kw) for i in range(kh)]
    if no_center:
        taps.remove((kh // 2, kw // 2))
    cy, cx = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    rows, columns = torch.arange(offset.shape[1])[:, None], torch.arange(offset.shape[2])
    sums = [0] * group
    for t, (g, (i, j)) in enumerate(itertools.product(range(group), taps)):
        x = columns * sw - pw + cx + scale * (j * dw - cx + offset[..., 2 * t])
        y = rows * sh - ph + cy + scale * (i * dh - cy + offset[..., 2 * t + 1])
        sums[g] = sums[g] + mask[..., t, None] * sample(input.chunk(group, 3)[g], x, y)
    return torch.cat(sums, 3)


def unpack(packed, group, taps):
    starts = range(0, 3 * group * taps, 3 * taps)
    offset = torch.cat([packed[..., at : at + 2 * taps] for at in starts], 3)
    return offset, torch.cat([packed[..., at + 2 * taps : at + 3 * taps] for at in starts], 3)


def gate(layer, aggregated, value, features):
    if not layer.center_feature_scale:
        return aggregated
    share = features @ layer.center_feature_scale_proj_weight.T
    share = (share + layer.center_feature_scale_proj_bias).sigmoid()
    share = share[..., torch.arange(layer.channels) // layer.group_channels]
    return (1 - share) * aggregated + share * value


@pytest.mark.parametrize("no_center", [0, 1])
def test_functions(no_center):
    options, taps = (3, 5, 2, 1, 1, 3, 2, 1, 2, 3, 1.5, 2, no_center), 15 - no_center
    input, packed = draw(3, 7, 6, 6), draw(3, 3, 8, -(-6 * taps // 8) * 8)

    def through(function):
        return results(lambda x, p: function(x, *unpack(p, 2, taps), *options), input, packed)

    expected = through(aggregate)
    assert_same(through(DCNv3Function.apply), expected)
    assert_same(results(lambda x, p: DCNv4Function.apply(x, p, *options), input, packed), expected)


def test_dcnv4_reads_the_packed_tensor_in_place():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "deformkit":
                self.addresses = [tensor.data_ptr() for tensor in args[1:3]]
            return func(*args, **(kwargs or {}))

    packed = torch.randn(2, 4, 5, 56)
    with Spy() as spy:
        DCNv4Function.apply(torch.randn(2, 4, 5, 4), packed, 3, 3, *[1] * 6, 2, 2, 1.0, 256, 0)
    assert spy.addresses == [packed.data_ptr(), packed[..., 18:].data_ptr()]


def test_samples_at_minus_one_have_no_offset_gradient():
    tensors = (draw(1, 1, 1, 2), torch.zeros(1, 1, 1, 18).double(), draw(1, 1, 1, 9))
    found = results(lambda *t: DCNv3Function.apply(*t, 3, 3, *[1] * 6, 1, 2, 1.0, 256), *tensors)
    assert found["argument 1"].flatten().nonzero().flatten().tolist() == [8, 9]
    assert results(deformkit.deform_aggregate2d, *tensors, kernel_size=3, padding=1)["argument 1"][
        ..., 2
    ].any()

    value, shapes, starts = draw(1, 4, 1, 2), torch.tensor([[2, 2]]), torch.tensor([0])
    locations = torch.tensor([-0.25, 0.5]).double().view(1, 1, 1, 1, 1, 2)
    arguments = (value, shapes, starts, locations, draw(1, 1, 1, 1, 1))
    assert not results(MultiScaleDeformableAttnFunction.apply, *arguments)["argument 3"].any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_layer": "BN", "act_layer": "SiLU", "dw_kernel_size": 5, "use_dcn_v4_op": True},
        {"center_feature_scale": True, "remove_center": True, "offset_scale": 2.0},
    ],
)
def test_dcnv3_layer(options):
    layer = randomise(DCNv3(6, group=2, **options)).double()

    def definition(x):
        conv, norm, _ = layer.dw_conv
        features = conv(x.movedim(3, 1))
        if "norm_layer" in options:
            features = F.silu(norm[0](features)).movedim(1, 3)
        else:
            features = F.gelu(F.layer_norm(features.movedim(1, 3), [6], *norm.parameters(), 1e-6))
        value = layer.input_proj(x)
        mask = torch.cat([part.softmax(3) for part in layer.mask(features).chunk(2, 3)], 3)
        tail = (3, 3, *[1] * 6, 2, 3, layer.offset_scale, 256, layer.remove_center)
        aggregated = aggregate(value, layer.offset(features), mask, *tail)
        return layer.output_proj(gate(layer, aggregated, value, features))

    x = draw(2, 4, 5, 6)
    assert_same(results(lambda x: layer(x), x), results(definition, x))


@pytest.mark.parametrize(
    "options",
    [
        {"unknown": 1},
        {"without_pointwise": True, "dw_kernel_size": 3},
        {"center_feature_scale": True, "remove_center": True, "output_bias": False},
    ],
)
def test_dcnv4_layer(options):
    layer = randomise(DCNv4(6, group=2, **options)).double()

    def definition(x):
        image = x.view(2, 4, 5, 6)
        features = value = image
        if "without_pointwise" in options:
            features = layer.offset_mask_dw(image.movedim(3, 1)).movedim(1, 3)
        else:
            value = layer.value_proj(image)
        maps = unpack(layer.offset_mask(features), 2, 9 - layer.remove_center)
        aggregated = aggregate(value, *maps, 3, 3, *[1] * 6, 2, 3, 1.0, 256, layer.remove_center)
        output = gate(layer, aggregated, value, aggregated).reshape(x.shape)
        return getattr(layer, "output_proj", torch.clone)(output)

    x = draw(2, 20, 6)
    assert_same(results(lambda x: layer(x, (4, 5)), x), results(definition, x))
    assert torch.equal(layer(x[:, :16]), layer(x[:, :16], (4, 4)))


GATE = {"center_feature_scale_proj_weight": (2, 8), "center_feature_scale_proj_bias": (2,)}


@pytest.mark.parametrize(
    ("layer", "weights", "zeroed"),
    [
        (
            lambda: DCNv3(8, group=2, center_feature_scale=True),
            {"dw_conv.0": (8, 1, 3, 3), "dw_conv.1.1": (8,), "input_proj": (8, 8)},
            {"offset": (36, 8), "mask": (18, 8)},
        ),
        (
            lambda: DCNv4(8, group=2, center_feature_scale=True, dw_kernel_size=5),
            {"offset_mask_dw": (8, 1, 5, 5), "value_proj": (8, 8)},
            {"offset_mask": (56, 8)},
        ),
    ],
)
def test_checkpoint_keys_and_initialisation(layer, weights, zeroed):
    state, expected = layer().state_dict(), dict(GATE)
    for name, shape in {**weights, **zeroed, "output_proj": (8, 8)}.items():
        expected |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    assert {name: tensor.shape for name, tensor in state.items()} == expected
    for name in (*GATE, "output_proj.bias", *(f"{name}.weight" for name in zeroed)):
        assert not state[name].any()
    assert 0.5 < state["output_proj.weight"].abs().max() <= (6 / 16) ** 0.5


LEVELS = {
    "spatial_shapes": torch.tensor([[3, 4], [2, 1]]),
    "level_start_index": torch.tensor([0, 12]),
}


@pytest.mark.parametrize("coordinates", [2, 4])
def test_attention_layer(coordinates):
    layer = randomise(MultiScaleDeformableAttention(6, 2, 2, 3, dropout=0)).double()
    references = torch.rand(2, 5, 2, coordinates, dtype=torch.float64)

    def definition(query, value):
        offsets = layer.sampling_offsets(query).view(5, 2, 2, 2, 3, 2).transpose(0, 1)
        weights = layer.attention_weights(query).view(5, 2, 2, 6).softmax(3).transpose(0, 1)
        maps, sums = layer.value_proj(value).transpose(0, 1).split([12, 2], 1), [0, 0]
        for head, (level, (height, width)) in itertools.product(
            (0, 1), enumerate([(3, 4), (2, 1)])
        ):
            size, box = torch.tensor([width, height]), references[:, :, level, None]
            pixels_per_unit = 1 if coordinates == 2 else box[..., 2:] * size / 6
            position = box[..., :2] * size + offsets[:, :, head, level] * pixels_per_unit - 0.5
            image = maps[level].chunk(2, 2)[head].unflatten(1, (height, width))
            share = weights[:, :, head, 3 * level : 3 * level + 3, None]
            sums[head] = sums[head] + (share * sample(image, *position.unbind(3))).sum(2)
        return query + layer.output_proj(torch.cat(sums, 2)).transpose(0, 1)

    def call(query, value):
        return layer(query, value=value, reference_points=references, **LEVELS)

    tensors = (draw(5, 2, 6), draw(14, 2, 6))
    expected = results(definition, *tensors)
    assert_same(results(call, *tensors), expected)
    assert_same(results(torch.compile(call, fullgraph=True, backend="eager"), *tensors), expected)

    def with_lists(query, value):
        levels = {name: tensor.tolist() for name, tensor in LEVELS.items()}
        return layer(query, value=value, reference_points=references, **levels)

    flash = FlashDeformAttn(6, 2, 2, 3).double()
    flash.load_state_dict(layer.state_dict())

    def through_flash(query, value):
        update = flash(query.transpose(0, 1), references, value.transpose(0, 1), *LEVELS.values())
        return query + update.transpose(0, 1)

    assert_same(results(with_lists, *tensors), expected)
    assert_same(results(through_flash, *tensors), expected)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(("layer_type", "shape"), [(DCNv3, (2, 4, 4, 8)), (DCNv4, (2, 16, 8))])
def test_layers_compile_trace_and_autocast(layer_type, shape):
    layer, x = randomise(layer_type(8, group=2, center_feature_scale=True)), torch.randn(shape)
    expected = layer(x)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)
    torch.testing.assert_close(jit.trace(layer, x)(x), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x), expected.bfloat16(), atol=0.03, rtol=0.03)
    assert layer(x[:0]).shape == (0, *shape[1:])


X, TAIL = torch.zeros(1, 3, 3, 4), (3, 3, 1, 1, 1, 1, 1, 1)


def attend(references, **changes):
    layer = MultiScaleDeformableAttention(4, 2, 2)
    return layer(torch.zeros(14, 1, 4), reference_points=references, **(LEVELS | changes))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: DCNv3(6, group=4), "channels must be divisible by group"),
        (lambda: DCNv4(8, kernel_size=2, remove_center=True), "odd kernel_size"),
        (lambda: DCNv3(8, norm_layer="GN"), "norm_layer must be"),
        (lambda: DCNv3(8, act_layer="ELU"), "act_layer must be"),
        (lambda: DCNv3(8)(torch.zeros(1, 8, 3, 3)), "channels come last"),
        (lambda: DCNv4(8)(torch.zeros(1, 6, 8)), "6 pixels, which is not 2x2"),
        (lambda: DCNv3(4, stride=2)(X), "be 2x2 .*stride 2.* at 3x3.*deformkit.DeformAggregate2d"),
        (lambda: DCNv4(4, stride=2)(X.flatten(1, 2)), "stride=1 .*deformkit.DeformAggregate2d"),
        (lambda: DCNv4(4, pad=0)(X.flatten(1, 2)), "padding 0.* a pad that keeps the size"),
        (lambda: DCNv3Function.apply(X, X, X, *TAIL, 2, 3, 1.0, 256), "2 groups of 3 are 6"),
        (lambda: DCNv4Function.apply(X, X, *TAIL, 2, 2, 1.0, 256, 0), "need 54, or 56"),
        (lambda: MultiScaleDeformableAttention(10, 4), "divisible by num_heads"),
        (lambda: FlashDeformAttn(10, 4, 4), "divisible by n_heads"),
        (lambda: FlashDeformAttnFunction.apply(X, *LEVELS.values(), X, 64), "K=8 points need 48"),
        (lambda: attend(None), "reference_points and spatial_shapes"),
        (lambda: attend(torch.zeros(1, 14, 2, 3)), "reference_points must be"),
        (lambda: attend(torch.zeros(1, 14, 2, 2), level_start_index=X[0, 0, 0]), r"at \[0, 12\]"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


def test_levels_that_do_not_follow_one_another_are_refused(device):
    value, locations = torch.zeros(1, 5, 1, 2), torch.zeros(1, 1, 1, 5, 1, 2)
    levels = (torch.ones(5, 2, dtype=torch.int64), torch.arange(5).flip(0))
    tensors = [tensor.to(device) for tensor in (value, *levels, locations, locations[..., 0])]
    for _ in range(2):
        with pytest.raises(deformkit.ArgumentError, match=r"is \[4, 3, 2, 1, 0\]"):
            deformkit.compat.mmcv.MultiScaleDeformableAttnFunction.apply(*tensors)
