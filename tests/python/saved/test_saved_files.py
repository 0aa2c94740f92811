"""What earlier releases saved still opens, and computes what it did then."""

import inspect
import io
import linecache
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from saved_files import LAYERS, public_members

import deformkit
from support import jit, run_python

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))
for_each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def unpickle(file):
    return torch.load(file, weights_only=False)


def assert_repeats(folder, name, model):
    call = torch.load(folder / "calls.pt")[name]
    torch.testing.assert_close(model(*call["inputs"]), call["output"], msg=lambda t: f"{name}: {t}")


def test_every_public_layer_has_been_saved():
    saved = {path for folder in FOLDERS for path in torch.load(folder / "states.pt")}
    members = {path: member for path, member in public_members() if isinstance(member, type)}
    assert saved == {
        path for path, member in members.items() if issubclass(member, torch.nn.Module)
    }


@for_each_format
def test_state_dicts_load(folder):
    for path, state in torch.load(folder / "states.pt").items():
        kind = pkgutil.resolve_name(path)
        layer = kind(*LAYERS[kind][0]).eval()
        layer.load_state_dict(state)
        assert_repeats(folder, path, layer)


@for_each_format
def test_whole_models_load(folder):
    for path, model in unpickle(folder / "models.pt").items():
        assert type(model) is pkgutil.resolve_name(path)
        assert type(model).__name__ in repr(model)
        assert_repeats(folder, path, model)
        assert_repeats(folder, path, pickle.loads(pickle.dumps(model)))


def test_a_layer_keeps_its_bound_and_one_from_before_max_offset_has_none():
    assert_repeats(FOLDERS[2], "bounded", unpickle(FOLDERS[2] / "bounded.pt"))
    name = "deformkit.PackedDeformConv2d"
    old = unpickle(FOLDERS[0] / "models.pt")[name]
    assert old.max_offset is None
    assert_repeats(FOLDERS[0], name, jit.script(old))


@for_each_format
def test_programs_load(folder):
    assert_repeats(folder, "exported", torch.export.load(folder / "exported.pt2").module())
    assert_repeats(folder, "scripted", jit.load(folder / "scripted.pt"))
    assert_repeats(folder, "fx", unpickle(folder / "fx.pt"))


@for_each_format
def test_pickled_functions_and_reports_load(folder):
    for path, member in unpickle(folder / "names.pt").items():
        assert member is pkgutil.resolve_name(path)
    assert unpickle(folder / "report.pt")[0].name == "0"


def test_an_old_path_imports_deformkit_by_itself():
    code = """
        import sys, torch
        print(len(torch.load(sys.argv[1], weights_only=False)))
    """
    assert run_python(code, FOLDERS[0] / "models.pt").strip() == "19"


def test_a_restricted_load_knows_an_allowed_layer_by_its_old_path():
    file = FOLDERS[0] / "models.pt"
    with torch.serialization.safe_globals(list(LAYERS)):
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    assert {name for name in refused if name.startswith("deformkit")} == {
        "deformkit._packed_modules._Predictor",
        "deformkit.compat.dcnv3._ChannelsToLastAxis",
    }


def test_new_files_name_public_paths():
    for path, member in public_members():
        assert f"{member.__module__}.{member.__name__}" == path
    file = io.BytesIO()
    torch.save(torch.fx.symbolic_trace(deformkit.PackedDeformConv2d(2, 2, 1)), file)
    torch.save(deformkit.PackedDeformConv2d(2, 2, 1), file)
    assert b"deformkit._packed_modules" in file.getvalue()
    assert b"deformkit._conv" not in file.getvalue()


def test_inspect_finds_the_source_of_whatever_has_a_public_path():
    linecache.checkcache()
    layer = deformkit.PackedDeformConv2d(2, 2, 1)
    report = deformkit.offset_report(layer, torch.ones(1, 2, 1, 1))
    reached = [type(layer.predictor), type(report), type(report[0])]
    for member in [*dict(public_members()).values(), *reached]:
        source = inspect.getsource(member)
        assert source.startswith((f"class {member.__name__}", f"def {member.__name__}("))
        assert member.__doc__.splitlines()[0] in source
