"""Print the paths of the libraries that a LibTorch program needs, one to a line.

The CPU library comes first. The CUDA library follows if this PyTorch can load it.
"""

import argparse
import sys

from deformkit._runtime.library import load_failure, loaded_libraries


def run(arguments: argparse.Namespace) -> int:
    if (failure := load_failure("cpu")) is not None:
        print(f"deformkit has no library to link, because {failure}.", file=sys.stderr)
        return 1
    print(*loaded_libraries(), sep="\n")
    return 0
