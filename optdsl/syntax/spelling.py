"""How the one style spells tokens: the spaces between them, their quotes, and docstrings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lark import Token

from optdsl.syntax import literals
from optdsl.syntax.lines import CLOSERS

_OPERAND_ENDS = ("NAME", "NUMBER", "STRING", "TRUE", "FALSE", "NONE", "RPAR", "RSQB")
_STRING = re.compile(r"""([rR]?)("{3}|'{3}|"|')(.*)\2""", re.DOTALL)


class Remark(NamedTuple):
    """A comment inside brackets."""

    text: str
    has_own_line: bool


@dataclass
class Word:
    """A token as it is to be written. `follows_operand` tells `a - b` from `-b`, and a call from a tuple."""

    token: Token
    text: str
    is_spaced: bool = False
    follows_operand: bool = False
    comments: list[Remark] = field(default_factory=list)  # Those that follow it inside brackets.

    @property
    def spaced(self) -> str:
        return " " * self.is_spaced + self.text


def words(tokens: Sequence[Token]) -> Iterator[Word]:
    """The words of a statement or an expression. A comma that ends a list goes, unless it makes a tuple of one."""
    needs_comma = [True]  # For the statement and each open bracket, whether a comma at its end would matter.
    last = None
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        follows_operand = last is not None and last.token.type in _OPERAND_ENDS
        in_brackets = len(needs_comma) > 1
        word = Word(token, quoted(token) if token.type == "STRING" else str(token), follows_operand=follows_operand)
        word.is_spaced = last is not None and _is_spaced(last, word, in_brackets)
        if token in CLOSERS:
            needs_comma.append(not follows_operand and tokens[0] != "from")
        elif token in CLOSERS.values():
            needs_comma.pop()
        elif token.type in ("EQUAL", "AUGMENTED", "COLON", "IMPORT"):
            needs_comma[-1] = not in_brackets and token != "import"
        elif token == ",":
            if following in (")", "=", "in", None) and not needs_comma[-1]:
                continue
            needs_comma[-1] = False
        yield (last := word)


def on_one_line(tokens: Sequence[Token]) -> str:
    return "".join(word.spaced for word in words(tokens))


def _is_spaced(last: Word, word: Word, in_brackets: bool) -> bool:
    if word.text == ".":
        return last.token.type == "NUMBER"  # Or the number would take the point in.
    if word.text in (",", ":", ")", "]") or last.text in ("(", "[", "."):
        return False
    if in_brackets and "=" in (last.text, word.text):
        return False
    if last.token.type == "SIGN":
        return last.follows_operand
    return not (word.text in CLOSERS and word.follows_operand)


def quoted(string: str) -> str:
    """A string in double quotes, unless it holds one."""
    prefix, quotes, body = _parts(string)
    if '"' in body:
        return str(string)
    if not prefix:
        body = re.sub(r"\\(.)", lambda escape: "'" if escape[1] == "'" else escape[0], body, flags=re.DOTALL)
    quotes = '"' * len(quotes)
    return prefix + quotes + body + quotes


def docstring(string: str, indent: str) -> str:
    """A string on a line of its own, in triple quotes and at its block's indent, where that keeps its text."""
    prefix, quotes, body = _parts(quoted(string))
    quotes = "'''" if '"""' in body and quotes == "'''" else '"""'
    text = literals.docstring(body)
    indented = re.sub(r"\n(?=.)", f"\n{indent}", text)
    if "\n" in text:
        # The first line goes below the quotes if all the others are indented further than it.
        bodies = [f"{indented}\n{indent}", f"\n{indent}{indented}\n{indent}"]
    else:
        bodies = [text + " " * text.endswith((quotes[0], "\\"))]
    meaning = literals.docstring(literals.string(string))
    for each in bodies:
        spelled = prefix + quotes + each + quotes
        if quotes not in each and literals.docstring(literals.string(spelled)) == meaning:
            return spelled
    return str(string)


def comment(text: str) -> str:
    """A comment with a space after its `#`, and none at its end. `#!` and `#:` are marks, and stay whole."""
    return re.sub(r"^#+(?=[^\s#!:])", r"\g<0> ", text).rstrip()


def _parts(string: str) -> tuple[str, str, str]:
    found = _STRING.fullmatch(string)
    assert found
    return found[1], found[2], found[3]
