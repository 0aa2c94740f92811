"""patch_torchvision, and our own layer, against torchvision's kernels."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torchvision.ops import deform_conv2d as imported_before_the_patch

import deformkit
from compat_support import assert_same, our_operators, randomise, results
from conv_cases import small_call
from deformkit._runtime.internals import has_kernel
from deformkit.compat._patches.projects.torchvision import _extension
from support import assert_near, jit, run_python


class Block(nn.Module):
    def __init__(self, modulated=True, layer_type=torchvision.ops.DeformConv2d):
        super().__init__()
        self.modulated = modulated
        self.predictor = nn.Conv2d(4, 54, 3, (1, 2), 1)
        self.conv = layer_type(4, 6, 3, (1, 2), 1, groups=2, bias=modulated)

    def forward(self, x):
        first, second, mask = self.predictor(x).chunk(3, 1)
        offset = torch.cat([first, second], 1)
        return self.conv(x, offset, mask.sigmoid() if self.modulated else None)


@pytest.fixture
def patched():
    with deformkit.patch_torchvision():
        yield


def is_patched():
    return our_operators(Block(), torch.randn(1, 4, 3, 3)) == ["deform_conv2d"]


def through_torchvision(call):
    options = (call.stride, call.padding, call.dilation)
    return lambda x, offset, w, b, mask: imported_before_the_patch(x, offset, w, b, *options, mask)


@pytest.mark.filterwarnings("error")
def test_the_handle():
    assert not is_patched()
    first, second = deformkit.patch_torchvision(), deformkit.patch_torchvision()
    with deformkit.patch_torchvision():
        assert is_patched()
    assert is_patched()
    second.undo()
    assert not is_patched()
    with pytest.raises(KeyError), deformkit.patch_torchvision():
        first.undo()
        assert is_patched()
        raise KeyError
    assert not is_patched()


def test_a_missing_library_is_named(monkeypatch):
    with monkeypatch.context() as context:
        context.setitem(sys.modules, "torchvision", None)
        with pytest.raises(ImportError, match="pip install torchvision"):
            deformkit.patch_torchvision()
    with deformkit.patch_torchvision():
        assert is_patched()


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_earlier_import_is_switched(dtype, optional, device, patched):
    call = small_call(2, device, dtype, bias=optional, mask=optional)
    function = through_torchvision(call)
    call.check(call.run(function=function))
    names = our_operators(lambda: call.run(function=function))
    assert names == ["deform_conv2d", "deform_conv2d_backward"]
    with torch.inference_mode():
        output = function(*[None if t is None else t.clone() for t in call.tensors.values()])
    assert_near(output, call.reference()["output"])


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("zero_offsets", [False, True])
def test_results_and_checkpoints_equal_torchvisions(modulated, zero_offsets, device):
    theirs, ours = Block(modulated), Block(modulated, deformkit.DeformConv2d)
    randomise(theirs.predictor, 0 if zero_offsets else 0.2)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 4, 5, 7, dtype=torch.float64, device=device)
    expected = results(theirs.to(x), x)
    assert_same(results(ours.to(x), x), expected)
    with deformkit.patch_torchvision():
        assert_same(results(theirs, x), expected)


def test_after_undo_torchvisions_own_kernels_give_every_gradient():
    deformkit.patch_torchvision().undo()
    call = small_call(2, dtype=torch.float64)
    function = through_torchvision(call)
    call.check(call.run(function=function))
    assert our_operators(lambda: call.run(function=function)) == []


def test_a_kernel_that_overhangs_by_less_than_the_stride():
    shapes = [(1, 2, 2, 5), (1, 18, 1, 2), (3, 2, 3, 3)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    expected = results(imported_before_the_patch, *tensors, stride=2)
    with deformkit.patch_torchvision():
        assert_same(results(imported_before_the_patch, *tensors, stride=2), expected)


@pytest.mark.parametrize("optional", [False, True])
def test_a_graph_from_before_the_patch_gets_our_backward(optional):
    call = small_call(2, bias=optional, mask=optional)
    leaves = call.leaves()
    output = through_torchvision(call)(*leaves)
    with deformkit.patch_torchvision(), torch.profiler.profile() as profile:
        output.backward(call.grad_output)
    assert "deformkit::deform_conv2d_backward" in {event.name for event in profile.events()}
    named = zip(call.tensors, leaves, strict=True)
    call.check({name: leaf.grad for name, leaf in named if leaf is not None})


def test_the_output_is_contiguous(patched):
    x = torch.randn(2, 4, 5, 7).contiguous(memory_format=torch.channels_last)
    assert Block()(x).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_inputs_dtype(dtype, device, patched):
    call = small_call(2, device, offset_dtype=torch.bfloat16)
    call.tensors["input"] = call.tensors["input"].to(dtype)
    with torch.autocast(device.type, torch.bfloat16):
        output = through_torchvision(call)(*call.tensors.values())
    assert output.dtype == dtype
    assert_near(output, call.reference()["output"])


@pytest.mark.parametrize(
    ("offset_channels", "mask_channels", "text"),
    [
        (17, 9, "the shape of the offset"),
        (19, 9, "the shape of the offset"),
        (18, 8, r"mask.shape"),
    ],
)
def test_error_phrases(offset_channels, mask_channels, text, patched):
    x, offset, mask = (torch.zeros(1, n, 3, 3) for n in (2, offset_channels, mask_channels))
    with pytest.raises(RuntimeError, match=text) as caught:
        imported_before_the_patch(x, offset, torch.zeros(2, 2, 3, 3), padding=1, mask=mask)
    assert mask_channels == 9 or "mask.shape[1] is not valid" in str(caught.value)


def test_higher_derivatives_and_vmap(patched):
    def penalty(model, x):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradient

    theirs, ours = Block().double(), Block(layer_type=deformkit.DeformConv2d).double()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, 4, 5, dtype=torch.float64)
    assert_same(*(results(lambda x, m=model: penalty(m, x), x) for model in (theirs, ours)))
    torch.testing.assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (theirs, ours)))
    calls = 1 if torch.__version__ >= "2.9" else len(x)  # PyTorch's own loop.
    assert our_operators(torch.vmap(theirs), x[:, None]) == ["deform_conv2d"] * calls
    torch.testing.assert_close(torch.vmap(theirs)(x[:, None])[:, 0], ours(x))


@pytest.mark.parametrize("convert", [lambda model, _: jit.script(model), jit.trace])
def test_torchscript_from_before_and_during_the_patch(convert):
    model, x = Block().double(), torch.randn(2, 4, 5, 7, dtype=torch.float64)
    expected, earlier, saved = results(model, x), convert(model, x), io.BytesIO()
    with deformkit.patch_torchvision():
        jit.save(convert(model, x), saved)
        later = jit.load(io.BytesIO(saved.getvalue()))
        for program in (earlier, later):
            assert our_operators(program, x) == ["deform_conv2d"]
            assert_same(results(program, x), expected)
    assert our_operators(later, x) == []


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
def test_compile(compiler):
    model = Block().double()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 4, 5, 7), (3, 4, 8, 11))]
    expected = [results(model, x) for x in inputs]
    with deformkit.patch_torchvision():
        assert_same(results(compiled, inputs[0]), expected[0])
        with (
            torch._dynamo.config.patch(error_on_recompile=True),
            torch.profiler.profile() as profile,
        ):
            assert_same(results(compiled, inputs[1]), expected[1])
    assert "deformkit::deform_conv2d_backward" in {event.name for event in profile.events()}
    torch.compiler.reset()


@pytest.mark.needs("torch.compile's cache of whole graphs")
def test_every_thread_keeps_the_compilers_caches_apart():
    def tags():
        before = torch.compiler.config.cache_key_tag
        with torch.compiler.config.patch(cache_key_tag="mine"):
            return {before, torch.compiler.config.cache_key_tag}

    with deformkit.patch_torchvision(), ThreadPoolExecutor(1) as pool:
        patched = pool.submit(tags).result()
    assert len({"", "mine", *patched, *tags()}) == 6


def test_after_undo_torchvision_behaves_as_if_it_had_never_been_patched():
    deformkit.patch_torchvision().undo()
    model, x = Block(), torch.randn(2, 1, 4, 5, 7)
    assert our_operators(torch.vmap(model), x) == []
    torch.testing.assert_close(torch.vmap(model)(x)[:, 0], model(x[:, 0]))
    # An old torchvision has no shape rule, and so breaks the graph.
    is_whole = has_kernel("torchvision::deform_conv2d", "Meta")
    compiled = torch.compile(model, fullgraph=is_whole, backend="aot_eager")
    torch.testing.assert_close(results(compiled, x[0]), results(model, x[0]))
    with torch.autocast("cpu"):
        assert our_operators(model.conv, x[0], torch.zeros(1, 18, 5, 4)) == []
    torch.compiler.reset()


@pytest.mark.large
def test_the_compilers_cache_serves_a_process_without_deformkit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = """
        import sys, torch, torchvision
        from concurrent.futures import ThreadPoolExecutor
        if sys.argv[1] == "patched":
            import deformkit
            deformkit.patch_torchvision()
        layer = torch.compile(torchvision.ops.DeformConv2d(2, 2, 1, bias=False), fullgraph=True)
        tensors = (torch.ones(1, 2, 3, 3), torch.zeros(1, 2, 3, 3))
        ThreadPoolExecutor().submit(lambda: layer(*tensors).sum().backward()).result()
        print(layer.weight.grad.sum().item())
    """
    assert [run_python(code, mode).strip() for mode in ("patched", "plain")] == ["36.0"] * 2


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("error:deformkit left torchvision alone")
def test_onnx_export(dynamo, tmp_path):
    _extension.cache_clear()  # So the kernels are first compared during the export.
    model = nn.Sequential(Block(), nn.Conv2d(6, 4, 1), Block(modulated=False)).eval()
    path, names = str(tmp_path / "model.onnx"), {0: "batch", 2: "height", 3: "width"}
    axes = {"dynamic_shapes": (names,)} if dynamo else {"dynamic_axes": {"x": names}}
    with deformkit.patch_torchvision():
        example = (torch.randn(2, 4, 9, 11),)
        torch.onnx.export(model, example, path, input_names=["x"], dynamo=dynamo, **axes)
    assert [node.op_type for node in onnx.load(path).graph.node].count("DeformConv") == 2
    x = torch.randn(3, 4, 6, 16)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_deformable_detr_finds_the_name_that_it_takes_from_an_old_torchvision():
    with deformkit.patch():
        from torchvision.ops.misc import _NewEmptyTensorOp

        masks = torch.zeros(0, 1, 4, 6, requires_grad=True)
        resized = _NewEmptyTensorOp.apply(masks, [0, 1, 8, 12])
        resized.sum().backward()
    assert (resized.shape, masks.grad.shape) == ((0, 1, 8, 12), masks.shape)
    assert not hasattr(torchvision.ops.misc, "_NewEmptyTensorOp")
