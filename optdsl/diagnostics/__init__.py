"""Errors and warnings about a spec, and how they are shown."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

from optdsl.diagnostics import limits
from optdsl.diagnostics.source import Source, Span

_BOLD = "1"
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_EXCERPT_WIDTH = 160


@dataclass(frozen=True)
class Diagnostic:
    """`called_from` is the call that led to a fault inside a function. `note` shows a second place."""

    span: Span
    message: str
    advice: str = ""
    severity: Literal["error", "warning", "note"] = "error"
    called_from: Span | None = None
    note: tuple[Span, str] | None = None

    def __str__(self) -> str:
        return self.render()

    def render(self, colour: bool = False) -> str:
        def paint(text: str, style: str) -> str:
            return f"\x1b[{style}m{text}\x1b[0m" if colour else text

        style = _COLOURS[self.severity]
        place, severity = paint(f"{_place(self.span)}:", _BOLD), paint(f"{self.severity}:", style)
        lines = [f"{place} {severity} {_visible(self.message)}"]
        if self.span.line:
            before, marked, after = _excerpt(self.span)
            carets = f"{'^' * max(1, shown_width(marked))} {_visible(self.advice)}".rstrip()
            lines.append(f"{self.span.line:5} | {before}{marked}{after}".rstrip())
            lines.append(f"{'':5} | {' ' * shown_width(before)}{paint(carets, style)}")
        elif self.advice:
            lines.append(f"{'':5} | {paint(self.advice, style)}")
        if self.called_from:
            lines.append(f"{_place(self.called_from)}: note: in the call made here")
        if self.note:
            lines.append(Diagnostic(*self.note, severity="note").render(colour))
        return "\n".join(lines)


class SpecError(Exception):
    """A spec can't be compiled. `diagnostics` holds every reason that was found."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return self.render()

    def render(self, colour: bool = False) -> str:
        return "\n".join(diagnostic.render(colour) for diagnostic in self.diagnostics)


class AlreadyReported(SpecError):
    """Abandons work that depends on an earlier error, so that one fault gives one message."""

    def __init__(self) -> None:
        super().__init__(())


class LimitError(SpecError):
    """A spec is beyond one of the limits, so checking does not go on."""


def error(span: Span, message: str, advice: str = "", note: tuple[Span, str] | None = None) -> SpecError:
    return SpecError([Diagnostic(span, message, advice, note=note)])


def whole_file(path: str) -> Span:
    """The place of a fault that is on no line."""
    return Span(Source(path, ""), 0, 0, 0, 0)


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str = "") -> str:
    from difflib import get_close_matches  # Only a faulty spec should pay for this import.

    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates) if candidate != name}
    close = get_close_matches(name.lower()[:80], by_lower_case, n=1, cutoff=0.7)
    return f"did you mean '{by_lower_case[close[0]]}'?" if close else otherwise


def listing(words: Iterable[str], last: str = "and") -> str:
    """'a, b and c'."""
    *most, final = words
    return f"{', '.join(most)} {last} {final}" if most else final


class Log:
    """Collects diagnostics. A place is blamed once, however many ranks or calls reach it."""

    def __init__(self) -> None:
        self._errors: dict[Span, Diagnostic] = {}
        self._warnings: dict[Span, Diagnostic] = {}

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return _in_order(self._warnings.values())

    def warn(self, span: Span, message: str, advice: str = "", called_from: Span | None = None) -> None:
        self._warnings.setdefault(span, Diagnostic(span, message, advice, "warning", called_from))

    def error(self, span: Span, message: str, advice: str = "") -> None:
        self._add(Diagnostic(span, message, advice))

    def stop(self, span: Span, message: str, advice: str = "") -> NoReturn:
        raise LimitError([*_in_order(self._errors.values()), Diagnostic(span, message, advice)])

    @contextmanager
    def catching(self, called_from: Span | None = None) -> Iterator[None]:
        """Records the errors that the block raises, and carries on after it."""
        try:
            yield
        except LimitError:
            raise
        except SpecError as failure:
            for diagnostic in failure.diagnostics:
                self._add(replace(diagnostic, called_from=None if called_from == diagnostic.span else called_from))

    @contextmanager
    def retracted_on(self, restart: type[Exception]) -> Iterator[None]:
        """Swallows `restart`, and forgets the errors that the block found before it raised that."""
        errors = dict(self._errors)
        try:
            yield
        except restart:
            self._errors = errors

    def raise_errors(self) -> None:
        if self._errors:
            raise SpecError(_in_order(self._errors.values()))

    def _add(self, diagnostic: Diagnostic) -> None:
        if len(self._errors) == limits.ERRORS and diagnostic.span not in self._errors:
            self.stop(whole_file(diagnostic.span.source.path), f"stopped after {limits.ERRORS} errors")
        self._errors.setdefault(diagnostic.span, diagnostic)


def _in_order(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    return tuple(sorted(diagnostics, key=lambda d: (d.span.source.path, d.span.line, d.span.column)))


def _place(span: Span) -> str:
    path = _visible(span.source.path)
    return f"{path}:{span.line}:{span.column}" if span.line else path


def _excerpt(span: Span) -> tuple[str, str, str]:
    """The span's first line, cut before and after the span."""
    line = span.source.text.split("\n")[span.line - 1]
    start = span.column - 1
    end = span.end_column - 1 if span.end_line == span.line else len(line.rstrip())
    before, marked, after = line[:start], line[start:end], line[end:]
    if len(line) > _EXCERPT_WIDTH:
        part = _EXCERPT_WIDTH // 3
        before = before if len(before) <= part else f"...{before[-part:]}"
        rest = marked + after
        marked = marked[:part]
        after = rest[len(marked) : 2 * part] + ("..." if len(rest) > 2 * part else "")
    return _visible(before), _visible(marked), _visible(after)


def _visible(text: str) -> str:
    """Keeps a spec's own characters from moving the cursor or restyling the terminal."""
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "\N{REPLACEMENT CHARACTER}"
        for character in text.replace("\t", "    ")
    )


def shown_width(text: str) -> int:
    """The columns that a text takes on a screen."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(unicodedata.combining(character) > 0 for character in text)
