"""A switch never changes a result: each fork here computes the same with the patch and without."""

import contextlib
import importlib
import sys
import warnings

import pytest
import torch

import callers
import deformkit
from callers import LEVELS, STARTS, attention_inputs
from compat_support import assert_same, our_operators, results
from deformkit.compat._patches.stand_ins import is_stand_in
from support import run_python

ATTENTION, EXTENSION = ["multi_scale_deform_attn"], "MultiScaleDeformableAttention"
MODULE, PLAIN = "ops.ms_deform_attn_func", "ms_deform_attn_core_pytorch"
FUNCTION, MSDA = "MSDeformAttnFunction", f"import {EXTENSION} as MSDA"
EDITS = {
    "detaches": "locations = locations.detach()",
    "scales a gradient": "locations = 2 * locations - locations.detach()",
    "keeps the top weights": "weights = weights * (weights >= weights.topk(2).values[..., 1:])",
    "drops out in training": "weights = weights.mul(1) if not weights.requires_grad else "
    "__import__('torch').dropout(weights, 0.5, True)",
    "reads a flag": "weights = -weights if globals().get('FLAG') else weights",
    "depends on a size": "weights = -weights if value.shape[1] == 23 else weights",
}


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield
    (message,) = [str(warning.message) for warning in found if "deformkit" in str(warning.message)]
    assert text in message


def outcome(function, levels=(LEVELS,), rest=()):
    torch.manual_seed(0)
    return results(lambda v, *t: function(v, *levels, *t, *rest), *attention_inputs(2, 3))


def operators(function, levels=(LEVELS,), rest=()):
    value, *tensors = attention_inputs(2, 3)
    return our_operators(function, value, *levels, *tensors, *rest)


THROUGH_APPLY = {"levels": (LEVELS, STARTS), "rest": (64,)}


def run_flagged(name, function=PLAIN):
    module = importlib.import_module(name)
    module.FLAG = True
    return outcome(getattr(module, function))


@pytest.mark.parametrize("is_imported_first", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_plain_function_keeps_its_code(edit, is_imported_first, tree, check):
    tree.add(MODULE, callers.plain_function(PLAIN))
    check(MODULE, PLAIN)
    tree.add(MODULE, callers.plain_function(PLAIN, edit=EDITS[edit]))
    expected = run_flagged(MODULE)
    if not is_imported_first:
        tree.forget()
    with one_warning(f'patch(trusted=["{MODULE}.{PLAIN}"])'):
        deformkit.patch()
        assert_same(run_flagged(MODULE), expected)
        deformkit.patch()


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("target", [f"{MODULE}.callers", "callers.attention", "torch.grid_sampler"])
def test_what_a_known_function_calls_may_be_replaced(target, is_early, tree, check, monkeypatch):
    tree.add(MODULE, callers.plain_function(PLAIN))
    check(MODULE, PLAIN)
    function, attend, sample = (
        getattr(importlib.import_module(MODULE), PLAIN),
        callers.attention,
        torch.grid_sampler,
    )
    new = {
        f"{MODULE}.callers": type("Own", (), {"attention": lambda *t: -attend(*t)}),
        "callers.attention": lambda *t: -attend(*t),
        "torch.grid_sampler": lambda *t: -sample(*t),
    }[target]
    expected = outcome(lambda *t: -function(*t))
    with one_warning(f"left {MODULE}.{PLAIN} alone"):
        if not is_early:
            deformkit.patch()
            assert operators(function) == ATTENTION
        monkeypatch.setattr(target, new)
        deformkit.patch()
        assert_same(outcome(function), expected)


def test_a_file_that_changed_after_its_import_is_not_believed(tree, check):
    tree.add(MODULE, callers.plain_function(PLAIN))
    check(MODULE, PLAIN)
    module = tree.load(MODULE, callers.plain_function(PLAIN, edit=EDITS["detaches"]))
    tree.add(MODULE, callers.plain_function(PLAIN))
    with one_warning("not a version that deformkit has checked"):
        deformkit.patch()
    assert operators(getattr(module, PLAIN)) == []


def test_a_decorator_stays_around_a_known_function(tree, check):
    tree.add(MODULE, callers.plain_function(PLAIN))
    check(MODULE, PLAIN)
    source = f"""
        import functools

        def negated(function):
            return functools.wraps(function)(lambda *arguments: -function(*arguments))

        {PLAIN} = negated({PLAIN})
    """
    function = getattr(tree.load(MODULE, callers.plain_function(PLAIN), source), PLAIN)
    expected = outcome(function)
    deformkit.patch()
    assert operators(function) == ATTENTION
    assert_same(outcome(function), expected)


CALL = "attend(value, shapes, callers.STARTS, locations, weights, 64)"
FALLBACKS = {
    "a flag": (f"try:\n {MSDA}\n HAS = True\nexcept ImportError:\n HAS = False", "HAS"),
    "a flag set first": (
        f"HAS = False\ntry:\n {MSDA}\n HAS = True\nexcept Exception:\n pass",
        "HAS",
    ),
    "None": (f"try:\n {MSDA}\nexcept ImportError:\n MSDA = None", "MSDA is not None"),
    "suppress": (
        f"from contextlib import *\nHAS = 0\nwith suppress(ImportError):\n {MSDA}\n HAS = 1",
        "HAS",
    ),
    "find_spec": (
        f"import importlib.util\nHAS = importlib.util.find_spec('{EXTENSION}')\nif HAS:\n {MSDA}",
        "HAS",
    ),
    "a failing call": (f"try:\n {MSDA}\nexcept ImportError:\n pass", "True"),
}


def layer_source(condition):
    return f"""
        def layer(value, shapes, locations, weights):
            if {condition}:
                try:
                    return {CALL}
                except Exception:
                    pass
            return {PLAIN}(value, shapes, locations, weights)
    """


@pytest.mark.parametrize(
    "edit",
    [
        "return callers.attention(value, shapes, locations, weights, padding=1)",
        EDITS["reads a flag"],
    ],
)
@pytest.mark.parametrize("fallback", FALLBACKS)
def test_an_edited_fallback_still_runs_in_place_of_the_extension(fallback, edit, tree, check):
    function, (imports, condition) = callers.attention_function("MSDA"), FALLBACKS[fallback]
    tree.add(MODULE, MSDA, function)
    check(MODULE, FUNCTION)
    tree.add(
        MODULE, imports, function, callers.plain_function(PLAIN, edit=edit), layer_source(condition)
    )
    expected = run_flagged(MODULE, "layer")
    tree.forget()
    with one_warning(f"left {MODULE}.{PLAIN} alone"):
        deformkit.patch()
        assert_same(run_flagged(MODULE, "layer"), expected)
    assert EXTENSION not in sys.modules


def test_an_edited_fallback_still_runs_where_the_extension_has_no_kernel(tree, check):
    def refuse(*_):
        raise RuntimeError("Not implemented on the CPU")

    sources = (MSDA, callers.attention_function("MSDA"))
    tree.add(MODULE, *sources)
    check(MODULE, FUNCTION)
    tree.add_compiled(EXTENSION, ms_deform_attn_forward=refuse, ms_deform_attn_backward=refuse)
    plain = callers.plain_function(PLAIN, edit=EDITS["reads a flag"])
    tree.add(MODULE, *sources, plain, layer_source("True"))
    expected = run_flagged(MODULE, "layer")
    with one_warning(f"left {MODULE}.{PLAIN} alone"):
        deformkit.patch()
        assert_same(run_flagged(MODULE, "layer"), expected)


@pytest.mark.parametrize(("edit", "is_served"), [("detaches", False), ("reads a flag", True)])
def test_a_plain_function_that_disagrees_costs_its_fork_the_stand_in(edit, is_served, tree, check):
    sources = (MSDA, callers.attention_function("MSDA"))
    tree.add(MODULE, *sources)
    check(MODULE, FUNCTION)
    with one_warning(f"left {MODULE}.{PLAIN} alone"):
        deformkit.patch()
        module = tree.load(MODULE, *sources, callers.plain_function(PLAIN, edit=EDITS[edit]))
    if is_served:
        assert operators(module.attend, **THROUGH_APPLY) == ATTENTION
    else:
        with pytest.raises(NotImplementedError, match=f"probably edited, as {MODULE}.{PLAIN} was"):
            outcome(module.attend, **THROUGH_APPLY)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n from ops.ms_deform_attn_func import attend\nexcept ImportError:\n attend = len",
        "def attend(): pass\ntry:\n from ops.ms_deform_attn_func import attend\nexcept: pass",
        f"try:\n attend = __import__('{EXTENSION}')\nexcept ImportError:\n attend = len",
        f"try:\n import {EXTENSION} as attend\nexcept ImportError:\n attend = None",
        f"try:\n {MSDA}\nexcept ImportError:\n MSDA = None\n"
        "attend = MSDA is None\nrun = lambda: MSDA.f()",
        f"def load():\n {MSDA}\n return MSDA\n"
        "try:\n attend = load()\nexcept ImportError:\n attend = len",
    ],
)
def test_any_module_keeps_its_fallback_until_it_is_trusted(source, tree, check):
    tree.add(MODULE, MSDA, callers.attention_function("MSDA"))
    check(MODULE, FUNCTION)
    expected = repr(tree.load("user", source).attend).split(" at ")[0]
    tree.forget()
    with one_warning('patch(trusted=["user"])'):
        deformkit.patch()
        assert repr(importlib.import_module("user").attend).startswith(expected)
    tree.forget()
    deformkit.patch(trusted=["user"])
    assert not repr(sys.modules["user"].attend).startswith(expected)


@pytest.mark.parametrize(
    "handler",
    [
        "raise ImportError('Compile it')",
        "print('No extension')",
        "MSDA = None\ndef run():\n if MSDA is None:\n  raise ImportError\n MSDA.run()",
    ],
)
def test_an_import_whose_failure_is_only_reported_gets_the_stand_in(handler, tree):
    deformkit.patch()
    module = tree.load("user", f"try:\n {MSDA}\nexcept ImportError:\n {handler}")
    assert is_stand_in(module.MSDA)


def test_such_a_stand_in_does_not_take_the_fallback_of_a_later_importer(tree):
    deformkit.patch()
    tree.load("user", f"try:\n {MSDA}\nexcept ImportError:\n print('No extension')")
    with one_warning('patch(trusted=["later"])'):
        assert tree.load("later", f"try:\n {MSDA}\nexcept ImportError:\n MSDA = len").MSDA is len


DCNV4_IMPORTS = [
    "import DCNv4 as found",
    "import DCNv4.modules.dcnv4 as found",
    "from DCNv4 import DCNv4 as found",
    "from DCNv4.modules.dcnv4 import DCNv4 as found",
]


@pytest.mark.parametrize("later", DCNV4_IMPORTS)
@pytest.mark.parametrize("first", DCNV4_IMPORTS)
def test_nor_does_the_stand_in_for_a_whole_package(first, later, tree):
    deformkit.patch()
    assert tree.load("user", f"try:\n {first}\nexcept ImportError:\n print('No DCNv4')").found
    with one_warning('patch(trusted=["later"])'):
        assert tree.load("later", f"try:\n {later}\nexcept ImportError:\n found = 0").found == 0
    assert tree.load("last", later).found


@pytest.mark.parametrize("name", [EXTENSION, "DCNv4"])
def test_a_submodule_that_a_stand_in_lacks_is_an_import_error(name, tree, capsys):
    deformkit.patch()
    tree.load("user", f"try:\n import {name}.other\nexcept ImportError:\n print('Missing')")
    assert capsys.readouterr().out == "Missing\n"


AUTOGRAD_EDITS = {
    "forward": ("ctx.save_for", "locations = locations.clamp(0, 1); ctx.save_for"),
    "backward": ("return first,", "return 2 * first,"),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("edit", AUTOGRAD_EDITS)
def test_an_edited_autograd_function_runs_around_our_kernels(edit, is_compiled, tree, check):
    source = callers.attention_function("MSDA")
    tree.add(MODULE, MSDA, source)
    check(MODULE, FUNCTION)
    tree.add_compiled(EXTENSION, **callers.attention_kernels())
    expected = outcome(
        tree.load(MODULE, MSDA, source.replace(*AUTOGRAD_EDITS[edit])).attend, **THROUGH_APPLY
    )
    if not is_compiled:
        tree.forget()
    with one_warning(f'patch(trusted=["{MODULE}.{FUNCTION}"])'):
        deformkit.patch()
        attend = importlib.import_module(MODULE).attend
    assert operators(attend, **THROUGH_APPLY) == ATTENTION
    assert_same(outcome(attend, **THROUGH_APPLY), expected)


@pytest.mark.parametrize("name", ["backward", "kernel"])
def test_a_known_autograd_function_may_be_edited_from_outside(name, tree, check):
    tree.add(MODULE, MSDA, callers.attention_function("MSDA"))
    check(MODULE, FUNCTION)
    deformkit.patch()
    module = importlib.import_module(MODULE)
    expected = outcome(module.attend, **THROUGH_APPLY)
    owner = getattr(module, FUNCTION)
    backward, kernel = owner.backward, module.MSDA.ms_deform_attn_backward
    if name == "backward":
        owner.backward = staticmethod(lambda ctx, grad: backward(ctx, 2 * grad))
    else:
        module.MSDA.ms_deform_attn_backward = lambda *t: [2 * found for found in kernel(*t)]
    with one_warning("has been replaced"):
        found = outcome(module.attend, **THROUGH_APPLY)
    assert_same(found, {k: v if k == "output" else 2 * v for k, v in expected.items()})


KERNEL_EDITS = {
    "none": {},
    "clamps": {"edit": lambda value, at, weights: (value, at.clamp(0, 1), weights)},
    "clamps far out": {"edit": lambda value, at, weights: (value, at.remainder(1.5), weights)},
    "squares": {"edit": lambda value, at, weights: (value, at, weights.square())},
    "scales a gradient": {"edit_gradients": lambda value, at, weights: (value, at / 2, weights)},
}


@pytest.mark.parametrize("edit", KERNEL_EDITS)
def test_an_extension_that_works_is_compared_first(edit, tree, check):
    tree.add(MODULE, MSDA, callers.attention_function("MSDA"))
    check(MODULE, FUNCTION)
    tree.add_compiled(EXTENSION, **callers.attention_kernels(**KERNEL_EDITS[edit]))
    attend = importlib.import_module(MODULE).attend
    expected = outcome(attend, **THROUGH_APPLY)
    deformkit.patch()
    attend = sys.modules[MODULE].attend
    with contextlib.nullcontext() if edit == "none" else one_warning(f"left {EXTENSION} alone"):
        assert_same(outcome(attend, **THROUGH_APPLY), expected)
        assert operators(attend, **THROUGH_APPLY) == (ATTENTION if edit == "none" else [])


def test_an_extension_with_another_rule_at_the_border_stays(tree):
    def forward(value, shapes, starts, locations, weights, step):
        return callers.attention(value, shapes, locations, weights)

    def backward(value, shapes, starts, locations, weights, grad, step):
        function = lambda value, *rest: callers.attention(value, shapes, *rest)  # noqa: E731
        return torch.autograd.functional.vjp(function, (value, locations, weights), grad)[1]

    kernels = {"ms_deform_attn_forward": forward, "ms_deform_attn_backward": backward}
    extension = tree.add_compiled(EXTENSION, **kernels)
    with one_warning("ms_deform_attn_backward is not the kernel"):
        deformkit.patch()
        assert operators(extension.ms_deform_attn_forward, **THROUGH_APPLY) == []


def test_an_extension_in_python_stays_until_it_is_trusted(tree, check):
    tree.add(MODULE, MSDA, callers.attention_function("MSDA"))
    check(MODULE, FUNCTION)
    tree.add(EXTENSION, "import callers; globals().update(callers.attention_kernels())")
    with one_warning(f'patch(trusted=["{EXTENSION}"])'):
        deformkit.patch()
        module = importlib.import_module(MODULE)
    assert operators(module.attend, **THROUGH_APPLY) == []
    deformkit.patch(trusted=[EXTENSION])
    assert operators(module.attend, **THROUGH_APPLY) == ATTENTION


def test_a_torchvision_with_other_results_stays():

    printed = run_python("""
        import warnings, torch, torchvision, deformkit
        from compat_support import our_operators

        def edited(input, weight, offset, mask, bias, *options):
            geometry = (options[:2], options[2:4], options[4:6], options[6])
            return torch.conv2d(input, weight, bias, *geometry)

        library = torch.library.Library("torchvision", "IMPL")
        library.impl("deform_conv2d", edited, "CPU")
        x, offset, weight = torch.rand(1, 2, 5, 5), torch.rand(1, 18, 3, 3), torch.rand(2, 2, 3, 3)
        with deformkit.patch(), warnings.catch_warnings(record=True) as found:
            output = torchvision.ops.deform_conv2d(x, offset, weight)
        print(output.equal(torch.conv2d(x, weight)), *(warning.message for warning in found))
    """)
    assert printed.startswith("True deformkit left torchvision alone")


@pytest.mark.parametrize("name", [MODULE, "anywhere"])
def test_a_trusted_function_is_compared_and_switched(name, tree):
    tree.add(
        name,
        callers.plain_function(
            PLAIN, edit=EDITS["reads a flag"].replace("globals().get('FLAG')", "FLAG")
        ),
        "FLAG = False",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        deformkit.patch(trusted=[f"{name}.{PLAIN}"])
    function = getattr(sys.modules[name], PLAIN)
    assert operators(function) == ATTENTION
    assert_same(outcome(function), outcome(callers.attention))
    with one_warning("FLAG, which it uses, has been replaced"):
        assert_same(run_flagged(name), outcome(lambda *t: -callers.attention(*t)))


@pytest.mark.parametrize("edit", ["detaches", "scales a gradient", "drops out in training"])
def test_a_trusted_function_that_disagrees_is_not_switched(edit, tree):
    tree.add(MODULE, callers.plain_function(PLAIN, edit=EDITS[edit]))
    state = torch.get_rng_state()
    with one_warning("results or gradients are not those"):
        deformkit.patch(trusted=[f"{MODULE}.{PLAIN}"])
    assert torch.equal(torch.get_rng_state(), state)
    assert operators(getattr(sys.modules[MODULE], PLAIN)) == []


@pytest.mark.parametrize(
    ("trusted", "text"),
    [
        ("callers.attention", "must be a list"),
        ([callers.attention], "must be a list"),
        (["callers.missing"], "'callers.missing', which does not import"),
        (["callers.LEVELS"], "no function or module"),
    ],
)
def test_bad_names_to_trust(trusted, text):
    with pytest.raises(deformkit.ArgumentError, match=text):
        deformkit.patch(trusted=trusted)
    assert importlib.util.find_spec(EXTENSION) is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(EXTENSION)
