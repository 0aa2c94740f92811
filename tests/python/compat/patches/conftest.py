import importlib
import inspect
import sys
import warnings

import pytest

import deformkit
from callers import Tree
from deformkit.compat._patches import known
from deformkit.compat._patches.fingerprint import Version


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
