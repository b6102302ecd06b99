"""Converts between the protocol's URIs and positions, and the compiler's paths and spans."""

import os
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from threading import Event
from urllib.parse import quote

from lsprotocol import types
from pygls.uris import to_fs_path
from pygls.workspace import Workspace

from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import source_from_text
from optdsl.lsp.cursor import Cursor, cursor_at
from optdsl.lsp.files import Files


class Document:
    """An open buffer at one moment. One that is no file has a path in the workspace's folder, for its imports."""

    def __init__(self, uri: str, version: int | None, text: str, folder: str) -> None:
        self.uri, self.version, self.text = uri, version, text
        self.path = to_fs_path(uri) or os.path.join(folder, quote(uri, safe=""))

    @cached_property
    def source(self) -> Source | None:
        """None if it is too large, or is not text."""
        try:
            return source_from_text(self.text, self.path)
        except SpecError:
            return None

    @property
    def mark(self) -> str:
        """The byte order mark, which an editor may count in the first line and a source lacks."""
        return self.text[: len(self.text) - len(self.text.lstrip("\ufeff"))]


class Documents(dict[str, Document]):
    """The open buffers by URI. pygls's own lines are not used, since it also ends one at a form feed."""

    def __init__(self, workspace: Workspace, edited: Event) -> None:
        folder, opened = workspace.root_path or os.getcwd(), workspace.text_documents.values()
        super().__init__({each.uri: Document(each.uri, each.version, each.source, folder) for each in opened})
        self.files = Files({each.path: each.text for each in self.values()}, edited)
        self._by_path = {each.path: each for each in self.values()}
        self._units = workspace.position_codec.client_num_units

    def cursor(self, params: types.HoverParams | types.DefinitionParams | types.CompletionParams) -> Cursor | None:
        document, position = self.get(params.text_document.uri), params.position
        if document is None or document.source is None:
            return None
        line, units = _line(document.source, position.line), position.character
        units -= self._units(document.mark) if position.line == 0 else 0
        column = sum(end <= units for end in accumulate(map(self._units, line)))
        return cursor_at(document.source, position.line + 1, column + 1)

    def range(self, span: Span) -> types.Range:
        """A fault of a whole file is at its start."""
        document = self._by_path.get(span.source.path)

        def position(line: int, column: int) -> types.Position:
            mark = document.mark if document and line == 0 else ""
            return types.Position(line, self._units(mark + _line(span.source, line)[:column]))

        places = (span.line, span.column), (span.end_line, span.end_column)
        return types.Range(*(position(max(line - 1, 0), max(column - 1, 0)) for line, column in places))

    def location(self, span: Span) -> types.Location:
        document = self._by_path.get(span.source.path)
        return types.Location(
            document.uri if document else Path(span.source.path).absolute().as_uri(), self.range(span)
        )


def _line(source: Source, index: int) -> str:
    return "".join(source.text.split("\n")[index : index + 1])
