"""Hugging Face's models. Each model's file has its own copy of the attention."""

from deformkit.compat._patches.rule import Rule

MODEL = Rule(
    names=(
        "MultiScaleDeformableAttention.forward",
        "multi_scale_deformable_attention",
        "multi_scale_deformable_attention_v2",
    ),
    exports_ours=True,
)
