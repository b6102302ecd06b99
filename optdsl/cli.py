"""The `optdsl` command. It exits with 0 on success, 1 if the work failed, and 2 for a wrong command line."""

import argparse
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from optdsl.common.output import OutputError
from optdsl.diagnostics import SpecError
from optdsl.tools import console

# Each is a module of `optdsl.tools`, with `add_arguments` and `run`.
_COMMANDS = {
    "new": "write a starter spec",
    "check": "report the errors and warnings of specs",
    "fmt": "rewrite specs in the one style",
    "verify": "test every back end, and another implementation, against the interpreter",
    "explain": "show a spec's stages, state and levels, and the bytes that it moves",
    "bench": "time the back ends, and another implementation",
    "build": "compile specs into packages that export their optimizers",
    "lsp": "run the language server for an editor",
}
# What a shell reports for a program that these signals ended.
_INTERRUPTED, _PIPE_CLOSED = 128 + signal.SIGINT, 141


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        # The process is ours. At the usual threshold, collecting takes a sixth of a build and frees next to nothing.
        gc.set_threshold(100_000)
    # A name that the terminal's encoding lacks must not end the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except SpecError as error:
        console.diagnose(error)
        return 1
    except (console.CommandError, OutputError, OSError) as error:
        console.error(error)
        return 2 if isinstance(error, console.UsageError) else 1


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="optdsl",
        description="A compiler for PyTorch optimizers.",
        epilog="'optdsl COMMAND --help' describes a command. The exit status is 0 on success, 1 if the work failed, "
        "and 2 for a wrong command line.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", title="commands")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        # Only the command that runs is imported, so that the quick ones stay quick.
        if name in argv[:1]:
            module = importlib.import_module(f"optdsl.tools.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if arguments.version:
        print(f"optdsl {importlib.import_module('importlib.metadata').version('optdsl')}")
        return 0
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    return int(arguments.run(arguments))
