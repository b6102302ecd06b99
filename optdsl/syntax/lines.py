"""Groups tokens into logical lines, and settles what the grammar can't: layout, comments and keywords."""

import keyword
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lark import Token

from optdsl.diagnostics import Log
from optdsl.diagnostics.source import Source, Span

DECLARATIONS = (
    *("optimizer", "replaces", "option", "pin", "alias", "default", "formerly", "require", "expect"),
    *("view", "state", "mode", "report", "accept", "prefer", "probe", "update", "method", "idle"),
)
HEADERS = ("IF", "ELIF", "ELSE", "FOR", "DEF", "_OPTIMIZER", "_UPDATE", "_METHOD", "_IDLE")
CLOSERS = {"(": ")", "[": "]"}


@dataclass
class Line:
    """One statement or header, which runs on over line breaks inside brackets."""

    tokens: list[Token] = field(default_factory=list)
    comments: list[Token] = field(default_factory=list)
    unclosed: list[Token] = field(default_factory=list)
    depth: int = 0


def span_of(source: Source, first: Token, last: Token | None = None) -> Span:
    last = last or first
    assert first.line and first.column and last.end_line and last.end_column
    return Span(source, first.line, first.column, last.end_line, last.end_column)


def token_at(place: Token, kind: str, text: str = "") -> Token:
    return Token.new_borrow_pos(kind, text, place)


def read_lines(source: Source, tokens: Iterable[Token], log: Log) -> list[Line]:
    lines = list(_split(source, tokens))
    for line in lines:
        _mark_keywords(line.tokens)
    _measure_depths(source, lines, log)
    return lines


def _split(source: Source, tokens: Iterable[Token]) -> Iterator[Line]:
    line = finished = Line()
    last = None
    aside: tuple[int, int] | None = None  # Where the comment that follows the last statement would go on.
    for token in tokens:
        if token.type == "COMMENT":
            span = span_of(source, token)
            continues = not line.tokens and aside == (span.line, span.column)
            (finished if continues else line).comments.append(token)
            aside = (span.line + 1, span.column) if continues or line.tokens else None
        elif token.type != "_NEWLINE":
            line.tokens.append(_validated(token))
            if token in CLOSERS:
                line.unclosed.append(token)
            elif token in CLOSERS.values() and line.unclosed:
                line.unclosed.pop()
        elif not line.tokens:
            if last == "_NEWLINE":  # A comment with a blank line below it belongs to no statement.
                line.comments.clear()
        elif not line.unclosed:
            yield line
            line, finished = Line(), line
        last = token.type
    if line.tokens:
        yield line


def _validated(token: Token) -> Token:
    """Gives what only looks like a name a type that no rule accepts."""
    if token.type == "NAME" and (keyword.iskeyword(token) or not token.isidentifier()):
        return token_at(token, "STRAY", token)
    return token


def _mark_keywords(tokens: list[Token]) -> None:
    """A declaration's word is a keyword at the start of a statement, unless it names a variable or a method."""
    start = 0
    while start < len(tokens):
        word = tokens[start]
        following = tokens[start + 1] if start + 1 < len(tokens) else token_at(word, "_NEWLINE")
        is_variable = following in ("=", ".", "[", ",") or following.type == "AUGMENTED"
        is_call = tokens[start + 1 :] == ["(", ")"]
        if word in DECLARATIONS and not (is_variable or is_call):
            tokens[start] = token_at(word, f"_{word.upper()}", word)
        if start or tokens[start].type not in HEADERS or ":" not in tokens:
            return
        start = tokens.index(":") + 1  # type: ignore[arg-type]  # A Token equals its text.


def _measure_depths(source: Source, lines: list[Line], log: Log) -> None:
    """Indents are compared as text, so that no width need be assumed for a tab."""
    texts = source.text.split("\n")
    open_indents = [""]
    for line in lines:
        span = span_of(source, line.tokens[0])
        text = texts[span.line - 1].lstrip("\f")
        indent = text[: len(text) - len(text.lstrip(" \t"))]
        if indent in open_indents:
            del open_indents[open_indents.index(indent) + 1 :]
        elif indent.startswith(open_indents[-1]):
            open_indents.append(indent)
        elif open_indents[-1].startswith(indent):
            log.error(span, "this line's indent matches no block above it", "line it up with its block")
        else:
            log.error(span, "this line's indent mixes tabs and spaces", "indent it as the lines above are")
        line.depth = len(open_indents) - 1
