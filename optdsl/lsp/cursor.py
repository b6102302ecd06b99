"""Reads the words around a place in a spec, which need not parse."""

from dataclasses import dataclass
from itertools import takewhile

from optdsl.diagnostics.source import Source, Span
from optdsl.syntax.unfinished import Statement, Word, open_brackets, statements_of, words_of


@dataclass(frozen=True)
class Cursor:
    """`word` is the name or keyword that it touches, or is empty. `before` and `after` are the statement's rest."""

    word: Word
    before: Statement
    after: Statement

    @property
    def start(self) -> Span:
        """The place of the statement's first word."""
        return (*self.before, self.word)[0].span

    @property
    def texts(self) -> list[str]:
        return [each.text for each in self.before]

    @property
    def following(self) -> str:
        return self.after[0].text if self.after else ""

    @property
    def callee(self) -> str | None:
        """The function that is called, if one of its arguments starts here."""
        brackets = open_brackets(self.before)
        if not brackets or not brackets[-1] or self.before[-1].text not in ("(", ","):
            return None
        name, bracket = self.before[brackets[-1] - 1 : brackets[-1] + 1]
        return name.text if name.kind == "NAME" and bracket.text == "(" else None


def cursor_at(source: Source, line: int, column: int) -> Cursor | None:
    """None in a comment, a string or a number."""
    place = line, column
    word = Word("NAME", "", Span(source, line, column, line, column))
    for each in words_of(source):
        if each.text.isidentifier() and _start(each) <= place <= _end(each):
            word = each
        elif each.kind in ("COMMENT", "STRING", "UNCLOSED", "NUMBER") and _start(each) < place <= _end(each):
            return None
    for statement in reversed(statements_of(source)):
        if before := tuple(takewhile(lambda each: _start(each) < _start(word), statement)):
            after = tuple(each for each in statement[len(before) :] if each != word)
            is_continued = open_brackets(before) and column > before[0].span.column
            if after or word in statement or before[-1].span.end_line == line or (is_continued and not word.text):
                return Cursor(word, before, after)
            break
        if statement[0] == word:
            return Cursor(word, (), statement[1:])
    return Cursor(word, (), ())


def _start(word: Word) -> tuple[int, int]:
    return word.span.line, word.span.column


def _end(word: Word) -> tuple[int, int]:
    return word.span.end_line, word.span.end_column
