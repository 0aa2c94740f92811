"""Take `enable` back, for all later Python processes of this environment."""

import argparse
import sys

from deformkit._cli.enable import start_up_file


def run(arguments: argparse.Namespace) -> int:
    path = start_up_file()
    try:
        path.unlink()
    except FileNotFoundError:
        print("deformkit was not enabled in this environment.")
    except OSError as error:
        print(f"Cannot remove {path}: {error.strerror}. Ask its owner to.", file=sys.stderr)
        return 1
    else:
        print(f"Disabled for Python processes that start from now on: removed {path}")
    return 0
