"""Answers an editor's requests, and keeps its diagnostics current."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import PurePath
from threading import Event
from typing import Any, TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Span
from optdsl.lsp.checking import Checker, OutdatedError, Problem
from optdsl.lsp.cursor import Cursor
from optdsl.lsp.documents import Document, Documents
from optdsl.lsp.hover import described, levels_at
from optdsl.lsp.lookup import callers_at, completions_at, symbol_at
from optdsl.lsp.symbols import Kind
from optdsl.syntax.formatter import format_source

_Result = TypeVar("_Result")
# Seconds without a change, after which the open specs are checked.
_PAUSE = 0.15
# How many specs that are not open a hover may check, to find a call of the function that it is in.
_CLOSED_CALLERS = 2
_KINDS: dict[Kind, types.CompletionItemKind] = {
    "module": types.CompletionItemKind.Module,
    "optimizer": types.CompletionItemKind.Class,
    "function": types.CompletionItemKind.Function,
    "method": types.CompletionItemKind.Method,
    "option": types.CompletionItemKind.Property,
    "state": types.CompletionItemKind.Field,
    "value": types.CompletionItemKind.Variable,
    "constant": types.CompletionItemKind.Constant,
    "keyword": types.CompletionItemKind.Keyword,
}


class Server(LanguageServer):
    """Specs are checked one at a time on a second thread, so that only a hover that shows a level waits for a check."""

    def __init__(self) -> None:
        # Specs are small, and pygls applies a partial change to the wrong line if the text has a form feed.
        super().__init__("optdsl", version("optdsl"), types.TextDocumentSyncKind.Full)
        self.checker = Checker()
        self.published: dict[str, tuple[int | None, list[Problem]]] = {}
        self.was_shut_down = False
        self._edited = Event()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._refresh: asyncio.Task[None] | None = None
        for method, handler, options in _FEATURES:
            self.feature(method, options)(handler)

    @property
    def documents(self) -> Documents:
        return Documents(self.workspace, self._edited)

    async def checking(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def stop_checks(self) -> None:
        """Stops those that were asked for until now."""
        self._edited.set()
        self._edited = Event()

    def refresh(self, first: str = "", pause: float = _PAUSE) -> None:
        """Publishes the diagnostics that have changed. It replaces an earlier refresh that has not finished."""
        if self._refresh:
            self._refresh.cancel()
        self._refresh = asyncio.create_task(self._publish(first, pause))

    async def _publish(self, first: str, pause: float) -> None:
        await asyncio.sleep(pause)
        documents = self.documents
        for each in sorted(documents.values(), key=lambda each: each.uri != first):
            problems = (await self.checking(self.checker.check, each.path, each.text, documents.files)).problems
            if self.published.get(each.uri) != (each.version, problems):
                self.published[each.uri] = each.version, problems
                found = [_diagnostic(problem, documents) for problem in problems]
                self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(each.uri, found, each.version))
        await self.checking(self.checker.keep_only, [each.path for each in documents.values()])


def _diagnostic(problem: Problem, documents: Documents) -> types.Diagnostic:
    related = [types.DiagnosticRelatedInformation(documents.location(span), text) for span, text in problem.related]
    return types.Diagnostic(
        documents.range(problem.span),
        problem.message,
        types.DiagnosticSeverity.Error if problem.is_error else types.DiagnosticSeverity.Warning,
        source="optdsl",
        related_information=related or None,
    )


def _initialized(ls: Server, _: types.InitializedParams) -> None:
    """Asks to hear of specs that change on disk, since an open one may import them."""
    workspace = ls.client_capabilities.workspace
    if workspace and workspace.did_change_watched_files and workspace.did_change_watched_files.dynamic_registration:
        options = types.DidChangeWatchedFilesRegistrationOptions([types.FileSystemWatcher("**/*.opt")])
        watch = types.Registration("specs", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        ls.client_register_capability(types.RegistrationParams([watch]))


def _shutdown(ls: Server, _: None) -> None:
    ls.was_shut_down = True


def _opened(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    ls.refresh(params.text_document.uri, pause=0)


def _changed(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.stop_checks()
    ls.refresh(params.text_document.uri)


def _changed_on_disk(ls: Server, _: object) -> None:
    ls.refresh()


def _closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.published.pop(params.text_document.uri, None)
    ls.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))
    ls.refresh()


async def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    documents, levels = ls.documents, ""
    if not (cursor := documents.cursor(params)) or not (symbol := symbol_at(cursor, documents.files)):
        return None
    if symbol.kind in ("value", "state"):
        try:
            own = documents[params.text_document.uri]
            levels = await ls.checking(_levels, ls.checker, own, documents, cursor)
        except OutdatedError:
            return None
    return types.Hover(_markdown(described(symbol, levels)), documents.range(cursor.word.span))


def _levels(checker: Checker, own: Document, documents: Documents, cursor: Cursor) -> str:
    """A function that its own file doesn't call has the levels that another spec's calls give it."""
    word = cursor.word.span
    if levels := levels_at(word, checker.program_of(word.source, own.text, documents.files)):
        return levels
    opened = {each.source: each.text for each in documents.values() if each.source and each is not own}
    closed = [each for each in callers_at(cursor, documents.files) if each not in opened][:_CLOSED_CALLERS]
    for source in (*opened, *closed):
        if levels := levels_at(word, checker.program_of(source, opened.get(source, source.text), documents.files)):
            return f"{levels}\n\nAs called from `{PurePath(source.path).name}`."
    return ""


def _definition(ls: Server, params: types.DefinitionParams) -> types.Location | None:
    documents = ls.documents
    if not (cursor := documents.cursor(params)) or not (symbol := symbol_at(cursor, documents.files)):
        return None
    places, here = [documents.location(each) for each in symbol.places], documents.location(cursor.word.span)
    # From a line that changes a base's option, or gives a part's a place, it leads on to the first declaration.
    return next((each for each in places if each != here), here if places else None)


def _completion(ls: Server, params: types.CompletionParams) -> list[types.CompletionItem]:
    documents = ls.documents
    cursor = documents.cursor(params)
    return [
        types.CompletionItem(
            name,
            kind=_KINDS[symbol.kind],
            detail=symbol.code if symbol.code != name else None,
            documentation=_markdown(symbol.doc) if symbol.doc else None,
            sort_text=f"{at:04}",
        )
        for at, (name, symbol) in enumerate(completions_at(cursor, documents.files).items() if cursor else ())
    ]


def _formatting(ls: Server, params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    documents = ls.documents
    if not (document := documents.get(params.text_document.uri)) or not (source := document.source):
        return None
    try:
        text = format_source(source)
    except SpecError:
        return None
    if text == source.text:
        return []
    # It ends below the last line even if that has no line end. Neovim would otherwise save one more, blank line.
    whole = documents.range(Span(source, 1, 1, source.text.removesuffix("\n").count("\n") + 2, 1))
    return [types.TextEdit(whole, text.replace("\n", "\r\n") if "\r\n" in document.text else text)]


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


_FEATURES: list[tuple[str, Callable[..., object], object]] = [
    (types.INITIALIZED, _initialized, None),
    (types.SHUTDOWN, _shutdown, None),
    (types.TEXT_DOCUMENT_DID_OPEN, _opened, None),
    (types.TEXT_DOCUMENT_DID_CHANGE, _changed, None),
    (types.TEXT_DOCUMENT_DID_SAVE, _changed_on_disk, None),
    (types.WORKSPACE_DID_CHANGE_WATCHED_FILES, _changed_on_disk, None),
    (types.TEXT_DOCUMENT_DID_CLOSE, _closed, None),
    (types.TEXT_DOCUMENT_HOVER, _hover, None),
    (types.TEXT_DOCUMENT_DEFINITION, _definition, None),
    (types.TEXT_DOCUMENT_COMPLETION, _completion, types.CompletionOptions(trigger_characters=["."])),
    (types.TEXT_DOCUMENT_FORMATTING, _formatting, None),
]
