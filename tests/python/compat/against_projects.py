"""`patch()` on heavy packages. `make test-projects` installs them and runs this file."""

import pickle
from pathlib import Path

import pytest
import torch

import deformkit
import mutants
from callers import LEVELS, STARTS
from compat_support import assert_same, our_operators, randomise, results
from support import jit, run_python

pytestmark = pytest.mark.filterwarnings("error:deformkit left")

ATTENTION = "multi_scale_deform_attn"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    for name, value in {**settings, "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("pooling", [None, "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"])
def test_faster_rcnn_with_dcnv2_trains_and_infers_on_mmcv_lite(pooling):
    with deformkit.patch():
        import mmdet
        from mmdet.registry import MODELS
        from mmdet.structures import DetDataSample
        from mmdet.utils import register_all_modules
        from mmengine import Config
        from mmengine.optim import OptimWrapper
        from mmengine.structures import InstanceData

        register_all_modules()
        file = ".mim/configs/dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py"
        config = Config.fromfile(Path(mmdet.__file__).parent / file).model
        config.backbone.update(init_cfg=None, base_channels=8, stem_channels=8, norm_eval=False)
        config.neck.in_channels = [32, 64, 128, 256]
        config.train_cfg.rcnn.sampler.num = config.test_cfg.rpn.max_per_img = 16
        config.test_cfg.rcnn.score_thr = 0
        if pooling:
            layer = {"type": pooling, "output_size": 7, "output_channels": 256}
            config.roi_head.bbox_roi_extractor.roi_layer = layer | {"deform_fc_channels": 8}
        model = MODELS.build(config)

        def batch():
            sample = DetDataSample(metainfo={"img_shape": (96, 96), "scale_factor": (1, 1)})
            boxes = torch.tensor([[10.0, 20, 70, 80]])
            sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([3]))
            return {"inputs": [255 * torch.rand(3, 96, 96)], "data_samples": [sample]}

        offsets = {name: p for name, p in model.named_parameters() if "offset" in name}
        before = {name: parameter.clone() for name, parameter in offsets.items()}
        optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), 0.01))
        assert model.train_step(batch(), optimizer)["loss"].isfinite()
        moved = [name for name in offsets if not offsets[name].equal(before[name])]
        assert any("conv_offset" in name for name in moved)
        assert any("offset_fc" in name for name in moved) == bool(pooling)

        model = pickle.loads(pickle.dumps(model)).eval()
        with torch.no_grad():
            operators = set(our_operators(model.test_step, batch()))
            boxes = model.test_step(batch())[0].pred_instances.bboxes
        assert operators == {"deform_conv2d"}
        assert len(boxes) and boxes.isfinite().all()


def check_attention(layer, call):
    """`call` takes the layer, the query, the reference points and the value."""
    layer = randomise(layer).double()
    tensors = [torch.rand(shape).double() for shape in ((2, 5, 16), (2, 5, 2, 4), (2, 23, 16))]
    expected = results(lambda *t: call(layer, *t), *tensors)
    with deformkit.patch():
        layer = pickle.loads(pickle.dumps(layer))
        assert our_operators(call, layer, *tensors) == [ATTENTION]
        assert_same(results(lambda *t: call(layer, *t), *tensors), expected)
    assert our_operators(call, layer, *tensors) == []


def test_ultralytics():
    from ultralytics.nn.modules import MSDeformAttn

    def call(layer, query, references, value):
        return layer(query, references[:, :, :1], value, LEVELS.tolist())

    check_attention(MSDeformAttn(16, 2, 2, 3), call)


def test_rfdetr(monkeypatch):
    # It scripts its losses as it is imported, under a name that newer PyTorch releases lack.
    monkeypatch.setattr(torch.jit, "script", jit.script, raising=False)
    from rfdetr.models.ops.modules import MSDeformAttn

    check_attention(MSDeformAttn(16, 2, 2, 3), lambda layer, *t: layer(*t, LEVELS, STARTS))


def test_groundingdino():
    from groundingdino.models.GroundingDINO.ms_deform_attn import MultiScaleDeformableAttention

    def call(layer, query, references, value):
        return layer(query, value=value, reference_points=references, spatial_shapes=LEVELS)

    check_attention(MultiScaleDeformableAttention(16, 2, 2, 3, batch_first=True), call)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ultralytics.nn.modules.utils", "multi_scale_deformable_attn_pytorch"),
        ("rfdetr.models.ops.functions.ms_deform_attn_func", "ms_deform_attn_core_pytorch"),
        (
            "groundingdino.models.GroundingDINO.ms_deform_attn",
            "multi_scale_deformable_attn_pytorch",
        ),
        ("mmcv.ops.deform_conv", "DeformConv2dFunction"),
        ("mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"),
    ],
)
def test_a_copy_is_switched_and_no_mutant_is(module, name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.jit, "script", jit.script, raising=False)
    mutants.check_known_function(module, name, tmp_path)


@pytest.mark.parametrize("modules", ["DCNv3, pkg_resources", "pkg_resources, DCNv3"])
def test_internimage_can_read_the_extensions_version(modules):
    code = f"""
        import deformkit
        deformkit.patch()
        import {modules}
        print(float(pkg_resources.get_distribution("DCNv3").version))
    """
    assert run_python(code) == "1.1\n"
