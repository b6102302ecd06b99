"""Breaks long lines of generated Python, as a formatter would."""

import re
from collections.abc import Iterable, Iterator

LIMIT = 120

_TOKENS = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[(\[{]|[)\]}]|, | (?:if|else|or|and|[-+*/&|=]) """)
# Loosest first, so that a break falls where the expression falls apart.
_BREAKS = ((", ",), (" if ", " else "), (" or ", " | "), (" and ", " & "), (" + ", " - "), (" * ", " / "))


def wrap(lines: Iterable[str], indent: int = 0) -> list[str]:
    """Fits whole statements into the line limit, when `indent` spaces will stand in front of each."""
    return [part for line in lines for part in _fit(line, LIMIT - indent, bracketed=False)]


def _fit(line: str, width: int, bracketed: bool) -> list[str]:
    text = line.lstrip()
    margin = line[: len(line) - len(text)]
    if len(line) <= width or text.startswith("#"):
        return [line]
    outer = list(_outer_tokens(text))
    for marks in _BREAKS if bracketed else ():
        cuts = [start + (mark == ", ") for mark, start in outer if mark in marks]
        if cuts:
            parts = [text[start:end].strip() for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
            if ", " in marks and not parts[-1].endswith(","):
                parts[-1] += ","
            return [piece for part in parts for piece in _fit(margin + part, width, bracketed=True)]
    equals = next((start + 3 for mark, start in outer if mark == " = "), None)
    if equals and any(mark in marks for mark, start in outer for marks in _BREAKS[1:] if start > equals):
        return [f"{margin}{text[:equals]}(", *_fit(f"{margin}    {text[equals:]}", width, True), f"{margin})"]
    opens, closes = ([start for mark, start in outer if mark in kind] for kind in ("([{", ")]}"))
    start, end = max(zip(opens, closes, strict=True), key=lambda pair: pair[1] - pair[0], default=(0, 0))
    if end - start <= 1:
        return [line]
    inside = _fit(f"{margin}    {text[start + 1 : end]}", width, bracketed=True)
    return [margin + text[: start + 1], *inside, *_fit(margin + text[end:], width, bracketed=False)]


def _outer_tokens(text: str) -> Iterator[tuple[str, int]]:
    """The brackets and separators that lie in no bracket or string."""
    depth = 0
    for token in _TOKENS.finditer(text):
        if (mark := token.group()) in ")]}" and depth == 0:  # It closes a bracket of an earlier line.
            continue
        depth -= mark in ")]}"
        if depth == 0 and mark[0] not in "\"'":
            yield mark, token.start()
        depth += mark in "([{"
