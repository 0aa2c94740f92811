"""Writes one of each kind of file that users store.

    PYTHONPATH=../helpers python saved_files.py FOLDER

A release that stores something new adds a folder, written by that release on the oldest PyTorch,
as every later one reads its files. A folder never changes afterwards. format_1 is from commit
d4b9e08 (0.1.0) and format_2 from 5d29d4d (0.2.0), both on PyTorch 2.10.
"""

import io
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

import deformkit
from deformkit.compat import basicsr, dcn_v2, dcnv3, dcnv4, mmcv
from layer_cases import CONV, IMAGE, LAYERS, layer_inputs


def public_members():
    """Every public class and function, by its public path."""
    for module in (deformkit, deformkit.compat, basicsr, dcn_v2, dcnv3, dcnv4, mmcv):
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                yield f"{module.__name__}.{name}", member


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = deformkit.PackedDeformConv1d(2, 2, 1)
        self.image = deformkit.PackedDeformConv2d(2, 2, 2, max_offset=1)
        self.volume = deformkit.PackedDeformConv3d(2, 2, 1)

    def forward(self, image, offset, mask, locations, weights):
        pixels = self.image(image).permute(0, 2, 3, 1)
        return (
            self.line(image.flatten(2)),
            self.volume(image.unsqueeze(2)),
            deformkit.deform_aggregate2d(pixels, offset, mask, 1),
            deformkit.multi_scale_deform_attn(
                pixels.reshape(1, 6, 1, 2), [(2, 3)], locations, weights
            ),
        )


def randomised(model):
    """A fresh predictor gives zero offsets, which would hide a fault in loading it."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval()


def call_of(model, arguments):
    inputs = layer_inputs(arguments)
    with torch.no_grad():
        return {"inputs": inputs, "output": model(*inputs)}


def save_programs(folder):
    """Returns each one's call. They lose their debugging records, which hold the writer's paths."""
    model = randomised(EveryOperator())
    call = call_of(model, [IMAGE, (1, 2, 3, 2), (1, 2, 3, 1), (1, 2, 1, 1, 2, 2), (1, 2, 1, 1, 2)])
    exported = torch.export.export(model, tuple(call["inputs"]))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, folder / "exported.pt2")

    scripted = io.BytesIO()
    torch.jit.script(model).save(folder / "scripted.pt")
    with zipfile.ZipFile(folder / "scripted.pt") as old, zipfile.ZipFile(scripted, "w") as new:
        for entry in old.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                new.writestr(entry, old.read(entry))
    (folder / "scripted.pt").write_bytes(scripted.getvalue())

    layers = nn.Sequential(randomised(deformkit.PackedDeformConv2d(*CONV)), nn.Tanh())
    torch.save(torch.fx.symbolic_trace(layers), folder / "fx.pt")
    torch.save(deformkit.offset_report(layers, torch.rand(IMAGE)), folder / "report.pt")
    return {"exported": call, "scripted": call, "fx": call_of(layers, [IMAGE])}


def save_all(folder):
    torch.manual_seed(0)
    folder.mkdir()
    members = dict(public_members())
    models = {
        path: randomised(member(*LAYERS[member][0]))
        for path, member in members.items()
        if member in LAYERS
    }
    calls = {path: call_of(model, LAYERS[type(model)][1]) for path, model in models.items()}
    bounded = randomised(deformkit.PackedDeformConv2d(*CONV, max_offset=0.5))
    calls["bounded"] = call_of(bounded, [IMAGE])
    torch.save(bounded, folder / "bounded.pt")
    torch.save(calls | save_programs(folder), folder / "calls.pt")
    torch.save({path: model.state_dict() for path, model in models.items()}, folder / "states.pt")
    torch.save(models, folder / "models.pt")
    torch.save(members, folder / "names.pt")


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
