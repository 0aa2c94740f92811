"""The modules that we know, each with its rule in `projects`, as "file.NAME".

An enabled environment reads this file as Python starts, so it imports nothing. In a name, a "*" is
any text, and a leading "*." any package or none: research code is copied from tree to tree.
"""

# Compiled modules. Where one is missing or does not load, a stand-in takes its place.
EXTENSIONS = {
    "MultiScaleDeformableAttention": "research.ATTENTION_EXTENSION",
    "*.groundingdino._C": "research.ATTENTION_EXTENSION",
    "ape._C": "research.APE_EXTENSION",
    "detrex._C": "research.DETREX_EXTENSION",
    "DCNv3": "research.DCNV3_EXTENSION",
    "dcn_v2": "research.DCN_V2_PACKAGE",
    "*.ops.dcn.deform_conv_ext": "research.CONV_EXTENSION",
    "*.ops.dcn.deform_conv_cuda": "research.CONV_EXTENSION",
    "*.ops.dcn.deform_pool_cuda": "research.EMPTY_EXTENSION",
    "maskrcnn_benchmark._C": "research.GLIP_EXTENSION",
    "DCNv4": "dcnv4.PACKAGE",
    "DCNv4.ext": "dcnv4.EXTENSION",
    "mmcv._ext": "mmcv.EXTENSION",
}

# The plain-PyTorch forms of the extensions' kernels.
PLAIN_FUNCTIONS = (
    "ms_deform_attn_core_pytorch",
    "multi_scale_deformable_attn_pytorch",
    "dcnv3_core_pytorch",
)
_ATTENTION = tuple(f"def {name}" for name in PLAIN_FUNCTIONS[:2])

# Python modules. Unrelated ones share some of these names, so a rule may be followed by texts of
# which the source must hold one. The first match counts.
MODULES: dict[str, tuple[str, ...]] = {
    "torchvision.ops.deform_conv": ("torchvision.OPERATOR",),
    "torchvision.ops.misc": ("torchvision.MISC",),
    "transformers.models.*.modeling_*": (
        "transformers.MODEL",
        "class MultiScaleDeformableAttention(",
        "def multi_scale_deformable_attention",
    ),
    "mmcv.ops": ("mmcv.OPS",),
    "mmcv.ops.deform_conv": ("mmcv.FUNCTIONS",),
    "mmcv.ops.modulated_deform_conv": ("mmcv.FUNCTIONS",),
    "mmcv.ops.multi_scale_deform_attn": ("mmcv.FUNCTIONS",),
    "ultralytics.nn.modules.utils": ("research.FUNCTIONS",),
    "detrex.layers.dcn_v3": ("research.FUNCTIONS",),
    "detectron2.layers.deform_conv": ("research.DETECTRON2",),
    "detectron2.evaluation.fast_eval_api": ("research.DETECTRON2_EVALUATOR",),
    "basicsr.archs.basicvsrpp_arch": ("research.BASICVSR",),
    "DCNv4.functions.dcnv4_func": ("dcnv4.FUNCTIONS",),
    "DCNv4.functions.flash_deform_attn_func": ("dcnv4.FUNCTIONS",),
    "*deform_attn*": ("research.FUNCTIONS", *_ATTENTION, "class MSDeformAttnFunction"),
    "*.utils": ("research.FUNCTIONS", *_ATTENTION, "def deformable_attention_core_func"),
    "*.dcnv3_func": ("research.FUNCTIONS", "def dcnv3_core_pytorch", "class DCNv3Function"),
    "*.dcn_v2": ("research.DCN_V2", "dcn_v2_forward", "dcn_v2_cuda_forward"),
    "*.dcn_v2_func": ("research.DCN_V2", "dcn_v2_forward", "dcn_v2_cuda_forward"),
    "*.deform_conv": ("research.FUNCTIONS", "class DeformConvFunction"),
    "fvcore.nn.flop_count": ("counters.FVCORE",),
    "thop.profile": ("counters.THOP",),
    "ptflops.pytorch_ops": ("counters.PTFLOPS_LAYERS",),
    "ptflops.aten_ops": ("counters.PTFLOPS_OPERATORS",),
}


def project_of(rule: str) -> str:
    return rule.partition(".")[0]


PROJECTS = sorted({project_of(row[0]) for row in MODULES.values()})
_PATTERNS = [(name, name.split("*")) for name in (*EXTENSIONS, *MODULES) if "*" in name]


def entries_for(module: str) -> list[str]:
    """Matches by hand, because importing fnmatch would slow every start of Python."""
    entries = [module] if module in EXTENSIONS or module in MODULES else []
    for name, parts in () if module.startswith("deformkit.") else _PATTERNS:
        has_ends = module.startswith(parts[0]) and f".{module}".endswith(parts[-1])
        if has_ends and all(part in module for part in parts[1:-1]):
            entries.append(name)
    return entries


def rule_for(module: str, file: str | None) -> str | None:
    """For a module that exists. Python in an extension's place is not ours to replace."""
    is_source = file is not None and file.endswith((".py", ".pyc"))
    for entry in entries_for(module):
        if entry in EXTENSIONS and not is_source:
            return EXTENSIONS[entry]
        if entry in MODULES and file is not None and is_source:
            rule, *marks = MODULES[entry]
            if not marks or _holds(file, marks):
                return rule
    return None


def _holds(file: str, marks: list[str]) -> bool:
    try:
        with open(file, "rb") as stream:
            source = stream.read()
    except OSError:
        # It lies in an archive, such as a frozen program's.
        return True
    return any(mark.encode() in source for mark in marks)
