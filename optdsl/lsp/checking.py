"""Checks open specs, and keeps each result until the spec or one of its imports changes."""

import logging
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath

from optdsl.check import draft, finish
from optdsl.diagnostics import Diagnostic, Log, SpecError, whole_file
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import source_from_text
from optdsl.ir import Program
from optdsl.lsp.files import Files
from optdsl.lsp.mending import mended, mending
from optdsl.syntax.unfinished import statements_of

_logger = logging.getLogger(__name__)
# What an import gave: a file, none, or the reasons why it can't be read.
_Found = Source | None | tuple[Diagnostic, ...]


@dataclass(frozen=True)
class Problem:
    """A diagnostic at a place in the open file. `related` has the other places that explain it."""

    span: Span
    message: str
    is_error: bool = True
    related: tuple[tuple[Span, str], ...] = ()


@dataclass
class Checked:
    """`program` lacks whatever has an error. `imports` has what each file found under each name that it imports."""

    text: str
    problems: list[Problem] = field(default_factory=list)
    program: Program | None = None
    is_mended: bool = False  # Whether `program` is made from the statements that parse, since some don't.
    imports: dict[tuple[str, Source], _Found] = field(default_factory=dict)

    def find(self, files: Files, module: str, importer: Source) -> Source | None:
        """Finds an import, and notes that this result depends on it."""
        found = self.imports[module, importer] = _found(files, module, importer)
        if isinstance(found, tuple):
            raise SpecError(found)
        return found


class OutdatedError(Exception):
    """A check has stopped, since the editor no longer has the text that it was for."""


class _LogUntilEdited(Log):
    """The checker calls `catching` for each statement, so that is where an outdated check stops."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._edited = files.edited

    def catching(self, called_from: Span | None = None) -> AbstractContextManager[None]:  # type: ignore[override]
        if self._edited.is_set():
            raise OutdatedError
        return super().catching(called_from)


class Checker:
    """Use it from one thread only. A check raises an OutdatedError if the files are edited before it ends."""

    def __init__(self) -> None:
        self._results: dict[str, Checked] = {}

    def check(self, path: str, text: str, files: Files) -> Checked:
        last = self._results.get(path)
        if last is None or last.text != text or any(_found(files, *key) != x for key, x in last.imports.items()):
            last = self._results[path] = _checked(path, text, files)
        return last

    def program_of(self, source: Source, text: str, files: Files) -> Program | None:
        """As much as can be made of a spec, even if it or one of its imports doesn't parse."""
        checked = self.check(source.path, text, files)
        sources = (each for each in (source, *checked.imports.values()) if isinstance(each, Source))
        if not checked.is_mended and any(mended(each) != each for each in sources):
            with suppress(SpecError):
                find, log = mending(partial(checked.find, files)), _LogUntilEdited(files)
                checked.program = draft(mended(source), find, log, with_reads=True).program
            checked.is_mended = True
        return checked.program

    def keep_only(self, paths: Collection[str]) -> None:
        self._results = {path: each for path, each in self._results.items() if path in paths}


def _checked(path: str, text: str, files: Files) -> Checked:
    checked, log = Checked(text), _LogUntilEdited(files)
    try:
        made = draft(source_from_text(text, path), partial(checked.find, files), log, with_reads=True)
        checked.program = made.program
        finish(made, log)
        diagnostics = log.warnings
    except SpecError as failure:
        diagnostics = failure.diagnostics
    except OutdatedError:
        raise
    except Exception as crash:
        _logger.exception("The checker failed on %s", path)
        advice = "This is a fault of optdsl. The server's log has the traceback."
        diagnostics = (Diagnostic(whole_file(path), f"the checker failed: {crash!r}", advice),)
    checked.problems = [_placed(each, path, checked) for each in diagnostics]
    return checked


def _found(files: Files, module: str, importer: Source) -> _Found:
    try:
        return files.find(module, importer)
    except SpecError as failure:
        return failure.diagnostics


def _placed(diagnostic: Diagnostic, path: str, checked: Checked) -> Problem:
    """A fault in another file is shown at the call that leads to it, or else at the import."""
    span, call, note = diagnostic.span, diagnostic.called_from, diagnostic.note
    related = (*([(call, "in the call made here")] if call else []), *([note] if note else []))
    message = f"{diagnostic.message}\n{diagnostic.advice}".strip()
    problem = Problem(span, message, diagnostic.severity == "error", related)
    if span.source.path == path:
        return problem
    here = next((each for each, _ in related if each.source.path == path), None)
    where = PurePath(span.source.path).name + f":{span.line}" * bool(span.line)
    return replace(
        problem,
        span=here or _import_of(span.source.path, path, checked) or whole_file(path),
        message=f"{where}: {message}",
        related=((span, diagnostic.message), *(each for each in related if each[0] != here)),
    )


def _import_of(other: str, path: str, checked: Checked) -> Span | None:
    """The module's name in the import that leads from the file at `path` to `other`."""
    for (module, importer), found in checked.imports.items():  # The first import of a file comes before its own.
        places = [each.span.source for each in found] if isinstance(found, tuple) else [found] if found else []
        if any(each.path == other for each in places):
            if importer.path != path:
                return _import_of(importer.path, path, checked)
            return next(x[1].span for x in statements_of(importer) if [y.text for y in x[:2]] == ["from", module])
    return None
