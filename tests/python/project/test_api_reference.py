"""docs/reference/api.md lists exactly the public names, and gives each its true arguments."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import deformkit
from support import ROOT

PAGE = ROOT / "docs/reference/api.md"


def public_modules():
    root = Path(deformkit.__file__).parent
    for path in sorted(root.rglob("*.py")):
        module = path.parent if path.stem == "__init__" else path.with_suffix("")
        parts = module.relative_to(root).parts
        if not any(part.startswith("_") for part in parts):
            yield ".".join(["deformkit", *parts])


def listed_calls():
    """The first cell of each table row, by the module in the heading above it."""
    sections = re.findall(r"^## `(\S+)`$(.*?)(?=^## |\Z)", PAGE.read_text(), re.M | re.S)
    return {module: re.findall(r"^\| `([^`]+)`", text, re.M) for module, text in sections}


def as_called(name, member):
    """As in `convert(model, where=None)`. For an autograd function's stand-in, its `apply`."""
    if isinstance(member, type) and issubclass(member, Exception):
        return name
    if "apply" in vars(member):
        name, member = f"{name}.apply", member.apply
    signature = inspect.signature(member)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return name + str(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_every_public_module_has_a_section():
    assert sorted(listed_calls()) == sorted(public_modules())


@pytest.mark.parametrize("name", list(public_modules()))
def test_the_section_has_exactly_the_public_calls(name):
    module = importlib.import_module(name)
    members = {member: getattr(module, member) for member in module.__all__}
    calls = [as_called(*item) for item in members.items() if not inspect.ismodule(item[1])]
    assert sorted(listed_calls()[name]) == sorted(calls)


@pytest.mark.parametrize("name", list(public_modules()))
def test_nothing_is_public_by_accident(name):
    module = importlib.import_module(name)
    defined = {
        member
        for member, value in vars(module).items()
        if getattr(value, "__module__", None) == name and not member.startswith("_")
    }
    assert defined <= set(module.__all__)


def test_the_examples_in_docstrings_hold():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name in deformkit.__all__:
        names = {"torch": torch, "nn": torch.nn, **vars(deformkit)}
        runner.run(parser.get_doctest(getattr(deformkit, name).__doc__, names, name, None, None))
    assert runner.failures == 0 < runner.tries
