"""Reads specs as the editor has them: from its open buffers, and otherwise from disk."""

import os
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from threading import Event

from optdsl.common import resources
from optdsl.diagnostics import SpecError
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
        own = Path(importer.path)
        folder = Path(os.path.realpath(own.parent))  # If the file itself is a link, its imports are beside the link.
        opened = (path for path in map(Path, self._buffers) if path.parent == folder and path.suffix == ".opt")
        paths = (*folder.glob("*.opt"), *opened, *resources.folder("specs").glob("*.opt"))
        return sorted({path.stem for path in paths if path.stem.isidentifier()} - {own.stem})

    def importers(self, source: Source, names: Set[str]) -> list[Source]:
        """The optimizers' files whose words suggest that they import one of these names from it, shortest first."""
        found, wanted = [], {"optimizer", Path(source.path).stem}
        for module in self.modules(source) if names else ():
            with suppress(SpecError):
                other = self.find(module, source)
                words = set(re.findall(r"\w+", other.text)) if other else set()
                if other and wanted <= words and names & words:
                    found.append(other)
        return sorted(found, key=lambda each: len(each.text))

    def _opened(self, path: str) -> Source | None:
        text = self._buffers.get(os.path.realpath(path))
        return None if text is None else source_from_text(text, path)
