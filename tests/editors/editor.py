"""An editor for tests: pygls's client, talking to a server's process over standard input and output."""

import asyncio
import re
import sys
from collections import defaultdict

from lsprotocol import types
from pygls.lsp.client import LanguageClient

CURSOR = "‸"
# So that a server which doesn't answer fails the test, and doesn't hang it.
PATIENCE = 60


def position_in(marked):
    """The place of the cursor, in UTF-16."""
    lines = re.split("\r\n|\n|\r", marked[: marked.index(CURSOR)])
    return types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


def offset_of(text, position):
    starts = [0, *(each.end() for each in re.finditer("\r\n|\n|\r", text))]
    start = starts[position.line] if position.line < len(starts) else len(text)
    return start + len(text[start:].encode("utf-16-le")[: 2 * position.character].decode("utf-16-le"))


def text_in(text, range_):
    return text[offset_of(text, range_.start) : offset_of(text, range_.end)]


class Editor:
    def __init__(self, folder, *arguments):
        self.client, self.texts, self.versions = LanguageClient("test", "1"), {}, defaultdict(int)
        self.registered, self._published = [], defaultdict(asyncio.Queue)
        self._loop = asyncio.new_event_loop()
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda x: self._published[x.uri].put_nowait(x))
        self.client.feature(types.CLIENT_REGISTER_CAPABILITY)(lambda x: self.registered.extend(x.registrations))
        self._wait(self.client.start_io(sys.executable, *arguments or ("-m", "optdsl", "lsp")))
        watching = types.DidChangeWatchedFilesClientCapabilities(dynamic_registration=True)
        able = types.ClientCapabilities(types.WorkspaceClientCapabilities(did_change_watched_files=watching))
        self._wait(self.client.initialize_async(types.InitializeParams(able, root_uri=folder.as_uri())))
        self.client.initialized(types.InitializedParams())

    def write(self, uri, text):
        """Opens or changes a buffer."""
        self.versions[uri] += 1
        if uri in self.texts:
            document = types.VersionedTextDocumentIdentifier(self.versions[uri], uri)
            changes = [types.TextDocumentContentChangeWholeDocument(text)]
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, changes))
        else:
            item = types.TextDocumentItem(uri, "optdsl", self.versions[uri], text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self.texts[uri] = text

    def close(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))

    def published(self, uri):
        return self._wait(self._published[uri].get())

    def problems(self, uri):
        """The marked text and the message of each diagnostic that is next published for the buffer as it is."""
        while (found := self.published(uri)).version != self.versions[uri]:
            pass
        return [(text_in(self.texts[uri], each.range), each.message) for each in found.diagnostics]

    def hover(self, uri, marked):
        return self._wait(self.client.text_document_hover_async(types.HoverParams(*self._at(uri, marked))))

    def definition(self, uri, marked):
        return self._wait(self.client.text_document_definition_async(types.DefinitionParams(*self._at(uri, marked))))

    def completions(self, uri, marked):
        return self._wait(self.client.text_document_completion_async(types.CompletionParams(*self._at(uri, marked))))

    def edits(self, uri, text):
        self.write(uri, text)
        params = types.DocumentFormattingParams(types.TextDocumentIdentifier(uri), types.FormattingOptions(4, True))
        return self._wait(self.client.text_document_formatting_async(params)) or ()

    def formatted(self, uri, text):
        for edit in self.edits(uri, text):
            text = text[: offset_of(text, edit.range.start)] + edit.new_text + text[offset_of(text, edit.range.end) :]
        return text

    def quit(self):
        """The server's exit status and its log."""
        self._wait(self.client.shutdown_async(None))
        self.client.exit(None)
        log = self._wait(self.client._server.stderr.read()).decode()
        self._wait(self.client.stop())
        self._loop.close()
        return self.client._server.returncode, log

    def _at(self, uri, marked):
        self.write(uri, marked.replace(CURSOR, ""))
        return types.TextDocumentIdentifier(uri), position_in(marked)

    def _wait(self, answer):
        return self._loop.run_until_complete(asyncio.wait_for(answer, PATIENCE))
