"""DBNet, whose functions are BasicSR's. Its two extensions need only be importable."""

from deformkit.compat._patches import stand_ins
from deformkit.compat._patches.changes import Changes
from deformkit.compat._patches.projects import basicsr
from deformkit.compat._patches.rule import Rule


def _explain_pooling(changes: Changes) -> None:
    """On the CPU, the original raises an error with no text."""
    if stand_ins.is_stand_in(vars(changes.module).get("deform_pool_cuda")):
        cause = "the full build of deform_pool_cuda"
        pooling = stand_ins.unsupplied("Position-sensitive RoI pooling", cause)
        changes.replace_everywhere("deform_roi_pooling", pooling)


EXTENSION = Rule()
CONV = basicsr.CONV
POOL = Rule(also=_explain_pooling)
