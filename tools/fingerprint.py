"""Compares a project's function with deformkit's forms, both passes, and prints its fingerprint.

    python tools/fingerprint.py models.ops.functions.ms_deform_attn_func.MSDeformAttnFunction

The line that it prints goes into python/deformkit/compat/_patches/checked.txt. Read the function
first: the examples cannot show an edit that acts only at other sizes, under a flag or in training.
"""

import argparse
import inspect
import pkgutil
import sys
import warnings

import deformkit
from deformkit.compat._patches import known
from deformkit.compat._patches.fingerprint import Version


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", help="dotted names, importable from this folder")
    names = parser.parse_args().names
    sys.path.insert(0, "")
    warnings.filterwarnings("ignore", "deformkit left")
    # The patch supplies the extensions that the modules import.
    with deformkit.patch():
        members = [inspect.unwrap(pkgutil.resolve_name(name)) for name in names]
    for name, member in zip(names, members, strict=True):
        version, form = Version(member, known.KERNELS), known.agreeing_form(member)
        if form is None or not version.has_source:
            cause = "agrees with none of the forms" if form is None else "lacks some of its source"
            print(f"{name} {cause}.", file=sys.stderr)
            return 1
        if isinstance(member, type) and "cast_inputs" in inspect.getsource(member):
            form += "_in_float32"
        print(version.fingerprint, form, name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
