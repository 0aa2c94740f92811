"""The public names: their arguments, their docstrings and their entries in the API reference."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot

import deformkit
from support import ROOT

PAGE = ROOT / "docs/reference/api.md"


def public_modules():
    root = Path(deformkit.__file__).parent
    for path in sorted(root.rglob("*.py")):
        module = path.parent if path.stem == "__init__" else path.with_suffix("")
        parts = module.relative_to(root).parts
        # The public names in `layers` are those of the top level.
        if not any(part.startswith("_") or part == "layers" for part in parts):
            yield ".".join(["deformkit", *parts])


def public_members():
    for path in public_modules():
        module = importlib.import_module(path)
        for name in module.__all__:
            if not inspect.ismodule(member := getattr(module, name)):
                yield f"{path}.{name}", member


def as_called(name, member):
    """As in `convert(model, where=None)`. For an autograd function's stand-in, its `apply`."""
    if isinstance(member, type) and issubclass(member, Exception):
        return name
    if "apply" in vars(member):
        name, member = f"{name}.apply", member.apply
    signature = inspect.signature(member)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return name + str(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_the_public_calls_are_the_recorded_ones():
    """They are kept for ever, so a line of the file may only gain an optional argument."""
    recorded = Path(__file__).with_name("public_calls.txt").read_text().splitlines()
    assert sorted(as_called(*item) for item in public_members()) == recorded


def test_the_reference_has_an_entry_for_each_public_name():
    entries = re.findall(r"^::: (\S+)$", PAGE.read_text(), re.MULTILINE)
    assert sorted(entries) == sorted(dict(public_members()))


@pytest.mark.parametrize("name", list(public_modules()))
def test_nothing_is_public_by_accident(name):
    module = importlib.import_module(name)
    defined = {
        member
        for member, value in vars(module).items()
        if getattr(value, "__module__", None) == name and not member.startswith("_")
    }
    assert defined <= set(module.__all__)


@pytest.mark.parametrize("path", dict(public_members()))
def test_the_docstring_has_an_example_that_holds(path):
    module, _, name = path.rpartition(".")
    members = vars(importlib.import_module(module))
    names = {"torch": torch, "nn": torch.nn, "deformkit": deformkit, **members}
    member, runner = members[name], doctest.DocTestRunner()
    assert ">>>" in member.__doc__
    for text in {member.__doc__, getattr(member, "from_conv", member).__doc__}:
        runner.run(doctest.DocTestParser().get_doctest(text, names, path, None, None))
    pyplot.close("all")
    assert runner.failures == 0
