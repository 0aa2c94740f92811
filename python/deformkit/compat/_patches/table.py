"""The modules that we know, each with its rule in `projects`, as "file.NAME".

An enabled environment reads this file as Python starts, so it imports nothing.
"""

# Compiled modules. Where one is missing or does not load, a stand-in takes its place.
EXTENSIONS = {
    "MultiScaleDeformableAttention": "deformable_detr.EXTENSION",
    "*.groundingdino._C": "groundingdino.EXTENSION",
    "detrex._C": "detrex.EXTENSION",
    "mmcv._ext": "mmcv.EXTENSION",
    "DCNv3": "internimage.EXTENSION",
    "DCNv4": "dcnv4.PACKAGE",
    "*.ops.dcn.deform_conv_cuda": "dbnet.EXTENSION",
    "*.ops.dcn.deform_pool_cuda": "dbnet.EXTENSION",
}

# A leading "*." is any package or none, as research code is copied from tree to tree. The first
# match counts.
_MODULES = {
    **EXTENSIONS,
    "torchvision.ops.deform_conv": "torchvision.OPERATOR",
    "transformers.models.*.modeling_*": "transformers.MODEL",
    "mmcv.ops.deform_conv": "mmcv.CONV",
    "mmcv.ops.modulated_deform_conv": "mmcv.MODULATED_CONV",
    "mmcv.ops.multi_scale_deform_attn": "mmcv.ATTENTION",
    "mmcv.ops.roi_align": "mmcv.ROI_ALIGN",
    "mmcv.ops": "mmcv_classes.OPS",
    "mmengine.optim.optimizer.default_constructor": "mmengine.OPTIMIZER",
    "ultralytics.nn.modules.utils": "ultralytics.UTILS",
    "rfdetr.models.ops.functions.ms_deform_attn_func": "rfdetr.FUNCTION",
    "*.zoo.rtdetr.utils": "rtdetr.UTILS",
    "*.zoo.dfine.utils": "rtdetr.UTILS",
    "*.GroundingDINO.ms_deform_attn": "groundingdino.ATTENTION",
    "*.ms_deform_attn_func": "deformable_detr.FUNCTION",
    "*.ms_deform_attn": "deformable_detr.FUNCTION",
    "detrex.layers.multi_scale_deform_attn": "detrex.ATTENTION",
    "detrex.layers.dcn_v3": "detrex.DCNV3",
    "*.dcnv3_func": "internimage.FUNCTION",
    "*.dcn_v2": "dcn_v2.LAYERS",
    "*.DCNv2.dcn_v2_func": "dcn_v2.CENTERNET",
    "*.ops.dcn.deform_conv": "basicsr.CONV",
    "basicsr.archs.basicvsrpp_arch": "basicsr.BASICVSR",
    "*.ops.dcn.functions.deform_conv": "dbnet.CONV",
    "*.ops.dcn.functions.deform_pool": "dbnet.POOL",
    "detectron2.layers.deform_conv": "detectron2.LAYERS",
    "detectron2.evaluation.fast_eval_api": "detectron2.EVALUATOR",
    "fvcore.nn.flop_count": "counters.FVCORE",
    "thop.profile": "counters.THOP",
    "ptflops.pytorch_ops": "counters.PTFLOPS_LAYERS",
    "ptflops.aten_ops": "counters.PTFLOPS_OPERATORS",
}

# What `patch()` covers. The two that it leaves out serve the classes of deformkit.compat.mmcv.
PROJECTS = sorted({rule.split(".")[0] for rule in _MODULES.values()} - {"mmcv_classes", "mmengine"})

_PATTERNS = [(pattern.split("*"), rule) for pattern, rule in _MODULES.items() if "*" in pattern]


def rule_for(module: str) -> str | None:
    """Matches by hand, because importing fnmatch would slow every start of Python."""
    if module in _MODULES or module.startswith("deformkit."):
        return _MODULES.get(module)
    for parts, rule in _PATTERNS:
        has_ends = module.startswith(parts[0]) and f".{module}".endswith(parts[-1])
        if has_ends and all(part in module for part in parts[1:-1]):
            return rule
    return None
