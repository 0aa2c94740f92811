import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import deformkit_onnx
from deformkit_onnx import _files
from deformkit_onnx._command import main
from graphs import Attention, GatherConv, Graph, assert_computes, at, normal, op_types

LAYER = GatherConv(channels=8)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def save_with_external_weights(model=None, path="in.onnx"):
    model = model or LAYER.model()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=1024)


def assert_refused(capsys, folder, message, arguments=("in.onnx", "out.onnx")):
    before = contents(folder)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents(folder) == before


def test_it_reports_each_layer(capsys, tmp_path):
    g = LAYER.graph()
    lookalike = GatherConv(channels=8, edit=at("fraction", lambda g, v: g.Mul(v, v)))
    onnx.save(g.model(LAYER.write(g), lookalike.write(g)), "in.onnx")
    before = contents(tmp_path)
    assert main(["in.onnx", "out.onnx"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\[1/2\] replaced \w+: DeformConv 3x3, difference \d\.\de-0[678]", printed)
    assert re.search(r"\[2/2\] left \w+: it computes something else", printed)
    assert "Replaced 1 of 2 layers. The largest difference is" in printed
    assert contents(tmp_path).items() > before.items()
    assert_computes(tmp_path / "out.onnx", LAYER.feed, LAYER.expected())


def test_a_model_without_deformable_layers_is_copied(capsys):
    g = Graph(13)
    onnx.save(g.model(g.Relu(g.input("x", [2]))), "in.onnx")
    assert main(["in.onnx", "out.onnx"]) == 0
    assert "Found no layer to replace." in capsys.readouterr().out
    assert op_types(onnx.load("out.onnx")) == ["Relu"]
    assert onnx.load("out.onnx").opset_import[0].version == 13


def test_external_weights_are_written_beside_the_output(tmp_path):
    for name in ("from", "to"):
        (tmp_path / name).mkdir()
    save_with_external_weights(path="from/in.onnx")
    before = contents(tmp_path / "from")
    assert main(["from/in.onnx", "to/größer.onnx"]) == 0
    assert contents(tmp_path / "from") == before
    (tmp_path / "from/weights").unlink()
    assert sorted(contents(tmp_path / "to")) == ["größer.onnx", "größer.onnx.data"]
    assert_computes(tmp_path / "to/größer.onnx", LAYER.feed, LAYER.expected())


def test_weights_that_one_file_cannot_hold_become_external(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_LARGEST_INLINE", 100)
    onnx.save(LAYER.model(), "in.onnx")
    assert main(["in.onnx", "out.onnx"]) == 0
    assert (tmp_path / "out.onnx.data").stat().st_size == LAYER.weight.nbytes
    assert_computes(tmp_path / "out.onnx", LAYER.feed, LAYER.expected())


def test_the_streamed_file_is_the_model_that_protobuf_would_write():
    model = LAYER.model()
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    onnx.save(model, "in.onnx")
    os.link("in.onnx", "another name.onnx")
    assert main(["in.onnx", "out.onnx"]) == 0
    found, expected = onnx.load("out.onnx"), deformkit_onnx.optimize(model)
    for each in (found, expected):
        each.graph.initializer.sort(key=lambda tensor: tensor.name)
        each.graph.ClearField("value_info")
    assert found == expected


def test_external_tensors_of_constant_nodes_move_too(tmp_path):
    g = LAYER.graph()
    added = normal(*LAYER.expected().shape)
    model = g.model(g.Add(LAYER.write(g), g.Constant(value=onnx.numpy_helper.from_array(added))))
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "in.onnx", save_as_external_data=True, **options)
    assert main(["in.onnx", "out.onnx"]) == 0
    (tmp_path / "weights").unlink()
    assert_computes(tmp_path / "out.onnx", LAYER.feed, LAYER.expected() + added)


def test_a_model_in_the_cache_of_hugging_face(tmp_path):
    save_with_external_weights()
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for number, name in enumerate(["in.onnx", "weights"]):
        (tmp_path / name).rename(f"blobs/{number}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert main(["snapshot/in.onnx", "out.onnx"]) == 0
    assert_computes(tmp_path / "out.onnx", LAYER.feed, LAYER.expected())


def peak_mib(code):
    report = "from deformkit_onnx._timing import _peak_bytes; print(_peak_bytes() >> 20)"
    command = [sys.executable, "-c", f"{code}; {report}"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


@pytest.mark.parametrize(
    ("mib", "is_external"), [(256, False), pytest.param(2304, True, marks=pytest.mark.large)]
)
def test_the_weights_are_never_all_in_memory(mib, is_external, tmp_path):
    g = LAYER.graph()
    total, rows = LAYER.write(g), g.input("rows", [1], onnx.TensorProto.INT64)
    tables = [np.broadcast_to(np.float32(n), 2**23) for n in range(mib // 32)]
    for table in tables:
        total = g.Add(total, g.Gather(table, rows))
    onnx.save(g.model(total), "in.onnx", save_as_external_data=is_external, location="weights")
    rewrite = "from deformkit_onnx._command import main; main(['in.onnx', 'out.onnx'])"
    assert peak_mib(rewrite) < 256
    assert (tmp_path / "out.onnx.data").exists() == is_external
    expected = LAYER.expected() + sum(range(len(tables)))
    assert_computes(tmp_path / "out.onnx", LAYER.feed | {"rows": np.array([-1])}, expected)


def test_a_weight_with_too_few_bytes(capsys, tmp_path):
    model = LAYER.model()
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = weight.raw_data[:-4]
    onnx.save(model, "in.onnx")
    assert_refused(capsys, tmp_path, f"the bytes of {weight.name} do not fit it")


def test_private_nodes_that_stay_are_named(capsys):
    g = LAYER.graph()
    onnx.save(g.model(g.TRTBatchedNMS(LAYER.write(g), domain="mmdeploy")), "in.onnx")
    assert main(["in.onnx", "out.onnx"]) == 0
    assert "cannot load it, as it still has mmdeploy::TRTBatchedNMS" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [0, 1, 2, 0.1, 0.5, 0.99, -6])
def test_a_file_that_is_cut_short(kept, capsys, tmp_path):
    whole = LAYER.model().SerializeToString()
    end = kept if isinstance(kept, int) else int(kept * len(whole))
    (tmp_path / "in.onnx").write_bytes(whole[:end])
    assert_refused(capsys, tmp_path, "cut short")


@pytest.mark.parametrize("start", [b"<!DOCTYPE html>", b"PK\x03\x04", b"version https://git-lfs"])
def test_a_file_that_is_not_onnx(start, capsys, tmp_path):
    (tmp_path / "in.onnx").write_bytes(start + b" and so on" * 10)
    assert_refused(capsys, tmp_path, "is not")


def test_a_file_that_is_missing(capsys, tmp_path):
    assert_refused(capsys, tmp_path, "cannot read in.onnx: No such file")


def test_a_graph_that_is_not_whole(capsys, caplog, tmp_path):
    model = LAYER.model()
    del model.graph.node[3]
    onnx.save(model, "in.onnx")
    assert_refused(capsys, tmp_path, "is not a valid model: nothing gives")
    assert not caplog.records


def test_a_graph_with_a_damaged_byte(capsys, tmp_path):
    whole = LAYER.model().SerializeToString()
    (tmp_path / "in.onnx").write_bytes(whole.replace(b"Floor", b"Fl\xffor"))
    assert_refused(capsys, tmp_path, "is not text")
    model = LAYER.model()
    next(node for node in model.graph.node if node.attribute).attribute[0].ClearField("type")
    onnx.save(model, "in.onnx")
    assert_refused(capsys, tmp_path, "an attribute without a type")
    model = LAYER.model()
    model.graph.initializer[0].ClearField("data_type")
    onnx.save(model, "in.onnx")
    assert_refused(capsys, tmp_path, "has no type")


def test_external_weights_that_are_cut_short_or_missing(capsys, tmp_path):
    save_with_external_weights()
    weights = tmp_path / "weights"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(capsys, tmp_path, "weights, which is cut short")
    weights.unlink()
    assert_refused(capsys, tmp_path, "weights, which is missing")


def test_weights_behind_a_link_that_leaves_the_folder(capsys, tmp_path):
    save_with_external_weights()
    (tmp_path / "inner").mkdir()
    (tmp_path / "in.onnx").rename("inner/in.onnx")
    (tmp_path / "inner/weights").symlink_to("../weights")
    assert_refused(capsys, tmp_path, "copy both into one folder", ["inner/in.onnx", "out.onnx"])


@pytest.mark.parametrize("output", ["in.onnx", "./in.onnx", "weights"])
def test_no_part_of_the_input_is_overwritten(output, capsys, tmp_path):
    save_with_external_weights()
    assert_refused(capsys, tmp_path, "is part of the input", ["in.onnx", output])


@pytest.mark.parametrize("output", [".", "nowhere/out.onnx"])
def test_an_output_that_cannot_be_written(output, capsys, tmp_path):
    onnx.save(LAYER.model(), "in.onnx")
    assert_refused(capsys, tmp_path, "cannot write", ["in.onnx", output])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "add --shape image=..."),
        (["--shape", "picture=1"], "the inputs are image, grid, weights"),
        (["--shape", "image=1,5,8,8"], "--shape gives image the shape [1, 5, 8, 8]"),
    ],
)
def test_timing_needs_the_dynamic_sizes(shapes, message, capsys, tmp_path):
    onnx.save(Attention(is_dynamic=True).model(), "in.onnx")
    assert_refused(capsys, tmp_path, message, ["in.onnx", "out.onnx", "--time", *shapes])


def test_it_times_all_three_ways_without_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    onnx.save(LAYER.model(), "in.onnx")
    command = [
        sys.executable,
        "-m",
        "deformkit_onnx",
        "in.onnx",
        "out.onnx",
        "--time",
        "--rounds=2",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"^original +[\d.]+ ms +[1-9]\d+ MiB$", printed, re.MULTILINE)
    for label in ("rewritten", "with our kernels"):
        assert re.search(rf"^{label} .* MiB +[\d.]+x as fast, in \d+% of", printed, re.MULTILINE)


def test_optimize_names_what_it_takes():
    with pytest.raises(TypeError, match="model must be an onnx.ModelProto but is of type str"):
        deformkit_onnx.optimize("model.onnx")
    with pytest.raises(deformkit_onnx.ModelError, match="no outputs"):
        deformkit_onnx.optimize(onnx.ModelProto())
    save_with_external_weights()
    with pytest.raises(deformkit_onnx.ModelError, match="lacks the weights that are in weights"):
        deformkit_onnx.optimize(onnx.load("in.onnx", load_external_data=False))


def test_an_initializer_that_can_be_overridden_still_can():
    model = LAYER.model()
    (name,) = (node.input[1] for node in model.graph.node if node.op_type == "Conv")
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, LAYER.weight.shape))
    rewritten = deformkit_onnx.optimize(model)
    assert "GatherND" not in op_types(rewritten)
    assert_computes(rewritten, LAYER.feed, LAYER.expected())
    only_bias = np.broadcast_to(LAYER.bias[:, None, None], LAYER.expected().shape)
    assert_computes(rewritten, LAYER.feed | {name: 0 * LAYER.weight}, only_bias)
