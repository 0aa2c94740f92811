"""Gives emulated GPUs to every Python process that has this folder on its PYTHONPATH.

DEFORMKIT_EMULATED names the build's folder for one way of calling the kernels: `binding` or
`c_api`, in tests/cuda/pytorch. The package runs unchanged, and only finds other libraries.
"""

import ctypes
import os
import sys
from pathlib import Path

LIBRARIES = Path(os.environ["DEFORMKIT_EMULATED"]).resolve()


class LibraryFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "deformkit":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs))
        # Without the binding's libraries, the package calls the C API as on an old PyTorch.
        folders = spec.submodule_search_locations
        kept = folders if LIBRARIES.name == "binding" else [str(Path(spec.origin).parent)]
        spec.submodule_search_locations = [str(LIBRARIES), *kept]
        return spec


# Before PyTorch, whose calls then reach this library and not NVIDIA's.
ctypes.CDLL(str(LIBRARIES.parent / "libcuda.so.1"), os.RTLD_GLOBAL)
sys.meta_path.insert(0, LibraryFinder)

import aten_on_host  # noqa: E402

aten_on_host.install()
