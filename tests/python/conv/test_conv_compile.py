"""torch.compile, torch.export, TorchScript and the checks on registered operators."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from conv_cases import (
    FUNCTIONS,
    RANKS,
    assert_same_results,
    layer_input,
    make_call,
    packed_layer,
    small_call,
)
from deformkit import DeformConv2d
from emulated_gpu import needs_a_real_gpu
from support import assert_near, jit, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.needs("torch.library.opcheck")
def test_opcheck(device, rank):
    call = small_call(rank, device, bias=rank != 1, mask=rank != 3)
    torch.library.opcheck(call.op, (*call.leaves(), *call.op_arguments[5:]))
    torch.library.opcheck(call.backward_op, (call.grad_output, *call.op_arguments, [True] * 5))


@pytest.mark.parametrize("rank", RANKS)
def test_one_compiled_graph_serves_every_size(device, rank):
    layer, counter = packed_layer(rank, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for batch, grow in ((3, 1), (2, 4), (7, 0)):
        assert_same_results(compiled, layer, layer_input(rank, device, batch, grow))
    assert counter.frame_count == 1


@needs_a_real_gpu("driver")
def test_inductor_runs_the_fused_operators_on_channels_last(device):
    call = make_call(device)
    call.tensors["input"] = call.tensors["input"].to(memory_format=torch.channels_last)
    call.grad_output = call.grad_output.to(memory_format=torch.channels_last)
    call.check(call.run(function=torch.compile(call.function, fullgraph=True)))


@pytest.mark.large
@pytest.mark.parametrize("rank", RANKS)
@needs_a_real_gpu("driver")
def test_inductor_compiles_a_packed_layer(device, rank):
    layer = packed_layer(rank, device).double()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for grow in (1, 4):
        assert_same_results(compiled, layer, layer_input(rank, device, grow=grow).double())


def test_compile_with_same_padding_and_autocast(device):
    layer, input = packed_layer(2, device, stride=1, padding="same"), layer_input(2, device)
    with torch.autocast(device.type, torch.bfloat16):
        found = torch.compile(layer, backend="aot_eager", fullgraph=True)(input)
        assert found.dtype == torch.bfloat16
        assert_near(found, layer(input))


def test_a_compiled_call_reports_bad_sizes(device):
    call = make_call(device)
    compiled = torch.compile(call.function, backend="aot_eager", fullgraph=True, dynamic=True)
    input, offset, *others = call.tensors.values()
    with pytest.raises(RuntimeError, match="offset is 5x7 but the output is 6x7"):
        compiled(input, offset[:, :, 1:], *others)


def export(layer, input, strict=False):
    # PyTorch 2.10 cannot export a conv1d, here the predictor, for a length without a bound.
    axes = {
        axis: torch.export.Dim(f"axis{axis}", min=4, max=4096) for axis in range(2, input.dim())
    }
    shapes = [{0: torch.export.Dim("batch"), **axes}]
    return torch.export.export(layer, (input,), dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize(("rank", "strict"), [(1, False), (2, False), (2, True), (3, False)])
@pytest.mark.needs("torch.export with dynamic sizes")
def test_export_keeps_the_operator_and_its_dynamic_sizes(device, rank, strict):
    layer = packed_layer(rank, device)
    program = export(layer, layer_input(rank, device), strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert targets.count(f"deformkit.deform_conv{rank}d.default") == 1
    assert_same_results(program.module(), layer, layer_input(rank, device, batch=2, grow=3))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("geometry", [{}, {"stride": 1, "padding": "same", "modulated": False}])
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_scripted_and_traced_layers(device, rank, geometry):
    layer = packed_layer(rank, device, **geometry)
    for converted in (jit.script(layer), jit.trace(layer, layer_input(rank, device))):
        assert_same_results(converted, layer, layer_input(rank, device, batch=2, grow=3))


@pytest.mark.parametrize("rank", RANKS)
def test_scripted_function_takes_every_form_of_option(device, rank):
    call, scripted = make_call(device, size=(4,) * rank), jit.script(FUNCTIONS[rank])
    input, offset, weight, bias, mask = call.tensors.values()
    for one, padding in ((1, "same"), ((1,) * rank, [1] * rank), ([1] * rank, 1)):
        call.check({"output": scripted(input, offset, weight, bias, one, padding, one, mask)})
    with pytest.raises(torch.jit.Error, match=f"stride must have {rank} values"):
        scripted(input, offset, weight, stride=[1] * 4)


@pytest.mark.needs("torch.export with dynamic sizes")
def test_saved_programs_need_only_the_import_in_a_new_process(device, tmp_path):
    layers = {rank: packed_layer(rank, device) for rank in RANKS}
    for rank, layer in layers.items():
        input = layer_input(rank, device)
        torch.export.save(export(layer, input), tmp_path / f"exported{rank}.pt2")
        jit.save(jit.script(layer), tmp_path / f"scripted{rank}.pt")
        jit.save(jit.trace(layer, input), tmp_path / f"traced{rank}.pt")
        other = layer_input(rank, device, batch=2, grow=2)
        torch.save((other, layer(other)), tmp_path / f"data{rank}.pt")
    code = """
        import sys, torch, deformkit
        from support import assert_near, jit

        torch.backends.cudnn.allow_tf32 = False  # As in the process that saved the results.
        for rank in (1, 2, 3):
            path = lambda name: f"{sys.argv[1]}/{name}{rank}.pt"
            input, expected = torch.load(path("data"))
            exported = torch.export.load(path("exported") + "2").module()
            for model in (exported, jit.load(path("scripted")), jit.load(path("traced"))):
                assert_near(model(input), expected)
    """
    run_python(code, tmp_path)


def test_a_scripted_layer_takes_a_mask_or_none(device):
    layer = DeformConv2d(4, 6, 3, padding=1, device=device)
    input, offset, _, _, mask = make_call(device).tensors.values()
    scripted = jit.script(layer)
    assert torch.equal(scripted(input, offset), layer(input, offset))
    assert torch.equal(scripted(input, offset, mask), layer(input, offset, mask))
