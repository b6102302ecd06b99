"""The `optdsl` command. It exits with 0 on success, 1 if the work failed, and 2 for a wrong command line."""

import argparse
import sys
from collections.abc import Sequence

from optdsl.output import OutputError
from optdsl.tools import build

_COMMANDS = {"build": (build, "compile specs into packages that export their optimizers")}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="optdsl", description="A compiler for PyTorch optimizers.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (OutputError, OSError) as error:
        print(f"optdsl: error: {error}", file=sys.stderr)
        return 1
