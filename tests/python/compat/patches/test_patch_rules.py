"""What holds for every patch: whom it leaves alone, what it says, and its handle."""

import copy
import importlib
import importlib.machinery
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import callers
import deformkit
from callers import LEVELS, STARTS, attention_inputs
from compat_support import assert_same, our_operators, results
from deformkit._runtime import cuda, library
from deformkit.compat._patches import handle, table
from deformkit.compat._patches.rule import Rule
from support import assert_near, jit, run_python

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

ATTENTION, EXTENSION = ["multi_scale_deform_attn"], "MultiScaleDeformableAttention"
UTILS, FUNCTION = "ultralytics.nn.modules.utils", "multi_scale_deformable_attn_pytorch"
# The text by which a module called dcn_v2 is known.
DCN_V2 = "KERNEL = 'dcn_v2_forward'"


@pytest.fixture
def attention_call(tree, check):
    """Imports a known function, and returns a call of it."""
    tree.add(UTILS, callers.plain_function(FUNCTION))
    check(UTILS, FUNCTION)

    def load():
        function = getattr(importlib.import_module(UTILS), FUNCTION)
        return lambda value, *rest: function(value, LEVELS.tolist(), *rest)

    return load


@pytest.mark.parametrize(
    "name", sorted({*table.EXTENSIONS.values(), *(row[0] for row in table.MODULES.values())})
)
def test_the_table_names_rules(name):
    assert isinstance(handle._load_rule(name), Rule)


def test_patch_imports_no_project_and_reaches_later_imports():
    printed = run_python("""
        import sys, deformkit

        before = set(sys.modules)
        patch = deformkit.patch()
        print(set(sys.modules) - before, patch)
        import torchvision
        print(patch)
    """)
    assert printed.startswith("set() deformkit has switched: nothing yet.")
    assert "torchvision.ops.deform_conv: deform_conv2d" in printed


def test_the_handle_prints_copies_and_pickles(attention_call):
    call, model = attention_call(), torch.nn.Identity()
    model.patch = deformkit.patch()
    assert f"{UTILS}: {FUNCTION}" in str(model.patch)
    saved = pickle.dumps(model)
    # Saved files name this path, so it must import for ever.
    assert b"deformkit.compat._patches.handle" in saved
    pickle.loads(saved).patch.undo()
    assert our_operators(call, *attention_inputs(6)) == ATTENTION
    copy.deepcopy(model).patch.undo()
    assert our_operators(call, *attention_inputs(6)) == []
    assert "not in force" in str(model.patch)


def test_a_block_takes_back_its_own_threads_patches_only(attention_call):
    call, tensors = attention_call(), attention_inputs(6)
    with deformkit.patch():
        deformkit.patch()
    assert our_operators(call, *tensors) == []
    with deformkit.patch(), ThreadPoolExecutor(1) as pool:
        pool.submit(deformkit.patch).result()
    assert our_operators(call, *tensors) == ATTENTION


@pytest.mark.parametrize(
    "name", [EXTENSION, "DCNv3", "DCNv4", "_ext", "dcn_v2", "a.ms_deform_attn"]
)
def test_a_namesake_is_left_alone(name, tree):
    with deformkit.patch() as patch:
        module = tree.load(name, "mine = 1")
        assert [member for member in vars(module) if not member.startswith("__")] == ["mine"]
        assert not hasattr(module, "anything")
        assert type(module.__loader__) is importlib.machinery.SourceFileLoader
        assert f" {name}:" not in str(patch)
    assert sys.modules[name] is module


@pytest.mark.parametrize("name", [EXTENSION, "DCNv4"])
def test_a_namesakes_own_error_comes_through(name, tree):
    with deformkit.patch(), pytest.raises(ModuleNotFoundError, match="its_dependency"):
        tree.load(name, "import its_dependency")


@pytest.mark.parametrize("name", ["DCNv3", "DCNv4"])
def test_a_bare_folder_of_an_extensions_name_keeps_its_modules(name, tree):
    tree.add(f"{name}.notes", "mine = 1")
    (tree.root / name / "__init__.py").unlink()
    deformkit.patch()
    assert tree.load("user", f"from {name} import notes").notes.mine == 1
    assert hasattr(sys.modules[name], "dcnv3_forward" if name == "DCNv3" else "FlashDeformAttn")


def test_a_module_called_dcn_v2_gets_its_own_ext(tree):
    tree.add("_ext", "mine = 1")
    deformkit.patch()
    assert tree.load("dcn_v2", DCN_V2, "import _ext")._ext.mine == 1


def test_a_module_called_dcn_v2_gets_an_ext_that_it_puts_on_the_path(tree):
    tree.add("build._ext", "mine = 1")
    deformkit.patch()
    source = f"import sys; sys.path.append({str(tree.root / 'build')!r}); import _ext"
    module = tree.load("dcn_v2", DCN_V2, source)
    assert sys.modules.pop("_ext") is module._ext
    assert module._ext.mine == 1


def test_a_bare_folder_called_ext_keeps_its_modules(tree):
    tree.add("_ext.notes", "mine = 1")
    (tree.root / "_ext" / "__init__.py").unlink()
    deformkit.patch()
    assert tree.load("dcn_v2", DCN_V2, "from _ext.notes import mine").mine == 1


def test_an_ext_that_does_not_load_stands_in_for_its_borrower_alone(tree):
    (tree.root / "_ext.so").write_text("built for another PyTorch")
    deformkit.patch()
    with pytest.raises(NotImplementedError, match="_ext, which does not load"):
        tree.load("dcn_v2", DCN_V2, "import _ext")._ext.other()
    with pytest.raises(ImportError):
        importlib.import_module("_ext")


def test_another_thread_is_not_lent_an_extension(tree):
    source = """
        import importlib.util
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(importlib.util.find_spec, "_ext").result()
    """
    deformkit.patch()
    assert tree.load("dcn_v2", DCN_V2, source).found is None


def test_a_namesake_that_answers_to_any_name_is_no_stand_in(tree):
    tree.add("_ext", "def __getattr__(name): return ()")
    deformkit.patch()
    assert tree.load("dcn_v2", DCN_V2, "import _ext")._ext is sys.modules["_ext"]


def test_an_extension_that_does_not_load_gets_a_stand_in_until_undo(tree):
    (tree.root / f"{EXTENSION}.so").write_text("built for another PyTorch")
    with deformkit.patch():
        extension = importlib.import_module(EXTENSION)
    value, *rest = attention_inputs(2, 3)
    found = extension.ms_deform_attn_forward(value, LEVELS, STARTS, *rest, 64)
    assert_near(found, callers.attention(value, LEVELS, *rest))
    with pytest.raises(
        NotImplementedError, match=f"other needs .* {EXTENSION}, which does not load"
    ):
        extension.other()
    with pytest.raises(ImportError):
        importlib.import_module(EXTENSION)


@pytest.mark.parametrize("name", [UTILS, "a.ms_deform_attn_func"])
@pytest.mark.parametrize("was_patched", [False, True])
def test_a_module_that_calls_patch_is_switched_as_its_import_ends(name, was_patched, tree, check):
    function = FUNCTION if name == UTILS else "ms_deform_attn_core_pytorch"
    tree.add(name, callers.plain_function(function))
    check(name, function)
    if was_patched:
        deformkit.patch()
    start = "import deformkit; deformkit.patch().undo(); deformkit.patch()"
    module = tree.load(name, start, callers.plain_function(function))
    value, *rest = attention_inputs(2, 3)
    assert our_operators(getattr(module, function), value, LEVELS, *rest) == ATTENTION
    assert type(module.__spec__) is importlib.machinery.ModuleSpec


@pytest.mark.parametrize("ending", ["", "raise KeyError"])
def test_a_module_that_another_thread_is_importing_is_switched_as_that_ends(
    ending, tree, attention_call
):
    gate = tree.load("gate", "")
    gate.barrier = threading.Barrier(2, timeout=60)
    start = "from gate import barrier; barrier.wait(); barrier.wait()"
    tree.add(UTILS, start, callers.plain_function(FUNCTION), ending)
    with ThreadPoolExecutor(1) as pool:
        imported = pool.submit(importlib.import_module, UTILS)
        gate.barrier.wait()
        patch = deformkit.patch()
        gate.barrier.wait()
    assert isinstance(imported.exception(), KeyError if ending else type(None))
    assert (f"{UTILS}: {FUNCTION}" in str(patch)) == (not ending)


@pytest.mark.parametrize(
    ("version", "obstacle", "mismatch", "is_served"),
    [
        ("13.0", None, None, True),
        (None, None, None, False),
        ("13.0", "the driver is too old", None, False),
        ("13.0", None, "wrong results", False),
    ],
)
def test_which_gpus_are_served(version, obstacle, mismatch, is_served, monkeypatch):
    """The version is None on ROCm."""
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "obstacle", lambda _: obstacle)
    monkeypatch.setattr(cuda, "KERNELS", {"op": SimpleNamespace(_mismatches={(): mismatch})})
    assert cuda.has_working_kernels(torch.device("cuda", 0)) == is_served
    assert not cuda.has_working_kernels(torch.device("mps"))


@pytest.fixture
def convolutions(tree, check):
    name, functions = (
        "basicsr.ops.dcn.deform_conv",
        ("DeformConvFunction", "ModulatedDeformConvFunction"),
    )
    tree.add(name, "from . import deform_conv_ext as _C", callers.convolutions(*functions))
    check(name, *functions)
    deformkit.patch()
    return importlib.import_module(name)


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize(("trains", "expected"), [(False, "theirs"), (True, "ours")])
def test_without_our_kernels_a_projects_own_forward_pass_infers(
    device, trains, expected, convolutions, monkeypatch
):
    """detectron2 has a forward pass everywhere, and a backward pass on CUDA alone."""
    monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    switch = convolutions.deform_conv
    switch.original, switch.ours = (lambda *_: "theirs"), (lambda *_: "ours")
    elsewhere = type("Elsewhere", (torch.Tensor,), {"device": torch.device(device)})
    with torch.set_grad_enabled(trains):
        assert switch(*[torch.ones(1).as_subclass(elsewhere)] * 3) == expected


def test_a_real_extension_keeps_its_other_functions_and_its_own_arguments(tree):
    kernels = callers.attention_kernels()

    def forward(*arguments):
        return "theirs" if len(arguments) == 7 else kernels["ms_deform_attn_forward"](*arguments)

    extension = tree.add_compiled(EXTENSION, ms_deform_attn_forward=forward, other=len)
    before, (value, *rest) = dict(vars(extension)), attention_inputs(2, 3)
    with deformkit.patch():
        forward = extension.ms_deform_attn_forward
        assert extension.other is before["other"]
        assert our_operators(forward, value, LEVELS, STARTS, *rest, 64) == ATTENTION
        with pytest.raises(ValueError, match="covers 23 pixels but value has 22"):
            forward(value[:, 1:], LEVELS, STARTS, *rest, 64)
        assert forward(value, LEVELS, STARTS, *rest, 64, "a fork's option") == "theirs"
    assert vars(extension) == before


@pytest.mark.filterwarnings("ignore::deformkit.FallbackWarning")
@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("has_kernel", [False, True])
def test_only_our_kernels_replace_a_working_one(
    has_kernel, is_served, tree, attention_call, monkeypatch
):
    import torchvision

    def refuse(*_):
        raise RuntimeError("Not implemented on the CPU")

    kernels = callers.attention_kernels()
    extension = tree.add_compiled(
        EXTENSION, **(kernels if has_kernel else dict.fromkeys(kernels, refuse))
    )
    call, (value, *rest) = attention_call(), attention_inputs(2, 3)
    deformkit.patch()
    if not is_served:
        monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    found = our_operators(extension.ms_deform_attn_forward, value, LEVELS, STARTS, *rest, 64)
    assert found == (ATTENTION if is_served or not has_kernel else [])
    assert bool(our_operators(call, *attention_inputs(6))) == is_served
    tensors = (torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2), torch.ones(1, 1, 1, 1))
    assert bool(our_operators(torchvision.ops.deform_conv2d, *tensors)) == is_served


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def renamed(): pass", " alone: it has none of the functions"),
        (f"from callers import attention as {FUNCTION}", " alone: it has none of the functions"),
        (f"class {FUNCTION}: pass", f".{FUNCTION} alone: it is not a version"),
        (
            f"def make(x):\n return lambda: x\n{FUNCTION} = make(1)",
            ".* not a plain Python function",
        ),
    ],
)
def test_a_module_that_has_changed_is_named_and_left_alone(source, reason, tree):
    with deformkit.patch() as patch, pytest.warns(RuntimeWarning, match=f"left {UTILS}{reason}"):
        tree.load(UTILS, source)
        assert UTILS not in str(patch)


def test_a_package_that_pytest_rewrites_is_switched(tree, attention_call, monkeypatch):
    (rewriter,) = [f for f in sys.meta_path if type(f).__name__ == "AssertionRewritingHook"]
    deformkit.patch()
    monkeypatch.setattr(sys, "meta_path", [rewriter, *sys.meta_path])
    tree.forget()
    pytest.register_assert_rewrite(UTILS)
    call = attention_call()
    assert sys.modules[UTILS].__loader__ is rewriter
    assert our_operators(call, *attention_inputs(6)) == ATTENTION


def test_a_subclass_of_an_autograd_function_keeps_its_own_passes(convolutions):
    class Doubled(convolutions.DeformConvFunction):
        forward = staticmethod(lambda ctx, input: 2 * input)

    assert Doubled.apply(torch.ones(1)) == 2


def test_an_import_leaves_pytorchs_state_alone_and_works_in_any(attention_call):
    deformkit.patch()
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        call = attention_call()
    assert torch.equal(torch.get_rng_state(), state)
    assert our_operators(call, *attention_inputs(6)) == ATTENTION


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_compiling_takes_our_operator_and_exporting_keeps_the_projects_code(tree, check):
    tree.add("src.zoo.rtdetr.utils", callers.points_per_level())
    check("src.zoo.rtdetr.utils", "deformable_attention_core_func_v2")
    module = importlib.import_module("src.zoo.rtdetr.utils")
    levels, tensors = LEVELS.tolist(), attention_inputs(7)

    def call(value, *rest):
        return module.deformable_attention_core_func_v2(value, levels, *rest, [2, 5])

    expected, graphs = results(call, *tensors), []
    deformkit.patch()
    compiled = torch.compile(call, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_same(results(compiled, *tensors), expected)
    assert "ops.deformkit." in graphs[0].code
    assert not [n for n in jit.trace(call, tensors).graph.nodes() if "deformkit" in n.kind()]


def test_threads_patch_and_undo_while_others_compute(tmp_path):
    """In a process of its own, because the failure is a crash."""
    code = """
        import sys, pathlib, torch, torchvision, callers, deformkit
        from concurrent.futures import ThreadPoolExecutor
        from deformkit.compat._patches import known
        from deformkit.compat._patches.fingerprint import Version

        torch.set_num_threads(1)
        sys.setswitchinterval(1e-5)
        sys.path.append(sys.argv[1])
        tree = callers.Tree(pathlib.Path(sys.argv[1]))
        layer = tree.load("src.zoo.rtdetr.utils", callers.points_per_level()).Layer("default")
        known.checked_versions()[Version(layer.core.func, ()).fingerprint] = "points_in_square"
        conv = torchvision.ops.DeformConv2d(2, 2, 3).double()
        image = [torch.randn(1, 2, 5, 5).double(), torch.randn(1, 18, 3, 3).double()]
        tensors = callers.attention_inputs(7)
        expected = conv(*image), layer(*tensors)

        def compute():
            assert conv(*image).allclose(expected[0]) and layer(*tensors).allclose(expected[1])
            conv(*image).sum().backward()

        def work(patch):
            for _ in range(150):
                with patch():
                    compute()
                compute()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [deformkit.patch, *[deformkit.patch_torchvision] * 2]))
        print(deformkit.patch_torchvision())
    """
    assert "deform_conv2d" in run_python(code, tmp_path)
