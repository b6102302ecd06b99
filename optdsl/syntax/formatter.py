"""Writes a spec in the one style: its indents, its blank lines, and the column of its comments."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

from lark import Token

from optdsl.common.output import is_generated
from optdsl.diagnostics import SpecError, error, limits, shown_width, whole_file
from optdsl.diagnostics.source import Source, Span
from optdsl.syntax import literals, spelling
from optdsl.syntax.lines import HEADERS, Line, span_of
from optdsl.syntax.parser import Reading, read
from optdsl.syntax.wrapping import INDENT, LINE_LENGTH, Row, statement_rows

_DEFINITIONS = ("DEF", "_OPTIMIZER")
_SECTIONS = ("_UPDATE", "_METHOD", "_IDLE")
_LOOSE = "COMMENT"

# The columns, counted from 0, in which the comments after code may line up.
_COLUMNS = range(40, 56, len(INDENT))
_GAP = 3


@dataclass(frozen=True)
class _Entry:
    """A statement with its comments, or a comment that belongs to none. `kind` is the type of its first token."""

    kind: str
    depth: int
    rows: list[Row]
    follows_blank: bool = False


def format_source(source: Source) -> str:
    """The spec's text in the one style. Raises a SpecError if it has a syntax error.

    The result is parsed again, and is returned only if it has the same tree and the same comments. The copy of a
    spec in a generated package comes back as it is, because its package is checked against it.
    """
    if is_generated(source.text.encode()):
        return source.text
    reading = read(source)
    text = _text(list(_entries(source, reading)))
    if text != source.text:
        _confirm(reading, Source(source.path, text))
    return text


def check_size(formatted: bytes, path: str) -> None:
    """Refuses a result that is too large to be read again."""
    if len(formatted) > limits.FILE_BYTES:
        message = f"once formatted, this spec would be larger than {limits.FILE_BYTES:,} bytes"
        raise error(whole_file(path), message, "move some of its functions to another file")


def _entries(source: Source, reading: Reading) -> Iterator[_Entry]:
    owned = {comment.start_pos for line in reading.lines for comment in line.comments}
    loose = [comment for comment in reversed(reading.comments) if comment.start_pos not in owned]
    margins: list[int] = []  # The column of each open block, as it was written.
    last_line, is_in_remark = 0, False
    for line in [*reading.lines, None]:
        while loose and (line is None or _start(loose[-1]) < _start(line.tokens[0])):
            comment = loose.pop()
            span = span_of(source, comment)
            follows_blank = span.line > last_line + 1
            if follows_blank or not is_in_remark:
                del margins[sum(margin <= span.column for margin in margins) :]
            depth = max(len(margins) - 1, line.depth if line else 0)
            yield _Entry(_LOOSE, depth, [Row(INDENT * depth + spelling.comment(comment))], follows_blank)
            last_line, is_in_remark = span.line, True
        if line:
            tokens = sorted([*line.tokens, *line.comments], key=_start)
            span = span_of(source, tokens[0], tokens[-1])
            yield from _statements(source, line, follows_blank=span.line > last_line + 1)
            margins[line.depth :] = [span_of(source, line.tokens[0]).column]
            last_line, is_in_remark = span.end_line, False


def _statements(source: Source, line: Line, follows_blank: bool) -> Iterator[_Entry]:
    tokens, indent = line.tokens, INDENT * line.depth
    # In `if a: b = c  # Why.` the comment belongs to both statements, so those stay on one line.
    if tokens[0].type in HEADERS and tokens[-1] != ":" and not line.comments:
        body = [str(token) for token in tokens].index(":") + 1
        yield from _statements(source, Line(tokens[:body], depth=line.depth), follows_blank)
        yield from _statements(source, Line(tokens[body:], depth=line.depth + 1), False)
        return
    first, last = _start(tokens[0]), _start(tokens[-1])
    above = [Row(indent + spelling.comment(each)) for each in line.comments if _start(each) < first]
    inside = [each for each in line.comments if first < _start(each) < last]
    after = tuple(spelling.comment(each) for each in line.comments if last < _start(each))
    *rows, final = statement_rows(source, tokens, inside, indent)
    yield _Entry(tokens[0].type, line.depth, [*above, *rows, Row(final.code, after)], follows_blank)


def _start(token: Token) -> int:
    return token.start_pos or 0


def _text(entries: list[_Entry]) -> str:
    definitions: list[list[Row]] = []
    for index, entry in enumerate(entries):
        if not definitions or (entry.depth == 0 and entry.kind in _DEFINITIONS):
            definitions.append([])
        blanks = _blank_lines(entries[max(0, index - 2) : index], entry) if index else 0
        definitions[-1] += [*[Row("")] * blanks, *entry.rows]
    return "".join(f"{line}\n" for rows in definitions for line in _with_comments(rows))


def _blank_lines(earlier: list[_Entry], entry: _Entry) -> int:
    """How many blank lines go between an entry and the two before it. Elsewhere the author's paragraphs are kept."""
    last = earlier[-1]
    if entry.kind in ("ELIF", "ELSE") or entry.depth > last.depth:
        return int(last.kind == _LOOSE)  # Without a blank line below it, the comment would become the statement's.
    if entry.depth == 0 and (last.depth > 0 or entry.kind in _DEFINITIONS or last.kind in _DEFINITIONS):
        return 2
    if last.kind == _LOOSE:
        return int(entry.kind != _LOOSE or entry.follows_blank)
    follows_summary = last.kind == "STRING" and (last.depth == 0 or earlier[0].kind == "_OPTIMIZER")
    return int(entry.follows_blank or follows_summary or entry.kind in _SECTIONS)


def _with_comments(rows: list[Row]) -> Iterator[str]:
    """The lines of one function or optimizer. As many of its comments as can line up in one column do so."""
    choices = [_columns(row) for row in rows if row.comments]
    shared = max(_COLUMNS, key=lambda column: sum(column in columns for columns in choices))
    for row in rows:
        if not row.comments:
            yield row.code
            continue
        code = row.code.rpartition("\n")[2]
        columns = _columns(row)
        column = min(columns, key=lambda each: abs(each - shared), default=shown_width(code) + _GAP)
        gap = " " * (column - shown_width(code))
        yield row.code + gap + row.comments[0]
        # The parser knows that a comment goes on by its column, counted in characters.
        yield from (" " * len(code + gap) + comment for comment in row.comments[1:])


def _columns(row: Row) -> range:
    """The tab stops at which a row's comments are clear of its code, and end within the line length."""
    least = shown_width(row.code.rpartition("\n")[2]) + _GAP
    return range(least + -least % len(INDENT), LINE_LENGTH - max(map(shown_width, row.comments)) + 1, len(INDENT))


def _confirm(before: Reading, formatted: Source) -> None:
    check_size(formatted.text.encode(), formatted.path)
    try:
        after = read(formatted)
    except SpecError:
        after = None
    if after is None or _meaning(after) != _meaning(before):
        message = "formatting would change this spec's meaning, so it is left as it is"
        raise error(whole_file(formatted.path), message, "this is a fault of optdsl: please report it")


def _meaning(reading: Reading) -> object:
    return _without_places(reading.block), [literals.comment(comment) for comment in reading.comments]


def _without_places(part: object) -> object:
    if isinstance(part, tuple):
        return tuple(map(_without_places, part))
    if isinstance(part, Span):
        return None
    if is_dataclass(part):
        return type(part), _without_places(tuple(getattr(part, field.name) for field in fields(part)))
    return repr(part)  # So that 1, 1.0 and True differ.
