"""Print the paths of the libraries that a LibTorch program needs, one to a line.

The CPU library comes first. The CUDA library follows if this PyTorch can load it.
"""

import argparse
import sys

from deformkit._runtime.library import load_failure, loaded_libraries
from deformkit._torch_version import LIBTORCH, shortfall


def run(arguments: argparse.Namespace) -> int:
    if not loaded_libraries():
        cause = shortfall(LIBTORCH) or load_failure("binding")
        print(f"deformkit has no library to link, because {cause}.", file=sys.stderr)
        return 1
    print(*loaded_libraries(), sep="\n")
    return 0
