"""Deformable convolution in 1, 2 and 3 dimensions. A call starts in functions.py."""
