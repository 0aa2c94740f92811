"""Deformable convolution and its relatives."""
