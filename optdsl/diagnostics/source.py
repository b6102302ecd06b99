"""Spec text, and places in it."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    """The text of one spec file, with `\\n` line ends and no byte order mark."""

    path: str
    text: str = field(repr=False)


# Gives the file for a module's name and the file that imports it, or None if there is none.
Finder = Callable[[str, Source], Source | None]


@dataclass(frozen=True)
class Span:
    """A stretch of a source. Lines and columns count from 1, and the end column is exclusive."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int
