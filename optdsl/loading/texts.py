"""Specs that are given as text, such as a notebook's cells. One that has a name can be imported by the others."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from optdsl.diagnostics.source import Finder, Source
from optdsl.frontend import find_on_disk, source_from_text

# The path of a text without a name, and the folder of those with one.
_NO_FILE = "<spec>"
_named: dict[str, Source] = {}


@contextmanager
def given(text: str, name: str | None) -> Iterator[tuple[Source, Finder]]:
    """The text as a source, and how to find its imports. It gets its name only if the block raises nothing."""
    if not (name is None or (isinstance(name, str) and name.isidentifier())):
        raise ValueError(f"an import can't spell the name {name!r}: use letters, digits and underscores")
    source = source_from_text(textwrap.dedent(text), _NO_FILE if name is None else f"{_NO_FILE}/{name}.opt")
    own = {} if name is None else {name: source}
    visible = _named | own

    def find(module: str, importer: Source) -> Source | None:
        if PurePath(importer.path).parts[0] != _NO_FILE:
            return find_on_disk(module, importer)  # A file means the same in every process.
        return visible.get(module) or find_on_disk(module, Source(_NO_FILE, ""))

    yield source, find
    _named.update(own)
