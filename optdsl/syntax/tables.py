"""Builds Lark's parser, and keeps its tables, which take longer to make than a spec takes to check.

They are kept beside this package's bytecode. Whoever can write there can already run code in this process,
which is not true of the temporary folder in which Lark's own cache would keep its pickle.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path

import lark
from lark import Lark, Token
from lark.lark import PostLex

from optdsl import resources


class _KeepEveryToken(PostLex):
    """Lark would otherwise leave out of its lexer the tokens that no rule uses."""

    always_accept = ("COMMENT", "UNCLOSED", "STRAY")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def lark_parser() -> Lark:
    return load_or_build(Path(cache_from_source(__file__)).parent)


def load_or_build(folder: Path) -> Lark:
    grammar = (resources.folder("grammars") / "optdsl.lark").read_bytes()
    recipe = zlib.crc32(grammar + Path(__file__).read_bytes())
    path = folder / f"grammar.lark-{lark.__version__}.{recipe:08x}.pickle"
    # A damaged pickle can raise anything.
    with suppress(Exception), path.open("rb") as file:
        return Lark.load(file)
    parser = Lark(grammar.decode(), parser="lalr", lexer="basic", postlex=_KeepEveryToken(), propagate_positions=True)
    with suppress(OSError):  # The package may be installed read-only.
        _save(parser, path)
    return parser


def _save(parser: Lark, path: Path) -> None:
    """Another process never sees half of the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            parser.save(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
