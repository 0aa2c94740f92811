"""Every config of mmdetection with a deformable layer gets its kernels. See `make test-projects`.

The GPU's path cannot be run without one, so it is read: from each type that a config names,
through every class and function that their source mentions, to the calls of mmcv's extension. That
counts branches which a config never takes, and so errs towards too many kernels.
"""

import ast
import collections
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from mmengine import Config

import deformkit
from compat_support import results
from deformkit.compat._detection import MMCV_KERNELS
from detection_support import on_our_kernels
from support import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")

MMDET, MMCV = (Path(importlib.util.find_spec(name).origin).parent for name in ("mmdet", "mmcv"))
CONFIGS = MMDET / ".mim/configs"
# These inherit from mmpretrain, or from a file that the release lacks. None has a deformable layer.
UNREADABLE = re.compile(
    r"cspnext-.*_in1k|bytetrack_.*mot17halftrain_test-mot17test|faster-rcnn_.*_mot(17train|20).*"
)
# The patch has these from deformkit's own operators.
OWN_KERNELS = ("deform_conv_", "modulated_deform_conv_", "ms_deform_attn_")


def built_from(type_name):
    return [("mmdet", type_name), ("mmcv", type_name)]


def mentions(definition, global_names):
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="ext_module"), attr=kernel):
                yield "_ext", kernel
            case ast.Name(id=name) if name in global_names and name != "ext_module":
                yield global_names[name]
            # A part that is built by name: dict(type="X"), {"type": "X"} or pop("type", "X").
            case ast.keyword(arg="type", value=ast.Constant(value=name)):
                yield from built_from(name)
            case ast.Dict(keys=[ast.Constant(value="type"), *_], values=[ast.Constant(name), *_]):
                yield from built_from(name)
            case ast.Call(args=[ast.Constant(value="type"), ast.Constant(value=name)]):
                yield from built_from(name)


def names_of(statement):
    """What a module's statement defines, with the names under which it is registered."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            yield name
        case ast.FunctionDef() | ast.ClassDef():
            yield statement.name
            for call in statement.decorator_list:
                if "register_module" in ast.unparse(call):
                    yield from (n.value for n in ast.walk(call) if isinstance(n, ast.Constant))
        case ast.If() | ast.Try():
            for inner in statement.body + statement.orelse:
                yield from names_of(inner)


def global_names_of(tree, package):
    names = {name: (package, name) for statement in tree.body for name in names_of(statement)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            source = package if node.level else node.module.partition(".")[0]
            names |= {alias.asname or alias.name: (source, alias.name) for alias in node.names}
    return names


@functools.cache
def source_graph():
    """What each (package, name) mentions. Namesakes within a package are merged."""
    graph = collections.defaultdict(set)
    for package in (MMDET, MMCV):
        for file in package.rglob("*.py"):
            if file.relative_to(package).parts[0] in (".mim", "configs"):
                continue
            tree = ast.parse(file.read_text())
            global_names = global_names_of(tree, package.name)
            for statement in tree.body:
                for name in names_of(statement):
                    graph[package.name, name].update(mentions(statement, global_names))
    return graph


def kernels_of(types):
    reached, fresh = set(), {name for type_name in types for name in built_from(type_name)}
    while fresh:
        reached |= fresh
        fresh = set().union(*(source_graph()[name] for name in fresh)) - reached
    return {name for package, name in reached if package == "_ext"}


def values_of(key, config):
    if isinstance(config, dict):
        if isinstance(config.get(key), str):
            yield config[key].rpartition(".")[2]
        config = list(config.values())
    if isinstance(config, list | tuple):
        for part in config:
            yield from values_of(key, part)


@pytest.fixture(scope="module")
def deformable():
    """Each such config and its kernels, by its folder and name."""
    found = {}
    for file in sorted(CONFIGS.rglob("*.py")):
        if "_base_" in file.parts or UNREADABLE.fullmatch(file.stem):
            continue
        config = Config.fromfile(file, import_custom_modules=False).to_dict()
        kernels = kernels_of(values_of("type", config))
        if any("deform" in kernel for kernel in kernels):
            found[f"{file.parent.name}/{file.stem}"] = (config, kernels)
    return found


def test_every_kernel_is_supplied(deformable):
    missing = collections.defaultdict(list)
    for name, (config, kernels) in deformable.items():
        assert set(values_of("pool_mode", config)) <= {"avg"}, name
        for kernel in kernels - MMCV_KERNELS.keys():
            if not kernel.startswith(OWN_KERNELS):
                missing[kernel].append(name)
    assert not missing


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("deformable_detr/deformable-detr_r50_16xb2-50e_coco", "sigmoid_focal_loss_backward"),
        ("dino/dino-4scale_r50_8xb2-12e_coco", "ms_deform_attn_backward"),
        ("guided_anchoring/ga-retinanet_r50_fpn_1x_coco", "masked_col2im_forward"),
        ("dcn/faster-rcnn_r50_fpn_dpool_1x_coco", "deform_roi_pool_backward"),
        ("dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco", "roi_align_backward"),
        ("vfnet/vfnet_r50_fpn_1x_coco", "nms"),
        ("centripetalnet/centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco", "softnms"),
    ],
)
def test_the_survey_finds_what_is_known(name, kernel, deformable):
    assert kernel in deformable[name][1]


def test_the_survey_finds_kernels_that_are_not_supplied():
    assert kernels_of(["ScoreHLRSampler"]) - MMCV_KERNELS.keys() == {"nms_match"}
    assert kernels_of(["RoIPool"]) == {"roi_pool_forward", "roi_pool_backward"}


@pytest.mark.parametrize("options", [{}, {"gamma": 1.5, "alpha": 0.5, "avg_factor": 7}])
def test_the_focal_loss_for_a_gpu_is_that_for_a_cpu(options, monkeypatch):
    with deformkit.patch():
        from mmdet.models.losses import focal_loss

    ours = on_our_kernels("focal_loss").sigmoid_focal_loss
    monkeypatch.setattr(focal_loss, "_sigmoid_focal_loss", ours)
    logits, labels = 8 * torch.randn(60, 5, dtype=torch.float64), torch.arange(60) % 6
    one_hot, weight = torch.nn.functional.one_hot(labels)[:, :5], torch.rand(60)
    expected = results(focal_loss.py_sigmoid_focal_loss, logits, one_hot, weight=weight, **options)
    found = results(focal_loss.sigmoid_focal_loss, logits, labels, weight=weight, **options)
    for name, tensor in expected.items():
        assert_near(found[name], tensor, name)
