"""Reads the specs that a command is given."""

from pathlib import Path

from optdsl.diagnostics import error, whole_file
from optdsl.diagnostics.source import Source
from optdsl.frontend import Analysis, analyse
from optdsl.ir import Program
from optdsl.tools import console
from optdsl.tools.naming import source_named


def read_spec(source: Source) -> Analysis:
    """Prints the spec's warnings, and raises its errors."""
    analysis = analyse(source)
    for warning in analysis.warnings:
        console.diagnose(warning)
    return analysis


def read_optimizer(spec: Path) -> Program:
    analysis = read_spec(source := source_named(spec))
    if analysis.wrapper:
        advice = f"say what it wraps, as in '{spec}[adamw]'"
        raise error(whole_file(source.path), "this file defines only a wrapper", advice)
    if analysis.program is None:
        raise error(whole_file(source.path), "this file defines no optimizer")
    return analysis.program
