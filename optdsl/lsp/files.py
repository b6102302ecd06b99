"""Reads specs as the editor has them: from its open buffers, and otherwise from disk."""

import os
from collections.abc import Mapping
from pathlib import Path
from threading import Event

from optdsl.common import resources
from optdsl.diagnostics.source import Source
from optdsl.frontend import find_on_disk, source_from_text


class Files:
    """The files at one moment. `buffers` has the text of each open one by its path, which need not exist on disk.

    `edited` is set once the editor has changed one of them.
    """

    def __init__(self, buffers: Mapping[str, str], edited: Event | None = None) -> None:
        self.edited = edited or Event()
        self._buffers = {os.path.realpath(path): text for path, text in buffers.items()}

    def find(self, module: str, importer: Source) -> Source | None:
        """The `Finder` of imports."""
        if beside := self._opened(str(Path(importer.path).parent / f"{module}.opt")):
            return beside
        found = find_on_disk(module, importer)
        return found and (self._opened(found.path) or found)

    def modules(self, importer: Source) -> list[str]:
        """The names that can follow `from`."""
        own = Path(os.path.realpath(importer.path))
        opened = (path for path in map(Path, self._buffers) if path.parent == own.parent and path.suffix == ".opt")
        paths = (*own.parent.glob("*.opt"), *opened, *resources.folder("specs").glob("*.opt"))
        return sorted({path.stem for path in paths if path.stem.isidentifier()} - {own.stem})

    def _opened(self, path: str) -> Source | None:
        text = self._buffers.get(os.path.realpath(path))
        return None if text is None else source_from_text(text, path)
