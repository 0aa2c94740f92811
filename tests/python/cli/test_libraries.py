"""`python -m deformkit libraries` tells a build what to link."""

from pathlib import Path

import pytest
import torch

from deformkit._cli.main import main
from deformkit._runtime import library


@pytest.mark.needs("linking a LibTorch program")
def test_it_prints_the_loaded_libraries(capsys):
    assert main(["libraries"]) == 0
    paths = [Path(line) for line in capsys.readouterr().out.splitlines()]
    assert [path.stem for path in paths] == ["libdeformkit_cpu", "libdeformkit_cuda"][: len(paths)]
    assert paths and all(path.is_absolute() and path.is_file() for path in paths)


def test_a_missing_library_fails_the_build(capsys, monkeypatch):
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setitem(library._load_failures, "binding", "it was planted")
    assert main(["libraries"]) == 1
    printed = capsys.readouterr()
    cause = "it was planted" if torch.__version__ >= "2.10" else "needs PyTorch 2.10 or later"
    assert not printed.out and cause in printed.err
