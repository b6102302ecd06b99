"""The front end: from a spec file to a checked program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from optdsl.diagnostics import Diagnostic, Log
from optdsl.diagnostics.source import Finder, Source
from optdsl.frontend.files import find_on_disk, read_source, source_from_text

if TYPE_CHECKING:
    from optdsl.ir import Program

__all__ = ["Analysis", "analyse", "find_on_disk", "read_source", "source_from_text"]


@dataclass(frozen=True)
class Analysis:
    """`program` is None for a file that holds only functions, or only a `wrapper`."""

    program: Program | None
    warnings: tuple[Diagnostic, ...]
    wrapper: Program | None = None


def analyse(source: Source, find: Finder = find_on_disk) -> Analysis:
    """Raises a SpecError with every error that was found."""
    from optdsl.check import check  # A spec that is in the cache is only read, and loads no compiler.

    log = Log()
    program = check(source, find, log)
    return Analysis(None, log.warnings, program) if program and program.is_wrapper else Analysis(program, log.warnings)
