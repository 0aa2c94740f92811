"""The manual's recipe, in the real rembg. `make test-onnx-installs` runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from graphs import GatherConv, Graph, op_types

MANUAL = Path(__file__).parents[3] / "docs/guides/onnx.md"
NAME = "birefnet-general-lite"


def finder_of_red():
    """It has BiRefNet's input and output. A deformable layer blurs, and shifts by half a pixel."""
    layer, g = GatherConv(size=(64, 64), channels=3, out_channels=1, has_mask=False), Graph()
    layer.weight[:], layer.bias[:] = np.reshape([1, -1, 0], (3, 1, 1)), 0
    image = g.input("input_image", [1, 3, 1024, 1024])
    small = g.AveragePool(image, kernel_shape=[16, 16], strides=[16, 16])
    for name, value in (("input", small), ("offset", g.constant(np.full((1, 18, 64, 64), 0.5)))):
        g.proto.node.append(onnx.helper.make_node("Identity", [value], [name]))
    return g.model(g.Resize(layer.write(g), "", [1.0, 1, 16, 16]))


def test_the_recipe_removes_a_background(tmp_path):
    path = tmp_path / f".rembg/models/{NAME}/{NAME}.onnx"
    path.parent.mkdir(parents=True)
    onnx.save(finder_of_red(), path)
    photo = Image.new("RGB", (200, 100), "green")
    photo.paste("red", (60, 20, 140, 80))
    photo.save(tmp_path / "photo.jpg")

    section = MANUAL.read_text().partition("## rembg")[2].partition("\n## ")[0]
    shell, python = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    for command in (["sh", "-ec", shell], [sys.executable, "-c", python]):
        environment = {"HOME": str(tmp_path), "PATH": programs}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    assert "DeformConv" in op_types(onnx.load(path))
    alpha = np.array(Image.open(tmp_path / "cutout.png").getchannel("A"))
    assert alpha[30:70, 70:130].min() > 250
    assert alpha[10:90, 10:45].max() < 5
