"""What holds for every public layer, those of compat too."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

from compat_support import randomise
from deformkit import ArgumentError, DeformAggregate2d, MultiScaleDeformAttn
from layer_cases import LAYERS, layer_inputs
from support import run_python


def name_of(kind):
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"


every_layer = pytest.mark.parametrize("kind", LAYERS, ids=name_of)


def build(kind):
    return kind(*LAYERS[kind][0])


def reset_as_fsdp_does(layer):
    for module in layer.modules():
        if [*module.parameters(recurse=False)]:
            module.to_empty(device="cpu", recurse=False)
            for parameter in module.parameters(recurse=False):
                nn.init.constant_(parameter, torch.nan)
            module.reset_parameters()
    return layer


def assert_is_fresh(layer):
    """What two fresh layers share is the same, and the rest lies within their range."""
    fresh = [build(type(layer)).state_dict() for _ in range(60)]
    for name, found in layer.state_dict().items():
        values = torch.stack([state[name] for state in fresh])
        if torch.equal(values[0], values[1]):
            assert torch.equal(found, values[0]), name
        else:
            assert 0 < found.abs().max() < 1.2 * values.abs().max(), name


@every_layer
def test_a_layer_from_the_meta_device_gets_its_usual_values(kind):
    torch.manual_seed(0)
    with torch.device("meta"):
        layer = build(kind)
    assert_is_fresh(reset_as_fsdp_does(layer))


def test_a_projection_is_drawn_as_its_layer_draws_it():
    layer = reset_as_fsdp_does(MultiScaleDeformAttn(64, device="meta"))
    assert 0.99 < layer.value_proj.weight.abs().max() / (3 / 64) ** 0.5 <= 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_resets_itself_and_not_its_original(duplicate):
    torch.manual_seed(0)
    original = randomise(build(MultiScaleDeformAttn))
    before = copy.deepcopy(original.state_dict())
    assert_is_fresh(reset_as_fsdp_does(duplicate(original)))
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)


def test_projections_are_ordinary_layers_and_are_freed_at_once():
    layer = build(MultiScaleDeformAttn)
    assert {type(part) for part in layer.children()} == {nn.Linear}
    weight = weakref.ref(layer.sampling_offsets.weight)
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.needs("fully_shard on the CPU")
def test_each_process_resets_its_own_shard():
    run_python("""
        import torch, deformkit
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        layer = deformkit.MultiScaleDeformAttn(16, device="meta")
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
        layer.sampling_offsets.reset_parameters()
        whole = deformkit.MultiScaleDeformAttn(16).sampling_offsets.bias
        assert torch.equal(layer.sampling_offsets.bias.to_local(), whole.chunk(2)[1])
    """)


@pytest.mark.parametrize("kind", [DeformAggregate2d, MultiScaleDeformAttn])
def test_device_and_dtype(kind):
    layer = kind(*LAYERS[kind][0], device="meta", dtype=torch.float16)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.float16)}
    layer = kind(*LAYERS[kind][0], dtype=torch.float64)
    inputs = [t.double() if t.is_floating_point() else t for t in layer_inputs(LAYERS[kind][1])]
    assert layer(*inputs).dtype == torch.float64


@every_layer
@pytest.mark.parametrize("spoil", [torch.Tensor.tolist, lambda _: None, torch.Tensor.long])
def test_a_bad_input_is_named(kind, spoil):
    layer, (first, *others) = build(kind), layer_inputs(LAYERS[kind][1])
    name = next(iter(inspect.signature(layer.forward).parameters))
    with pytest.raises(ArgumentError, match=f": ({name}|input) (must|is)"):
        layer(spoil(first), *others)


@pytest.mark.parametrize("kind", [k for k in LAYERS if [*build(k).children()]], ids=name_of)
def test_a_layer_with_a_predictor_names_an_input_of_another_dtype(kind):
    layer, (first, *others) = build(kind), layer_inputs(LAYERS[kind][1])
    name = next(iter(inspect.signature(layer.forward).parameters))
    with pytest.raises(ArgumentError, match=f": {name} is float64 but must be float32"):
        layer(first.double(), *others)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(first.bfloat16(), *others).isfinite().all()
