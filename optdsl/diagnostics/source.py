"""Spec text, and places in it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import PurePath


@dataclass(frozen=True)
class Source:
    """The text of one spec file, with `\\n` line ends and no byte order mark.

    `path` is what messages cite. Imports call the file by its `alias`, if it has one: several files of one program may
    have the same name, and a name may be no identifier.
    """

    path: str
    text: str = field(repr=False)
    alias: str | None = None

    @property
    def module(self) -> str:
        """Its name in an import, and in a built folder."""
        return self.alias or PurePath(self.path).stem

    def imported_as(self, module: str) -> "Source":
        return replace(self, alias=None if module == PurePath(self.path).stem else module)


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
