"""Says which names can stand at a cursor. Completion lists them, and hover and definition pick one."""

from dataclasses import replace
from functools import cached_property

from optdsl.check.vocabulary import BUILTINS, GIVEN
from optdsl.common.interface import IDLE
from optdsl.diagnostics import SpecError
from optdsl.diagnostics.source import Source, Span
from optdsl.lsp import glossary
from optdsl.lsp.cursor import Cursor
from optdsl.lsp.files import Files
from optdsl.lsp.mending import mended, mending
from optdsl.lsp.scopes import Scope
from optdsl.lsp.symbols import Symbol, Symbols
from optdsl.syntax import tree
from optdsl.syntax.unfinished import words_of


def symbol_at(cursor: Cursor, files: Files) -> Symbol | None:
    try:
        return _Lookup(cursor, files).meaning() if cursor.word.text else None
    except SpecError:  # The spec is beyond a limit, or imports a file that can't be read. Its diagnostics say so.
        return None


def completions_at(cursor: Cursor, files: Files) -> Symbols:
    """The most likely come first. A keyword argument ends with '='."""
    try:
        return _Lookup(cursor, files).completions()
    except SpecError:
        return {}


def callers_at(cursor: Cursor, files: Files) -> list[Source]:
    """Specs that may call the function that the cursor is in."""
    source = cursor.word.span.source
    try:
        return files.importers(source, Scope(mended(source), cursor.start, mending(files.find)).ways_in())
    except SpecError:
        return []


class _Lookup:
    def __init__(self, cursor: Cursor, files: Files) -> None:
        self._cursor, self._files, self._source = cursor, files, cursor.word.span.source
        self._find = mending(files.find)

    @cached_property
    def _scope(self) -> Scope:
        return Scope(mended(self._source), self._cursor.start, self._find)

    def meaning(self) -> Symbol | None:
        cursor, name = self._cursor, self._cursor.word.text
        match cursor.texts:
            case ["from"]:
                return self._module(name)
            case ["from", module, *_, original, "as"]:
                return self._exports(module).get(original)
            case ["def" | "optimizer"]:
                return self._scope.definitions().get(name)
            case ["method"]:
                return self._scope.methods().get(name)
            case ["alias" | "report"]:
                return None
            case [*_, owner, "."] if owner in self._inner():
                return glossary.inner_option(owner, name)
        if (choices := self._choices()) is not None:
            return choices.get(name)
        if cursor.callee and cursor.following == "=" and cursor.texts[0] != "def":
            return self._arguments().get(name)
        keywords = glossary.KEYWORDS if not cursor.before and cursor.following not in ("=", ",") else {}
        if cursor.following == "(":
            return (glossary.TYPES | keywords | self._statements() | self._functions()).get(name)
        return (glossary.TYPES | glossary.STORAGE | keywords | self._inner() | self._values()).get(name)

    def completions(self) -> Symbols:
        cursor = self._cursor
        match cursor.texts:
            case ["from"]:
                return {name: Symbol("module", f"{name}.opt") for name in self._files.modules(self._source)}
            case ["def" | "optimizer" | "method" | "report" | "alias" | "mode" | "for"] | ["def", *_] | [*_, "as"]:
                return {}
            case ["option" | "pin" | "default" | "formerly" | "state" as word]:
                kind, line = "state" if word == "state" else "option", cursor.start.line
                found = self._scope.declared().items()
                return {name: x for name, x in found if x.kind == kind and not _is_only_on(x, self._source, line)}
            case ["option", _, ":", *rest] if "=" not in rest:
                return glossary.TYPES
            case ["state", _, "=", *_, ")"]:
                return glossary.STORAGE
        if (choices := self._choices()) is not None:
            return choices
        if not cursor.before:
            return self._openings()
        arguments = {f"{name}=": each for name, each in self._arguments().items() if f"{name}=" not in self._given()}
        groups = (
            arguments,
            self._values(),
            self._inner(),
            self._functions(),
            glossary.keywords(*glossary.IN_EXPRESSIONS),
        )
        return {name: each for group in groups for name, each in group.items() if each.kind != "optimizer"}

    def _choices(self) -> Symbols | None:
        """The only words that can follow those before the cursor. None where any value can."""
        match self._cursor.texts:
            case ["from", _]:
                return glossary.keywords("import")
            case ["from", module, "import", *_]:
                return self._exports(module)
            case ["optimizer", _, *rest] if ":" not in rest:
                bases = {name: x for name, x in self._scope.definitions().items() if x.kind == "optimizer"}
                return bases if "(" in rest else self._inner()
            case ["replaces", *_]:
                return {}
            case ["accept" | "prefer" as word]:
                return glossary.AFTER[word]
            case ["probe"]:
                return self._scope.methods()
            case ["state", _, "=", *_, "per"]:
                return {name: glossary.AFTER["per"][name] for name in ("group", "optimizer")}
            case [*_, "(" | ",", "per", "="]:
                return glossary.AFTER["per"]
            case [*_, owner, "."] if owner in self._inner():
                return self._inner_options(owner)
            case [*_, owner, "."]:
                return glossary.OF_PARAM if owner == "param" else glossary.OF_MATRICES
        return None

    def _openings(self) -> Symbols:
        """What a statement can begin with."""
        scope = self._scope
        if scope.owner is None or self._cursor.start.column == 1:
            return glossary.keywords(*glossary.IN_FILES)
        if isinstance(scope.owner, tree.Optimizer) and not scope.block:
            functions = {name: each for name, each in scope.definitions().items() if each.kind == "function"}
            return glossary.keywords(*glossary.IN_OPTIMIZERS) | functions
        words = glossary.IN_BLOCKS if scope.block else glossary.IN_FUNCTIONS
        return self._values() | (self._statements() if scope.block else {}) | glossary.keywords(*words)

    def _values(self) -> Symbols:
        scope = self._scope
        local, declared = scope.assigned(self._cursor.word.span), scope.declared()
        given = dict(glossary.GIVEN)
        is_idle = isinstance(scope.block, tree.Method) and scope.block.name.text == IDLE
        if is_idle or (isinstance(scope.owner, tree.Function) and not scope.block):
            del given["grad"]
        # An option that the code assigns may take any level there.
        declared |= {
            name: replace(x, kind="value") for name, x in declared.items() if name in local and x.kind == "option"
        }
        found = {name: each for name, each in local.items() if name not in GIVEN} | declared
        return found | {name: each for name, each in given.items() if name not in found}

    def _functions(self) -> Symbols:
        own = self._scope.definitions()
        return own | {name: each for name, each in glossary.FUNCTIONS.items() if name not in own}

    def _statements(self) -> Symbols:
        """What an update can call on a line of its own."""
        return self._scope.methods() | self._inner()

    def _inner(self) -> Symbols:
        owner = self._scope.owner
        if not isinstance(owner, tree.Optimizer) or not owner.inner:
            return {}
        return {owner.inner.text: replace(glossary.INNER, code=f"{owner.inner.text}()", places=(owner.inner.span,))}

    def _inner_options(self, inner: str) -> Symbols:
        """A wrapper's file doesn't say what it wraps, so these are `lr` and the options that it reads elsewhere."""
        words = words_of(self._source)
        triples = zip(words, words[1:], words[2:], strict=False)
        read = (x for owner, dot, x in triples if (owner.text, dot.text, x.kind) == (inner, ".", "NAME"))
        names = ("lr", *(each.text for each in read if each != self._cursor.word))
        return {name: glossary.inner_option(inner, name) for name in names}

    def _arguments(self) -> Symbols:
        if (callee := self._cursor.callee) is None:
            return {}
        if (own := self._scope.arguments(callee)) is not None:
            return own
        names = BUILTINS[callee].required + BUILTINS[callee].optional if callee in BUILTINS else ()
        return dict.fromkeys(names, glossary.FUNCTIONS[callee]) if names else {}

    def _given(self) -> set[str]:
        """The keyword arguments that the call at the cursor has before it."""
        given, depth, texts = set(), 0, self._cursor.texts
        for at in reversed(range(1, len(texts))):
            if (depth := depth + (texts[at] == ")") - (texts[at] == "(")) < 0:
                break
            if depth == 0 and texts[at] == "=":
                given.add(f"{texts[at - 1]}=")
        return given

    def _module(self, name: str) -> Symbol | None:
        found = self._files.find(name, self._source)
        return Symbol("module", f"{name}.opt", f"`{found.path}`", (Span(found, 1, 1, 1, 1),)) if found else None

    def _exports(self, module: str) -> Symbols:
        found = self._find(module, self._source)
        return Scope(found, Span(found, 0, 0, 0, 0), self._find).definitions(own_only=True) if found else {}


def _is_only_on(symbol: Symbol, source: Source, line: int) -> bool:
    return all(each.source.path == source.path and each.line == line for each in symbol.places)
