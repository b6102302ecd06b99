"""`optdsl check`: reports the errors and warnings of specs, and writes nothing."""

import argparse
from collections import Counter
from pathlib import Path

from optdsl.diagnostics import SpecError
from optdsl.tools import console, naming
from optdsl.tools.console import counted
from optdsl.tools.reading import read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", type=Path, metavar="SPEC", help=naming.HELP)
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")


def run(arguments: argparse.Namespace) -> int:
    found = Counter[str]()
    for spec in arguments.specs:
        try:
            diagnostics = read_spec(spec).warnings
        except SpecError as failure:
            console.diagnose(failure)
            diagnostics = failure.diagnostics
        found.update(diagnostic.severity for diagnostic in diagnostics)
    summary = ", ".join(counted(number, severity) for severity, number in sorted(found.items()))
    print(f"checked {counted(len(arguments.specs), 'spec')}: {summary or 'no problems'}")
    return 1 if found["error"] or (arguments.strict and found) else 0
