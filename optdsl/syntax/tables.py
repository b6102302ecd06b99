"""Builds Lark's parser. Its tables take longer to make than a spec takes to check, so they are cached."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import lark
from lark import Lark, Token
from lark.lark import PostLex

from optdsl.common import resources
from optdsl.common.folders import in_cache


class _KeepEveryToken(PostLex):
    """Lark would otherwise leave out of its lexer the tokens that no rule uses."""

    always_accept = ("COMMENT", "UNCLOSED", "STRAY")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def lark_parser() -> Lark:
    # Lark's own choice of folder is one that others can write to, and it keeps a pickle there.
    return in_cache(load_or_build)


def load_or_build(folder: Path) -> Lark:
    """Lark builds the tables again if the file is damaged, or is for another grammar."""
    grammar = (resources.folder("grammars") / "optdsl.lark").read_text(encoding="utf-8")
    tables = str(folder / f"parser-{lark.__version__}.pickle")
    options = {"lexer": "basic", "postlex": _KeepEveryToken(), "propagate_positions": True}
    return Lark(grammar, parser="lalr", cache=tables, **options)
