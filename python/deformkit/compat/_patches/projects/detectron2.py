"""detectron2's deformable layers.

Only two modules see a stand-in for `_C`, as others rely on its absence to take another way.
"""

from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.rule import Rule
from deformkit.compat._patches.stand_ins import is_stand_in
from deformkit.compat.basicsr import deform_conv, modulated_deform_conv


def _evaluate_with_pycocotools(changes: Changes) -> None:
    """Mask2Former needs this module to import. This is detectron2's own fallback, and for good."""
    if is_stand_in(vars(changes.module).get("_C")):
        vars(changes.module)["COCOeval_opt"] = changes.module.COCOeval


EVALUATOR = Rule(borrows="detectron2._C", also=_evaluate_with_pycocotools)
LAYERS = Rule(
    applies={"_DeformConv": deform_conv, "_ModulatedDeformConv": modulated_deform_conv},
    # Off CUDA, its v1 function calls torchvision's kernel.
    infers_anywhere=True,
    borrows="detectron2._C",
    dummies=["DeformConv", "ModulatedDeformConv", "deform_conv", "modulated_deform_conv"],
)
