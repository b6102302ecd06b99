"""Reads the specs that a command is given."""

from pathlib import Path

from optdsl.diagnostics import error, whole_file
from optdsl.frontend import Analysis, analyse, read_source
from optdsl.ir import Program
from optdsl.tools import console


def read_spec(path: Path) -> Analysis:
    """Prints the spec's warnings, and raises its errors."""
    analysis = analyse(read_source(path))
    for warning in analysis.warnings:
        console.diagnose(warning)
    return analysis


def read_optimizer(path: Path) -> Program:
    analysis = read_spec(path)
    if wrapper := analysis.wrapper:
        advice = f"try it in a spec of its own: 'optimizer Mine({wrapper.name}[AdamW]): pass', with both imported"
        raise error(whole_file(str(path)), "this file defines only a wrapper", advice)
    if analysis.program is None:
        raise error(whole_file(str(path)), "this file defines no optimizer")
    return analysis.program
