"""Reads the specs that a command is given."""

from dataclasses import replace
from pathlib import Path

from optdsl.diagnostics import Diagnostic, SpecError, error, whole_file
from optdsl.frontend import Analysis, analyse
from optdsl.ir import Program
from optdsl.tools import console, naming


def read_spec(spec: Path) -> Analysis:
    """Prints the spec's warnings, and raises its errors."""
    source = naming.source_named(spec)

    def placed(fault: Diagnostic) -> Diagnostic:
        """No file holds a name with brackets, so a fault in the brackets themselves is on no line."""
        is_in_name = naming.has_brackets(spec) and fault.span.source == source
        return replace(fault, span=whole_file(str(spec))) if is_in_name else fault

    try:
        analysis = analyse(source)
    except SpecError as failure:
        raise SpecError(map(placed, failure.diagnostics)) from None
    for warning in analysis.warnings:
        console.diagnose(placed(warning))
    return analysis


def read_optimizer(spec: Path) -> Program:
    analysis = read_spec(spec)
    if analysis.wrapper:
        advice = f"say what it wraps, as in '{spec.stem}[adamw]'"
        raise error(whole_file(str(spec)), "this file defines only a wrapper", advice)
    if analysis.program is None:
        raise error(whole_file(str(spec)), "this file defines no optimizer")
    return analysis.program
