import importlib
import inspect
import sys
import warnings

import pytest
import torch

import deformkit
from callers import Tree
from compat_support import results
from deformkit.compat._patches import known
from deformkit.compat._patches.fingerprint import Version
from support import DTYPES, assert_near


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A folder for projects' files. Whatever the test patches or imports is taken back."""
    monkeypatch.syspath_prepend(tmp_path)
    tree = Tree(tmp_path)
    yield tree
    tree.forget()
    deformkit.patch().undo()


@pytest.fixture
def check(tree, monkeypatch):
    """Makes checked versions of a module's functions, as tools/fingerprint.py does.

    The module is left unimported. Its plain functions must come first.
    """

    def check(module, *names):
        for name in names:
            with warnings.catch_warnings(), deformkit.patch():
                warnings.simplefilter("ignore")
                member = inspect.unwrap(getattr(importlib.import_module(module), name))
            del sys.modules[module]
            form = known.agreeing_form(member)
            assert form is not None, name
            fingerprint = Version(member, known.KERNELS).fingerprint
            monkeypatch.setitem(known.checked_versions(), fingerprint, form)

    return check


@pytest.fixture
def load_patched(tree, check):
    """`checked` are the module's checked functions. The others are a fork's own."""

    def load(is_imported_first, name, *sources, checked=()):
        tree.add(name, *sources)
        check(name, *checked)
        if is_imported_first:
            importlib.import_module(name)
        deformkit.patch()
        return importlib.import_module(name)

    return load


@pytest.fixture
def check_every_dtype(device):
    """On values that each dtype holds exactly, and then under autocast with mixed dtypes."""

    def check(function, definition, tensors):
        tensors = [tensor.bfloat16().double() for tensor in tensors]
        expected = results(definition, *tensors)
        for dtype in DTYPES:
            for name, found in results(function, *(t.to(device, dtype) for t in tensors)).items():
                assert found.dtype == dtype
                assert_near(found, expected[name], name)
        first, *rest = (tensor.to(device, torch.float32) for tensor in tensors)
        with torch.autocast(device.type, torch.bfloat16):
            mixed = results(function, first.bfloat16(), *rest)
        for name, found in mixed.items():
            assert_near(found, expected[name], name, dtype=torch.bfloat16)

    return check
