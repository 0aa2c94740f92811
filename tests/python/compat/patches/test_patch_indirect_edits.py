"""Edits that lie outside a known function's own lines: in wrappers, and around its call."""

import importlib
import warnings

import pytest
import torch

import callers
import deformkit
from compat_support import assert_same
from deformkit.compat._patches.fingerprint import Version
from deformkit.compat._patches.switches import copy_function
from test_patch_edits import (
    ATTENTION,
    CALL,
    EXTENSION,
    FUNCTION,
    MODULE,
    MSDA,
    PLAIN,
    one_warning,
    operators,
    outcome,
)

DECORATED = """
    import functools, torch

    class Doubled:
        def __call__(self, x):
            return 2 * x

    relu = torch.relu

    @functools.lru_cache
    def scale():
        return 1

    class Function(torch.autograd.Function):
        @staticmethod
        @torch.autograd.function.once_differentiable
        @torch.no_grad()
        def backward(ctx, grad):
            return scale() * relu(grad)

    pass  # The end.
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("return 1", "return 2"),
        ("(grad)", "(-grad)"),
        ("@torch.no_grad()", "@torch.enable_grad()"),
        ("relu = torch.relu", "relu = torch.no_grad()(torch.nn.functional.relu)"),
        ("relu = torch.relu", "relu = functools.update_wrapper(Doubled(), torch.relu)"),
        ("pass  # The end.", "Function.apply = type('Mine', (Function,), {}).apply"),
        ("    class Function", "    scale = torch.no_grad()(scale)\n    class Function"),
    ],
)
def test_an_edit_shows_through_any_wrapper(edit, tree):
    sources = {"first": DECORATED, "same": DECORATED, "edited": DECORATED.replace(*edit)}
    first, same, edited = (
        Version(tree.load(name, source).Function, ()).fingerprint
        for name, source in sources.items()
    )
    assert first == same != edited


def add_layer(tree, check, is_compiled, fallback, caught="Exception"):
    """The extension has no kernel for the CPU, or is missing, so the fallback is what runs."""

    def refuse(*_):
        raise RuntimeError("Not implemented on the CPU")

    sources = (callers.attention_function("MSDA"), callers.plain_function(PLAIN))
    tree.add(MODULE, MSDA, *sources)
    check(MODULE, PLAIN, FUNCTION)
    tree.add(MODULE, f"try:\n {MSDA}\nexcept ImportError:\n pass", *sources)
    tree.add(
        "layer",
        f"""
        import callers
        from {MODULE} import *

        def layer(value, shapes, locations, weights):
            try:
                return {CALL}
            except {caught}:
                return {fallback}
        """,
    )
    if is_compiled:
        tree.add_compiled(EXTENSION, ms_deform_attn_forward=refuse, ms_deform_attn_backward=refuse)


@pytest.mark.parametrize(
    ("is_compiled", "caught"), [(False, "Exception"), (False, "NameError"), (True, "RuntimeError")]
)
def test_a_known_fallback_keeps_its_edited_call_and_is_switched(is_compiled, caught, tree, check):
    add_layer(tree, check, is_compiled, f"{PLAIN}(value, shapes, locations / 2, weights)", caught)
    expected = outcome(importlib.import_module("layer").layer)
    if not is_compiled:
        tree.forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "deformkit left")
        deformkit.patch()
        layer = importlib.import_module("layer").layer
        assert_same(outcome(layer), expected)
    assert operators(layer) == ATTENTION
    assert_same(outcome(torch.compile(layer, backend="eager")), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_another_fallback_runs_until_it_is_trusted(is_compiled, tree, check):
    add_layer(tree, check, is_compiled, "-callers.attention(value, shapes, locations, weights)")
    deformkit.patch()
    layer, usual = importlib.import_module("layer").layer, outcome(callers.attention)
    with one_warning('patch(trusted=["layer"])'):
        assert not operators(layer)
        torch.testing.assert_close(outcome(layer)["output"], -usual["output"])
    deformkit.patch(trusted=["layer"])
    assert_same(outcome(layer), usual)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_holds_nothing_of_the_call_that_failed(tree, check):
    add_layer(tree, check, False, f"{PLAIN}(value, shapes, locations, weights)")
    deformkit.patch()
    layer = importlib.import_module("layer").layer
    graph, _ = torch.jit._get_trace_graph(
        lambda value, *rest: layer(value, callers.LEVELS, *rest),
        tuple(callers.attention_inputs(2, 3)),
    )
    assert FUNCTION not in str(graph) and "grid_sampler" in str(graph)


def test_a_mode_that_changes_grid_sample_still_sees_it(tree, check):
    class Doubles(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.grid_sampler else result

    tree.add(MODULE, callers.plain_function(PLAIN))
    check(MODULE, PLAIN)
    function = getattr(importlib.import_module(MODULE), PLAIN)
    usual = outcome(function)["output"]
    deformkit.patch()
    with Doubles():
        torch.testing.assert_close(outcome(function)["output"], 2 * usual)
    assert operators(function) == ATTENTION


def test_a_copied_function_keeps_its_keyword_defaults():
    assert copy_function(lambda *, flag=3: flag, {})() == 3
