"""Switches another project's own operators to ours. Each project has a file."""
