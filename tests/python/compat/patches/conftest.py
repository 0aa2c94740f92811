import pytest

import deformkit
from callers import Tree


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A folder for projects' files. Whatever the test patches or imports is taken back."""
    monkeypatch.syspath_prepend(tmp_path)
    tree = Tree(tmp_path)
    yield tree
    tree.forget()
    deformkit.patch().undo()
