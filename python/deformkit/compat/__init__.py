"""Replacements for other libraries' deformable layers, one submodule for each library."""

from deformkit.compat import basicsr, dcn_v2, dcnv3, dcnv4, mmcv
from deformkit.compat._legacy_view import legacy_offset_view

__all__ = ["basicsr", "dcn_v2", "dcnv3", "dcnv4", "legacy_offset_view", "mmcv"]
