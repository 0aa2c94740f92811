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
from deformkit.compat._patches.projects import basicsr, mmcv_classes
from deformkit.compat._patches.rule import Rule
from support import assert_near, jit, run_python

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

ATTENTION, EXTENSION = ["multi_scale_deform_attn"], "MultiScaleDeformableAttention"
UTILS, FUNCTION = "ultralytics.nn.modules.utils", "multi_scale_deformable_attn_pytorch"
REAL_EXTENSION = """
    def ms_deform_attn_forward(*arguments):
        if arguments[0].is_cpu and len(arguments) == 6 and not HAS_CPU_KERNEL:
            raise RuntimeError("Not implemented on the CPU")
        return "theirs"

    def other():
        return "theirs"
"""


def attention_call(tree):
    function = getattr(tree.load(UTILS, callers.plain_function(FUNCTION)), FUNCTION)
    return lambda value, *rest: function(value, LEVELS.tolist(), *rest)


@pytest.mark.parametrize("name", sorted(set(table._MODULES.values())))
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


def test_the_handle_prints_copies_and_pickles(tree):
    call, model = attention_call(tree), torch.nn.Identity()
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


def test_a_block_takes_back_its_own_threads_patches_only(tree):
    call, tensors = attention_call(tree), attention_inputs(6)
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
    assert tree.load("dcn_v2", "import _ext")._ext.mine == 1


def test_a_module_called_dcn_v2_gets_an_ext_that_it_puts_on_the_path(tree):
    tree.add("build._ext", "mine = 1")
    deformkit.patch()
    source = f"import sys; sys.path.append({str(tree.root / 'build')!r}); import _ext"
    module = tree.load("dcn_v2", source)
    assert sys.modules.pop("_ext") is module._ext
    assert module._ext.mine == 1


def test_a_bare_folder_called_ext_keeps_its_modules(tree):
    tree.add("_ext.notes", "mine = 1")
    (tree.root / "_ext" / "__init__.py").unlink()
    deformkit.patch()
    assert tree.load("dcn_v2", "from _ext.notes import mine").mine == 1


def test_an_ext_that_does_not_load_stands_in_for_its_borrower_alone(tree):
    (tree.root / "_ext.so").write_text("built for another PyTorch")
    deformkit.patch()
    with pytest.raises(NotImplementedError, match="_ext, which does not load"):
        tree.load("dcn_v2", "import _ext")._ext.other()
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
    assert tree.load("dcn_v2", source).found is None


def test_a_namesake_that_answers_to_any_name_is_no_stand_in(tree):
    tree.add("_ext", "def __getattr__(name): return ()")
    deformkit.patch()
    assert tree.load("dcn_v2", "import _ext")._ext is sys.modules["_ext"]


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


def test_a_real_extension_keeps_its_other_functions_and_its_own_arguments(tree):
    extension = tree.load(EXTENSION, REAL_EXTENSION, "HAS_CPU_KERNEL = False")
    before, (value, *rest) = dict(vars(extension)), attention_inputs(2, 3)
    with deformkit.patch():
        forward = extension.ms_deform_attn_forward
        assert extension.other is before["other"]
        assert our_operators(forward, value, LEVELS, STARTS, *rest, 64) == ATTENTION
        with pytest.raises(ValueError, match="covers 23 pixels but value has 22"):
            forward(value[:, 1:], LEVELS, STARTS, *rest, 64)
        with pytest.warns(RuntimeWarning, match="ms_deform_attn_forward takes arguments"):
            assert forward(value, LEVELS, STARTS, *rest, 64, "a fork's option") == "theirs"
    assert vars(extension) == before


@pytest.mark.filterwarnings("ignore::deformkit.FallbackWarning")
@pytest.mark.parametrize("has_kernel", [False, True])
def test_the_portable_path_replaces_no_working_kernel(has_kernel, tree, monkeypatch):
    import torchvision

    extension = tree.load(EXTENSION, REAL_EXTENSION, f"HAS_CPU_KERNEL = {has_kernel}")
    call, (value, *rest) = attention_call(tree), attention_inputs(2, 3)
    deformkit.patch()
    monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    found = our_operators(extension.ms_deform_attn_forward, value, LEVELS, STARTS, *rest, 64)
    assert found == ([] if has_kernel else ATTENTION)
    assert our_operators(call, *attention_inputs(6)) == []
    tensors = (torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2), torch.ones(1, 1, 1, 1))
    assert our_operators(torchvision.ops.deform_conv2d, *tensors) == []


@pytest.mark.filterwarnings("ignore::deformkit.FallbackWarning")
def test_a_call_by_keyword_keeps_its_working_code_too(tree, monkeypatch):
    extension = tree.load(EXTENSION, "def ms_deform_attn_forward(**keywords): return 'theirs'")
    deformkit.patch()
    monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    value, locations, weights = attention_inputs(2, 3)
    levels = {"spatial_shapes": LEVELS, "level_start_index": STARTS, "im2col_step": 64}
    tensors = {"value": value, "sampling_loc": locations, "attn_weight": weights}
    assert extension.ms_deform_attn_forward(**levels, **tensors) == "theirs"


@pytest.mark.parametrize(
    ("project", "device", "trains", "expected"),
    [
        ("detectron2", "mps", False, "theirs"),
        ("detectron2", "mps", True, "ours"),
        ("detectron2", "cpu", False, "theirs"),
        ("detectron2", "cpu", True, "ours"),
        ("detectron2", "cuda", True, "theirs"),
        ("basicsr", "cuda", True, "theirs"),
        ("basicsr", "mps", False, "ours"),
    ],
)
def test_whose_autograd_function_runs_without_our_kernels(
    project, device, trains, expected, tree, monkeypatch
):
    """detectron2 has a forward pass everywhere, and a backward pass on CUDA alone."""
    name, *functions = {
        "detectron2": ("detectron2.layers.deform_conv", "_DeformConv", "_ModulatedDeformConv"),
        "basicsr": ("basicsr.ops.dcn.deform_conv", *basicsr.CONV.applies),
    }[project]
    module = tree.load(name, callers.gpu_only_convolutions(*functions))
    deformkit.patch()
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    switch = module.deform_conv
    switch.original, switch.ours = (lambda *_: "theirs"), (lambda *_: "ours")
    elsewhere = type("Elsewhere", (torch.Tensor,), {"device": torch.device(device)})
    input, weight = torch.ones(1).as_subclass(elsewhere), torch.ones(1, requires_grad=True)
    with torch.set_grad_enabled(trains):
        assert switch(input, input, weight) == expected


def test_mmcvs_own_classes_stay_on_a_machine_with_a_device_that_we_do_not_serve(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for has_accelerator in (True, False):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda has=has_accelerator: has)
        assert mmcv_classes._lacks_kernels() == has_accelerator
    monkeypatch.setitem(library._load_failures, "cpu", "the library is gone")
    assert mmcv_classes._lacks_kernels()


@pytest.mark.parametrize("name", [UTILS, "a.ms_deform_attn_func"])
@pytest.mark.parametrize("was_patched", [False, True])
def test_a_module_that_calls_patch_is_switched_as_its_import_ends(name, was_patched, tree):
    function = FUNCTION if name == UTILS else "ms_deform_attn_core_pytorch"
    if was_patched:
        deformkit.patch()
    start = "import deformkit; deformkit.patch().undo(); deformkit.patch()"
    module = tree.load(name, start, callers.plain_function(function))
    value, *rest = attention_inputs(2, 3)
    assert our_operators(getattr(module, function), value, LEVELS, *rest) == ATTENTION
    assert type(module.__spec__) is importlib.machinery.ModuleSpec


@pytest.mark.parametrize("ending", ["", "raise KeyError"])
def test_a_module_that_another_thread_is_importing_is_switched_as_that_ends(ending, tree):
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


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (f"def {FUNCTION}(value, shapes): pass", r"has other arguments, \(value, shapes\)"),
        (callers.plain_function(FUNCTION, "value.flip(1)"), "gives other results"),
        ("def renamed(): pass", f"it has no {FUNCTION}"),
        (f"from callers import attention as {FUNCTION}", "has moved to callers"),
        (f"class {FUNCTION}: pass", "switching it failed"),
    ],
)
def test_a_changed_function_is_named_and_left_alone(source, reason, tree):
    tree.add("ultralytics.__init__", "__version__ = '9.9'")
    with (
        deformkit.patch() as patch,
        pytest.warns(RuntimeWarning, match=rf"left {UTILS} \(ultralytics 9.9\) alone: .*{reason}"),
    ):
        tree.load(UTILS, source)
        assert UTILS not in str(patch)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("im2col_step", "step", "DeformConvFunction has other arguments"),
        ("weight, stride=1", "weight, stride=2", "has another default for stride"),
        (" DeformConvFunction", " Renamed", "it has no DeformConvFunction"),
    ],
)
def test_a_changed_autograd_function_is_left_alone(old, new, reason, tree):
    source = callers.gpu_only_convolutions("DeformConvFunction", "ModulatedDeformConvFunction")
    module = tree.load("basicsr.ops.dcn.deform_conv", source.replace(old, new))
    before = module.deform_conv
    with pytest.warns(RuntimeWarning, match=reason):
        deformkit.patch()
    assert module.deform_conv is before


def test_a_subclass_of_an_autograd_function_keeps_its_own_passes(tree):
    source = callers.gpu_only_convolutions("DeformConvFunction", "ModulatedDeformConvFunction")
    deformkit.patch()

    class Doubled(tree.load("basicsr.ops.dcn.deform_conv", source).DeformConvFunction):
        forward = staticmethod(lambda ctx, input: 2 * input)

    assert Doubled.apply(torch.ones(1)) == 2


def test_an_import_leaves_pytorchs_state_alone_and_works_in_any(tree):
    deformkit.patch()
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        call = attention_call(tree)
    assert torch.equal(torch.get_rng_state(), state)
    assert our_operators(call, *attention_inputs(6)) == ATTENTION


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_compiling_takes_our_operator_and_exporting_keeps_the_projects_code(tree):
    module = tree.load("src.zoo.rtdetr.utils", callers.points_per_level())
    levels, tensors = LEVELS.tolist(), attention_inputs(7)

    def call(value, *rest):
        return module.deformable_attention_core_func_v2(value, levels, *rest, [2, 5])

    expected, graphs = results(call, *tensors), []
    deformkit.patch()
    compiled = torch.compile(call, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_same(results(compiled, *tensors), expected)
    assert "deformkit" in graphs[0].code
    assert "deformkit" not in str(jit.trace(call, tensors).graph)


def test_threads_patch_and_undo_while_others_compute(tmp_path):
    """In a process of its own, because the failure is a crash."""
    code = """
        import sys, pathlib, torch, torchvision, callers, deformkit
        from concurrent.futures import ThreadPoolExecutor

        torch.set_num_threads(1)
        sys.setswitchinterval(1e-5)
        sys.path.append(sys.argv[1])
        tree = callers.Tree(pathlib.Path(sys.argv[1]))
        layer = tree.load("src.zoo.rtdetr.utils", callers.points_per_level()).Layer("default")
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
