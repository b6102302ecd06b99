"""Splits text into statements without the grammar, so that an editor can read a spec that is still being typed."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from optdsl.diagnostics.source import Source, Span
from optdsl.syntax.lines import CLOSERS, span_of
from optdsl.syntax.tables import lark_parser

_OPENING_A_BLOCK = ("def", "optimizer", "method", "if", "elif", "for")


class Word(NamedTuple):
    """A token. `kind` is the grammar's name for it, and `text` is normalised as a name is."""

    kind: str
    text: str
    span: Span


Statement = tuple[Word, ...]


@lru_cache(maxsize=64)
def words_of(source: Source) -> tuple[Word, ...]:
    """Every token, with the comments and line ends."""
    lark = lark_parser().parse_interactive(source.text)
    tokens = lark.lexer_thread.lex(lark.parser_state)  # type: ignore[no-untyped-call]
    return tuple(Word(each.type, unicodedata.normalize("NFKC", str(each)), span_of(source, each)) for each in tokens)


def statements_of(source: Source) -> list[Statement]:
    """The logical lines. A bracket that is never closed takes in the lines that are indented more, but not a block."""
    words = [word for word in words_of(source) if word.kind != "COMMENT"]
    never_closed = {words[at].span for at in open_brackets(words)}
    statements: list[list[Word]] = []
    brackets: list[Span] = []
    is_after_break = True
    for word in words:
        if word.kind != "_NEWLINE":
            first = statements[-1][0] if brackets else word
            runs_on = word.span.column > first.span.column and first.text not in _OPENING_A_BLOCK
            if is_after_break and not runs_on and never_closed.issuperset(brackets):
                statements.append([])
                brackets.clear()
            statements[-1].append(word)
            if word.text in CLOSERS:
                brackets.append(word.span)
            elif word.text in CLOSERS.values() and brackets:
                brackets.pop()
        is_after_break = word.kind == "_NEWLINE"
    return [tuple(each) for each in statements]


def open_brackets(words: Sequence[Word]) -> list[int]:
    """The index of each bracket that these words open and don't close, outermost first."""
    opened = []
    for at, word in enumerate(words):
        if word.text in CLOSERS:
            opened.append(at)
        elif word.text in CLOSERS.values() and opened:
            opened.pop()
    return opened
