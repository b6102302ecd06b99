"""Replaces the statements that don't parse, so that an error in one leaves the rest of the file readable."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

from optdsl.diagnostics import SpecError, limits
from optdsl.diagnostics.source import Finder, Source
from optdsl.syntax import parse
from optdsl.syntax.unfinished import Statement, open_brackets, statements_of

# No spec can define this function, so the checker gives no level to its result, or to what is computed from that.
_UNKNOWN = "__()"
_ROUNDS = 30


@lru_cache(maxsize=64)
def mended(source: Source) -> Source:
    """A source that parses, in which every sound statement is where it was. It is empty if that takes too long."""
    tries = Counter[int]()
    for _ in range(_ROUNDS):
        try:
            parse(source)
        except SpecError as failure:
            if len(failure.diagnostics) > limits.ERRORS:  # It is no spec, such as Python that was pasted to be ported.
                break
            source = _replaced(source, [each.span.line for each in failure.diagnostics], tries)
        else:
            return source
    return Source(source.path, "")


def mending(find: Finder) -> Finder:
    """Finds the same imports, and mends each."""
    return lambda module, importer: (found := find(module, importer)) and mended(found)


def _replaced(source: Source, faulty_lines: list[int], tries: Counter[int]) -> Source:
    lines, statements = source.text.split("\n"), statements_of(source)
    for at in _faulty(statements, faulty_lines):
        first, last = statements[at][0].span, statements[at][-1].span.end_line
        has_block = any(each[0].span.column > first.column for each in statements[at + 1 : at + 2])
        stand_ins = _stand_ins(statements[at], lines[first.line - 1], has_block)[tries[first.line] :]
        text = lines[first.line - 1][: first.column - 1] + stand_ins[0] if stand_ins else ""
        lines[first.line - 1 : last] = [text, *[""] * (last - first.line)]
        tries[first.line] += 1
    return Source(source.path, "\n".join(lines))


def _faulty(statements: list[Statement], blamed_lines: list[int]) -> Iterator[int]:
    """The index of each statement to replace, which is not always one that the parser blames."""
    if unclosed := [at for at, each in enumerate(statements) if open_brackets(each)]:
        yield from unclosed  # The parser takes all that follows for a part of the first.
        return
    for at, each in enumerate(statements):
        if any(each[0].span.line <= line <= each[-1].span.end_line for line in blamed_lines):
            above = statements[at - 1] if at else each
            is_under_a_word = len(above) == 1 and above[0].span.column < each[0].span.column  # A header is being typed.
            yield at - is_under_a_word


def _stand_ins(statement: Statement, line: str, has_block: bool) -> list[str]:
    """What to try in its place, starting with what keeps the names that it declares."""

    def written(count: int) -> str:
        words = [each.span for each in statement[:count] if each.span.end_line == statement[0].span.line]
        return line[words[0].column - 1 : words[-1].end_column - 1] if words else ""

    colon, texts = ":" if has_block else ": pass", [each.text for each in statement]
    targets = len(list(takewhile(lambda each: each.kind in ("NAME", "COMMA"), statement)))
    whole = [written(texts.index(":")) + colon] if texts[0] in ("def", "optimizer") and ":" in texts else []
    match texts:
        case ["def", _, *_]:
            close = [
                *whole,
                written(len(texts)) + ")" * len(open_brackets(statement)) + colon,
                f"{written(2)}(){colon}",
            ]
        case ["if" | "elif" as word, *_]:
            close = [f"{word} {_UNKNOWN}{colon}"]
        case ["return", *_]:
            close = [f"return {_UNKNOWN}"]
        case ["option", _, *_]:
            close = [written(2)]
        case ["optimizer" | "method", _, *_]:
            close = [*whole, written(len(texts)) + colon, written(2) + colon]
        case ["update" | "idle" | "else"] | ["update" | "idle" | "else", ":", *_]:
            close = [written(1) + colon]
        case _ if targets and any(each.text == "=" or each.kind == "AUGMENTED" for each in statement[targets:][:1]):
            close = [f"{written(targets)} = {_UNKNOWN}"]
        case _:
            close = []
    return [*close, f"if {_UNKNOWN}:" if has_block else "pass"]
