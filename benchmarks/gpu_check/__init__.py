"""The check on a GPU, which tools/gpu_check.sh starts."""
