"""The commands of `python -m deformkit`."""
