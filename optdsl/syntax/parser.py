"""Runs the grammar over a spec's lines, and carries on after a line that does not fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from lark import Token, Tree, UnexpectedToken

from optdsl.diagnostics import Log
from optdsl.diagnostics.source import Source
from optdsl.syntax import tree
from optdsl.syntax.build import TreeBuilder
from optdsl.syntax.lines import Line, read_lines, span_of, token_at
from optdsl.syntax.slips import explain
from optdsl.syntax.tables import lark_parser


@dataclass(frozen=True)
class Reading:
    """A spec's tree, with the lines that it was made from and all its comments, even those of no statement."""

    block: tree.Block
    lines: list[Line]
    comments: list[Token]


@lru_cache(maxsize=64)  # Trees are immutable, and an editor reads the same imports after every keystroke.
def parse(source: Source) -> tree.Block:
    """Raises a SpecError with every line that is not well formed."""
    return read(source).block


def read(source: Source) -> Reading:
    log = Log()
    parser = _Parser(source, log)
    tokens = list(parser.tokens())
    lines = read_lines(source, tokens, log)
    log.raise_errors()
    parsed = parser.parse(lines)
    log.raise_errors()
    block = TreeBuilder(source, lines, log).block(parsed)
    log.raise_errors()
    return Reading(block, lines, [token for token in tokens if token.type == "COMMENT"])


class _Parser:
    """Feeds Lark a line at a time. A faulty line is taken back, and a harmless one is fed in its place."""

    def __init__(self, source: Source, log: Log) -> None:
        self._source = source
        self._log = log
        self._lark = lark_parser().parse_interactive(source.text)

    def tokens(self) -> Iterator[Token]:
        yield from self._lark.lexer_thread.lex(self._lark.parser_state)  # type: ignore[no-untyped-call]

    def parse(self, lines: list[Line]) -> Tree[Token]:
        if lines and lines[0].depth:
            self._refuse_indent(lines[0])
            self._log.raise_errors()
        for index, line in enumerate(lines):
            self._line(line, lines[index + 1] if index + 1 < len(lines) else None)
        parsed: Tree[Token] = self._lark.feed_eof()  # type: ignore[no-untyped-call]
        return parsed

    def _line(self, line: Line, following: Line | None) -> None:
        step = (following.depth if following else 0) - line.depth
        last = line.tokens[-1]
        end = [token_at(last, "_NEWLINE")]
        end += [token_at(last, "_INDENT" if step > 0 else "_DEDENT")] * abs(step)
        state = self._lark.parser_state
        saved = list(state.state_stack), list(state.value_stack)
        try:
            self._feed([*line.tokens, *end])
            if last == ":" and step == 0:
                self._log.error(span_of(self._source, last), *_EMPTY_BLOCK)
            else:
                return
        except UnexpectedToken as failure:
            if failure.token.type == "_INDENT" and following:
                self._refuse_indent(following)
            elif failure.token.type == "_DEDENT":
                self._log.error(span_of(self._source, last), *_EMPTY_BLOCK)
            else:
                self._log.error(*explain(self._source, line, failure.token, failure.expected))
        state.state_stack[:], state.value_stack[:] = saved
        self._feed([token_at(last, kind) for kind in _stand_in(line, opens_block=step > 0)] + end)

    def _feed(self, tokens: list[Token]) -> None:
        for token in tokens:
            self._lark.feed_token(token)

    def _refuse_indent(self, line: Line) -> None:
        span = span_of(self._source, line.tokens[0])
        self._log.error(span, "this line is indented, but no block opens above it", "remove the indent")


_EMPTY_BLOCK = ("this block is empty", "indent its lines below this one")


def _stand_in(line: Line, opens_block: bool) -> list[str]:
    """`if True:` or `pass`, or both, so that the block or the `else` that follows still has its place."""
    header = ["IF", "TRUE", "COLON"]
    if opens_block:
        return header
    return [*header, "PASS"] if line.tokens[0] in ("if", "elif") else ["PASS"]
