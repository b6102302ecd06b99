"""Lays one statement out in rows that fit the line length. The author's own line breaks play no part."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from lark import Token

from optdsl.diagnostics import error, limits, shown_width
from optdsl.diagnostics.source import Source
from optdsl.syntax import spelling
from optdsl.syntax.lines import CLOSERS, span_of
from optdsl.syntax.spelling import Remark, Word

LINE_LENGTH = 120
INDENT = "    "

# A long expression breaks before its loosest operators. `else` comes first, so that each case has a row.
_OPERATORS = ("else", "if", "or", "and", "< <= > >= == != is in not", "+ -", "* / // % @ ^ & |", "**")
_TIGHTNESS = {operator: rank for rank, operators in enumerate(_OPERATORS) for operator in operators.split()}


@dataclass(frozen=True)
class Row:
    """A line of the output. Its `comments` stand after its `code`, one below the other."""

    code: str
    comments: tuple[str, ...] = ()


@dataclass
class _Brackets:
    opener: Word
    items: list[_Item]
    closer: Word

    @cached_property
    def spaced(self) -> str:
        return self.opener.spaced + _flat(self.items) + self.closer.text

    @cached_property
    def holds_comments(self) -> bool:
        return bool(self.opener.comments or _last(self.items or [self.opener]).comments) or _has_comments(self.items)

    @property
    def is_table(self) -> bool:
        rows = [item for item in self.items if not _is(item, ",")]
        return len(rows) > 1 and all(isinstance(row, _Brackets) and _has_comma(row.items) for row in rows)


_Item = Word | _Brackets


def statement_rows(source: Source, tokens: Sequence[Token], comments: Sequence[Token], indent: str) -> list[Row]:
    """`comments` are those inside the statement's brackets. Each stays after the token that it follows."""
    if len(tokens) == 1 and tokens[0].type == "STRING":
        return [Row(indent + spelling.docstring(tokens[0], indent))]
    words = list(spelling.words(tokens))
    _attach(source, comments, words)
    return min(_layouts(_nested(source, words), indent), key=_overflow)


def _attach(source: Source, comments: Sequence[Token], words: list[Word]) -> None:
    starts = [word.token.start_pos or 0 for word in words]
    for comment in comments:
        start = comment.start_pos or 0
        has_own_line = not source.text[source.text.rfind("\n", 0, start) + 1 : start].strip()
        index = bisect(starts, start) - 1
        # A row starts with its operator, and its comma is written with the word before.
        if words[index].text == "," or _tightness(words[index]) is not None:
            index -= 1
        words[index].comments.append(Remark(spelling.comment(comment), has_own_line))


def _nested(source: Source, words: list[Word]) -> list[_Item]:
    items: list[_Item] = []
    around: list[tuple[list[_Item], Word]] = []
    for word in words:
        if word.text in CLOSERS:
            if len(around) == limits.NESTING:
                message = f"these brackets are nested more than {limits.NESTING} deep"
                raise error(span_of(source, word.token), message, "remove those that group nothing")
            around.append((items, word))
            items = []
        elif word.text in CLOSERS.values():
            outer, opener = around.pop()
            outer.append(_Brackets(opener, items, word))
            items = outer
        else:
            items.append(word)
    return items


def _layouts(items: list[_Item], indent: str) -> Iterator[list[Row]]:
    """The ways to write a statement, best first."""
    before, value, after = _around_value(items)
    bracketed = None
    if value:
        brackets = _optional_brackets(value, takes_several=_takes_several(before))
        bracketed = [*before, brackets, *after]
        if brackets.opener.comments or any(_last([item]).comments for item in brackets.items):
            yield _broken_at(bracketed, len(before), indent)
            return
        value = [_spaced(brackets.items[0], True), *brackets.items[1:]]
        items = [*before, *value, *after]
    if not _has_comments(items):
        yield (rows := _row(items, indent))
        if not _overflow(rows):
            return
    layouts = [_at_brackets(items, indent)]
    if bracketed and len(value) > 1:
        layouts.insert(int(_is_mostly_brackets(value)), _broken_at(bracketed, len(before), indent))
    if not _has_comments(items):
        has_strings_after = bool(after) and _is(after[0], ",", "for")
        layouts.insert(0 if has_strings_after else len(layouts), _with_backslashes(items, indent))
    yield from layouts


def _around_value(items: list[_Item]) -> tuple[list[_Item], list[_Item], list[_Item]]:
    """Cuts a statement before and after its value, which means the same in brackets. It may have none."""
    kinds = [item.token.type if isinstance(item, Word) else "" for item in items]
    start = 1
    if kinds[0] not in ("IF", "ELIF", "RETURN", "_REQUIRE", "_EXPECT"):
        start = next((at + 1 for at, kind in enumerate(kinds) if kind in ("EQUAL", "AUGMENTED", "IMPORT")), len(items))

    def ends_value(item: _Item) -> bool:
        if not isinstance(item, Word) or kinds[0] == "FROM":
            return False
        is_message = item.text == "," and kinds[0] in ("_REQUIRE", "_EXPECT")
        return is_message or item.text in (":", "for") or (item.token.type == "NAME" and item.follows_operand)

    end = next((at for at in range(start, len(items)) if ends_value(items[at])), len(items))
    before, value = items[:start], items[start:end]
    if _has_comma(value) and (not _takes_several(before) or _is(value[-1], ",")):
        return items, [], []
    return before, value, items[end:]


def _takes_several(before: list[_Item]) -> bool:
    """Whether `a, b` means `(a, b)` after these words. It does not after `name =`, where only one is a table."""
    return _is(before[-1], "return", "import") or _has_comma(before)


def _optional_brackets(value: list[_Item], takes_several: bool) -> _Brackets:
    """A value in one pair of brackets, in place of those that the author put round the whole of it."""
    place = _last(value).token
    opener = Word(place, "(", is_spaced=True)
    closed: list[Remark] = []
    while len(value) == 1 and isinstance(outer := value[0], _Brackets):
        if _has_comma(outer.items) and (not takes_several or outer.is_table or _is(outer.items[-1], ",")):
            break
        opener.comments += outer.opener.comments
        closed = outer.closer.comments + closed
        value = outer.items
    _last(value).comments += closed
    return _Brackets(opener, [_spaced(value[0], False), *value[1:]], Word(place, ")"))


def _is_mostly_brackets(value: list[_Item]) -> bool:
    """Whether a value breaks best at its own brackets, as `f(...)` and `1 - (...)` do."""
    cuts = _before_operators(value)
    is_last_wide = isinstance(value[-1], _Brackets) and 2 * len(value[-1].spaced) > len(_flat(value))
    return not _has_comma(value) and (not cuts or (len(cuts) == 1 and is_last_wide))


def _expression(items: list[_Item], indent: str, end: str = "") -> list[Row]:
    """The rows of an expression inside brackets, where a line may break anywhere. `end` is its comma."""
    if not _has_comments(items) and not _overflow(rows := _row(items, indent, end)):
        return rows
    cuts = _before_operators(items) or [at + 1 for at, item in enumerate(items[:-1]) if _last([item]).comments]
    if not cuts:
        return _at_brackets(items, indent, end)
    *most, final = _cut(items, cuts)
    return [*(row for piece in most for row in _expression(piece, indent)), *_expression(final, indent, end)]


def _at_brackets(items: list[_Item], indent: str, end: str = "") -> list[Row]:
    """Opens the brackets that hold comments, and then the widest until the rest fits."""
    if not _has_comments(items) and not _overflow(rows := _row(items, indent, end)):
        return rows
    brackets = [
        (item.holds_comments, len(item.spaced), at)
        for at, item in enumerate(items)
        if isinstance(item, _Brackets) and (item.items or item.holds_comments)
    ]
    return _broken_at(items, max(brackets)[-1], indent, end) if brackets else _row(items, indent, end)


def _broken_at(items: list[_Item], index: int, indent: str, end: str = "") -> list[Row]:
    brackets = items[index]
    assert isinstance(brackets, _Brackets)
    head = _at_brackets([*items[:index], brackets.opener], indent)
    tail = _at_brackets([brackets.closer, *items[index + 1 :]], indent, end)
    return [*head, *_contents(brackets, indent + INDENT), *tail]


def _contents(brackets: _Brackets, indent: str) -> list[Row]:
    """What is between brackets: on one row if it fits and is no table, and otherwise a row for each item."""
    items = brackets.items
    if not _has_comma(items):
        return _expression(items, indent) if items else []
    if not (brackets.holds_comments or brackets.is_table or _overflow(rows := _row(items, indent))):
        return rows
    parts = _cut(items, [at + 1 for at, item in enumerate(items[:-1]) if _is(item, ",")])
    return [row for part in parts for row in _expression(part[:-1] if _is(part[-1], ",") else part, indent, ",")]


def _with_backslashes(items: list[_Item], indent: str) -> list[Row]:
    """For what brackets can't hold: the choices of an option, the words of a `default`, and a message."""
    cuts = [at for at in range(1, len(items)) if _is(items[at - 1], ",") or _is(items[at], "|", "for")]
    first, *pieces = map(_flat, _cut(items, cuts))
    codes = [indent + first.lstrip()]
    for piece in pieces:
        if shown_width(f"{codes[-1]}{piece} \\") <= LINE_LENGTH:
            codes[-1] += piece
        else:
            codes[-1:] = f"{codes[-1]} \\", indent + INDENT + piece.lstrip()
    return [Row(code) for code in codes]


def _row(items: list[_Item], indent: str, end: str = "") -> list[Row]:
    """The items on one row, and then the comments that follow the last of them."""
    last = _last(items)
    comments = [comment.text for comment in last.comments]
    beside = 1 if comments and not last.comments[0].has_own_line else 0
    below = indent + INDENT * (last.text in CLOSERS)
    code = indent + _flat(items).lstrip() + end
    return [Row(code, tuple(comments[:beside])), *(Row(below + comment) for comment in comments[beside:])]


def _overflow(rows: list[Row]) -> int:
    """How many characters of code lie beyond the line length."""
    lines = (line for row in rows if not row.code.lstrip().startswith("#") for line in row.code.split("\n"))
    return sum(max(0, shown_width(line) - LINE_LENGTH) for line in lines)


def _before_operators(items: list[_Item]) -> list[int]:
    """The places of the loosest operators."""
    ranks = {at: rank for at, item in enumerate(items) if at and (rank := _tightness(item)) is not None}
    loosest = min(ranks.values(), default=None)
    return [at for at, rank in ranks.items() if rank == loosest]


def _tightness(item: _Item) -> int | None:
    return _TIGHTNESS.get(item.text) if isinstance(item, Word) and item.follows_operand else None


def _cut(items: list[_Item], cuts: list[int]) -> list[list[_Item]]:
    return [items[start:stop] for start, stop in pairwise([0, *cuts, len(items)])]


def _has_comments(items: list[_Item]) -> bool:
    """Whether a comment stands among the items, so that they can't share a row."""
    is_inside = any(isinstance(item, _Brackets) and item.holds_comments for item in items)
    return is_inside or any(_last([item]).comments for item in items[:-1])


def _has_comma(items: list[_Item]) -> bool:
    return any(_is(item, ",") for item in items)


def _is(item: _Item, *texts: str) -> bool:
    return isinstance(item, Word) and item.text in texts


def _last(items: list[_Item]) -> Word:
    return items[-1] if isinstance(items[-1], Word) else items[-1].closer


def _spaced(item: _Item, is_spaced: bool) -> _Item:
    if isinstance(item, Word):
        return replace(item, is_spaced=is_spaced)
    return replace(item, opener=replace(item.opener, is_spaced=is_spaced))


def _flat(items: list[_Item]) -> str:
    return "".join(item.spaced for item in items)
