"""Loads a spec and the files that it imports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from optdsl.check.advice import PYTHON_MODULES, to_import
from optdsl.check.bundled import import_of
from optdsl.check.placement import check_placement
from optdsl.check.vocabulary import check_declarable
from optdsl.diagnostics import Log, did_you_mean, error, limits
from optdsl.diagnostics.source import Finder, Source, Span
from optdsl.syntax import parse, tree

Definition = tree.Function | tree.Optimizer


@dataclass(eq=False)
class Module:
    """One file. `homes` has the module that defines each visible name, or None where an import failed."""

    name: str
    source: Source
    body: tree.Block
    imports: dict[tree.Name, Module] = field(default_factory=dict)
    definitions: dict[str, Definition] = field(default_factory=dict)
    homes: dict[str, Module | None] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # What its home calls each name that `as` has given.
    optimizer: tree.Optimizer | None = None
    added_by: dict[str, Span] = field(default_factory=dict)  # The optimizer's call behind each name of a part.

    @property
    def identity(self) -> tuple[object, ...]:
        return self.name, self.source.text, *self.imports.values()

    def definition(self, name: str) -> Definition | None:
        home = self.homes.get(name)
        return home.definitions[self.renamed.get(name, name)] if home else None


def load(source: Source, find: Finder, log: Log) -> list[Module]:
    """The spec's own module, and then every module that it needs."""
    loader = _Loader(find, log)
    loader.load(source.module, source)
    return loader.modules


class _Loader:
    def __init__(self, find: Finder, log: Log) -> None:
        self.modules: list[Module] = []
        self._found: dict[Source, Module] = {}
        self._loading: set[tuple[str, str]] = set()
        self._find = find
        self._log = log

    def load(self, name: str, source: Source) -> Module:
        self.modules.append(module := Module(name, source, parse(source)))
        check_placement(module.body, self._log)
        self._loading.add((name, source.text))
        for statement in module.body:
            with self._log.catching():
                if isinstance(statement, tree.Import):
                    self._import(module, statement)
                elif isinstance(statement, Definition):
                    self._define(module, statement)
        self._loading.remove((name, source.text))
        return module

    def _define(self, module: Module, definition: Definition) -> None:
        _claim(module, definition.name, module)
        module.definitions[definition.name.text] = definition
        if isinstance(definition, tree.Optimizer):
            if module.optimizer:
                message = f"this file already has an optimizer, '{module.optimizer.name.text}'"
                raise error(definition.name.span, message, "give each optimizer a file of its own")
            module.optimizer = definition

    def _import(self, module: Module, statement: tree.Import) -> None:
        home = None
        with self._log.catching():
            home = module.imports[statement.module] = self._imported(statement.module, module.source)
        for name, alias in zip(statement.names, statement.aliases, strict=True):
            with self._log.catching():
                _claim(module, alias, home if home and name.text in home.definitions else None)
                if alias.text != name.text:
                    check_declarable(alias)
                    module.renamed[alias.text] = name.text
                if home and name.text not in home.definitions:
                    advice = to_import(name.text) or did_you_mean(name.text, home.definitions)
                    if import_of(name.text) == f"from {statement.module.text} import {name.text}":
                        advice = "rename that file: it hides the bundled one of the same name"
                    raise error(name.span, f"{home.source.path} does not define '{name.text}'", advice)

    def _imported(self, name: tree.Name, importer: Source) -> Module:
        file = f"{name.text}.opt"
        source = self._find(name.text, importer)
        if source is None:
            advice = "a spec imports other specs, from its own folder or the bundled ones"
            if name.text in PYTHON_MODULES:
                advice = "remove the line: a spec can't import Python modules, and sqrt, exp and the like are built in"
            elif not name.text.islower() and self._find(name.text.lower(), importer):
                advice = f"write the file's name: {name.text.lower()}"
            raise error(name.span, f"there is no {file} to import", advice)
        if (name.text, source.text) in self._loading:
            advice = "rename this file" if source.text == importer.text else "move what is shared to a third file"
            raise error(name.span, f"{file} imports itself", advice)
        if source not in self._found:
            if len(self._found) + len(self._loading) >= limits.FILES:
                self._log.stop(name.span, f"a spec can't be made of more than {limits.FILES} files")
            module = self.load(name.text, source)
            # A copy of a file is that file, unless it imports others.
            self._found[source] = next(each for each in self.modules if each.identity == module.identity)
            if self._found[source] is not module:
                self.modules.remove(module)
        return self._found[source]


def sources_of(modules: Sequence[Module]) -> tuple[Source, ...]:
    """The files as a built folder keeps them, side by side. If two have one name, the second gets an alias."""
    names: dict[Module, str] = {}
    taken = {each.name for each in modules}
    for module in modules:
        numbered = (name for number in count(2) if (name := f"{module.name}_{number}") not in taken)
        names[module] = next(numbered) if module.name in names.values() else module.name
        taken.add(names[module])

    def stored(module: Module) -> Source:
        lines = module.source.text.split("\n")
        for written, home in module.imports.items():
            if names[home] != home.name:
                line, span = lines[written.span.line - 1], written.span
                lines[span.line - 1] = line[: span.column - 1] + names[home] + line[span.end_column - 1 :]
        return replace(module.source, text="\n".join(lines)).imported_as(names[module])

    return tuple(map(stored, modules))


def _claim(module: Module, name: tree.Name, home: Module | None) -> None:
    if name.text in module.homes:
        raise error(name.span, f"'{name.text}' is already defined in this file", "use another name")
    module.homes[name.text] = home
