"""`python -m deformkit libraries` tells a build what to link."""

from pathlib import Path

from deformkit._cli.main import main
from deformkit._runtime import library


def test_it_prints_the_loaded_libraries(capsys):
    assert main(["libraries"]) == 0
    paths = [Path(line) for line in capsys.readouterr().out.splitlines()]
    assert [path.stem for path in paths] == ["libdeformkit_cpu", "libdeformkit_cuda"][: len(paths)]
    assert paths and all(path.is_absolute() and path.is_file() for path in paths)


def test_a_missing_library_fails_the_build(capsys, monkeypatch):
    monkeypatch.setitem(library._load_failures, "cpu", "it was planted")
    assert main(["libraries"]) == 1
    printed = capsys.readouterr()
    assert not printed.out and "because it was planted" in printed.err
