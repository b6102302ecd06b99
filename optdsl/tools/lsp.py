"""`optdsl lsp`: runs the language server, which an editor talks to over standard input and output."""

import argparse
import signal
import sys
from importlib.util import find_spec

from optdsl.tools.console import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="only say whether the server is installed")


def run(arguments: argparse.Namespace) -> int:
    if find_spec("pygls") is None:
        raise CommandError("the language server needs pygls. In a clone of optdsl, run: pip install '.[lsp]'")
    if arguments.check:
        print("the language server is installed")
        return 0
    from optdsl.lsp.server import Server

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the thread that reads standard input.
    server = Server()
    server.start_io(stdout=open(sys.stdout.fileno(), "wb", closefd=False))  # noqa: SIM115  # The server closes it.
    return 0 if server.was_shut_down else 1  # As the protocol asks.
