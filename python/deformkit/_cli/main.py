"""The command line: `python -m deformkit COMMAND`."""

import argparse
import os
from collections.abc import Sequence

from deformkit._cli import disable, doctor, enable, libraries
from deformkit._cli.bench import cli as bench
from deformkit._cli.bench import flags
from deformkit.compat._patches.start_up import SUSPENDED

# Each has a docstring and `run(arguments) -> exit status`.
_COMMANDS = {
    "bench": bench,
    "doctor": doctor,
    "enable": enable,
    "disable": disable,
    "libraries": libraries,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m deformkit", allow_abbrev=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(run=module.run)
    flags.add_arguments(commands.choices["bench"])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    if arguments.run is bench.run:
        # In an enabled environment the peers would otherwise run our kernels.
        os.environ[SUSPENDED] = "1"
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
