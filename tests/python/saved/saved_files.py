"""Writes one of each kind of file that users store: `python saved_files.py FOLDER`.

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

IMAGE, OFFSET, MASK = (1, 2, 3, 4), (1, 8, 2, 3), (1, 4, 2, 3)
CONV = (2, 2, 2, 1, 0)
LEVELS = torch.tensor([[2, 3]])
# Each class has the arguments of its constructor, and those of a call. A tuple is a tensor's shape.
LAYERS = {
    deformkit.DeformAggregate2d: ((4, 2, 2, 1, 1, 2), [(1, 2, 3, 4)]),
    deformkit.MultiScaleDeformAttn: ((4, 2, 1, 2), [(1, 3, 4), (1, 6, 4), (1, 3, 1, 2), LEVELS]),
    deformkit.DeformConv1d: (CONV, [(1, 2, 4), (1, 2, 3), (1, 2, 3)]),
    deformkit.DeformConv2d: (CONV, [IMAGE, OFFSET, MASK]),
    deformkit.DeformConv3d: (CONV, [(1, 2, 2, 2, 3), (1, 24, 1, 1, 2), (1, 8, 1, 1, 2)]),
    deformkit.PackedDeformConv1d: (CONV, [(1, 2, 4)]),
    deformkit.PackedDeformConv2d: (CONV, [IMAGE]),
    deformkit.PackedDeformConv3d: ((2, 2, (1, 2, 1)), [(1, 2, 2, 2, 3)]),
    basicsr.DeformConv: (CONV, [IMAGE, OFFSET]),
    basicsr.DeformConvPack: (CONV, [IMAGE]),
    basicsr.ModulatedDeformConv: (CONV, [IMAGE, OFFSET, MASK]),
    basicsr.ModulatedDeformConvPack: (CONV, [IMAGE]),
    dcn_v2.DCNv2: (CONV, [IMAGE, OFFSET, MASK]),
    dcn_v2.DCN: (CONV, [IMAGE]),
    dcnv3.DCNv3: ((4, 3, None, 1, 1, 1, 1, 1.0, "GELU", "LN", True), [(1, 2, 3, 4)]),
    dcnv4.DCNv4: ((4, 3, 1, 1, 1, 1, 1.0, 3, True), [(1, 4, 4)]),
    dcnv4.FlashDeformAttn: ((4, 1, 2, 2), [(1, 3, 4), (1, 3, 1, 2), (1, 6, 4), LEVELS, None]),
    mmcv.DeformConv2d: (CONV, [IMAGE, OFFSET]),
    mmcv.DeformConv2dPack: (CONV, [IMAGE]),
    mmcv.ModulatedDeformConv2d: (CONV, [IMAGE, OFFSET, MASK]),
    mmcv.ModulatedDeformConv2dPack: (CONV, [IMAGE]),
    mmcv.MultiScaleDeformableAttention: (
        (4, 2, 1, 2),
        [(6, 1, 4), *[None] * 5, (1, 6, 1, 2), LEVELS],
    ),
}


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
    inputs = [torch.rand(value) if isinstance(value, tuple) else value for value in arguments]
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
