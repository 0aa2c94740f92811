"""What earlier releases saved still opens, and computes what it did then."""

import inspect
import io
import pickle
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from saved_files import public_members

import deformkit
from deformkit import _saved_names
from layer_cases import LAYERS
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
    assert_repeats(FOLDERS[1], "bounded", unpickle(FOLDERS[1] / "bounded.pt"))
    name = "deformkit.PackedDeformConv2d"
    old = unpickle(FOLDERS[0] / "models.pt")[name]
    assert old.max_offset is None
    assert_repeats(FOLDERS[0], name, jit.script(old))


@for_each_format
@pytest.mark.needs("opening a program that a later PyTorch exported")
def test_exported_programs_load(folder):
    assert_repeats(folder, "exported", torch.export.load(folder / "exported.pt2").module())


@for_each_format
def test_scripted_and_traced_programs_load(folder):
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


def fresh_layers():
    return [kind(*arguments) for kind, (arguments, _) in LAYERS.items()]


def restricted_load(file):
    """A user allows the class of each module in the model, and nothing else."""
    layers = fresh_layers()
    with torch.serialization.safe_globals([type(m) for layer in layers for m in layer.modules()]):
        return torch.load(file, weights_only=True)


@for_each_format
@pytest.mark.needs("whole layers under weights_only=True")
def test_a_restricted_load_knows_an_allowed_layer_by_its_old_path(folder):
    for path, model in restricted_load(folder / "models.pt").items():
        assert_repeats(folder, path, model)


@pytest.mark.needs("whole layers under weights_only=True")
def test_a_restricted_load_opens_new_files(tmp_path):
    torch.save(unpickle(FOLDERS[1] / "models.pt"), tmp_path / "old.pt")
    for path, model in restricted_load(tmp_path / "old.pt").items():
        assert_repeats(FOLDERS[1], path, model)
    torch.save(fresh_layers(), tmp_path / "new.pt")
    assert list(map(type, restricted_load(tmp_path / "new.pt"))) == list(LAYERS)


def test_every_old_path_is_named_by_a_saved_file():
    saved = b"".join(file.read_bytes() for folder in FOLDERS for file in folder.iterdir())
    for path, names in _saved_names._OLD_PATHS.items():
        for name in names:
            assert re.search(rf"{path}(\n| import ){name}\b".encode(), saved), (path, name)


def test_new_files_name_public_modules():
    file = io.BytesIO()
    layers = fresh_layers()
    program = torch.fx.symbolic_trace(deformkit.PackedDeformConv2d(2, 2, 1, max_offset=1))
    torch.save([layers, program, dict(public_members())], file)
    named = re.findall(r"(?:c|from )(deformkit[\w.]*)\s", file.getvalue().decode("latin-1"))
    assert set(named) == {
        "deformkit",
        "deformkit.compat",
        *(f"deformkit.compat.{name}" for name in ("basicsr", "dcn_v2", "dcnv3", "dcnv4", "mmcv")),
        *(f"deformkit.layers.{name}" for name in ("aggregation", "attention", "conv")),
        *(f"deformkit.layers.{name}" for name in ("packed_conv", "predictor", "projections")),
    }


def test_inspect_finds_the_source_of_every_layer_and_function():
    for member in [*LAYERS, *filter(inspect.isfunction, dict(public_members()).values())]:
        source = inspect.getsource(member)
        assert source.startswith((f"class {member.__name__}", f"def {member.__name__}("))
