"""The front end: from a spec file to a checked program."""

from dataclasses import dataclass

from optdsl.check import Finder, check
from optdsl.diagnostics import Diagnostic, Log
from optdsl.diagnostics.source import Source
from optdsl.frontend.files import find_on_disk, read_source, source_from_text
from optdsl.ir import Program

__all__ = ["Analysis", "Finder", "analyse", "find_on_disk", "read_source", "source_from_text"]


@dataclass(frozen=True)
class Analysis:
    """`program` is None for a file that holds only functions, or only a `wrapper`."""

    program: Program | None
    warnings: tuple[Diagnostic, ...]
    wrapper: Program | None = None


def analyse(source: Source, find: Finder = find_on_disk) -> Analysis:
    """Raises a SpecError with every error that was found."""
    log = Log()
    program = check(source, find, log)
    return Analysis(None, log.warnings, program) if program and program.is_wrapper else Analysis(program, log.warnings)
