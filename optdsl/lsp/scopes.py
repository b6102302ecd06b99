"""Lists the names that the code at a place can see, from the checker's tables. It is quick: no IR is made."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from optdsl.check.expansion import expand
from optdsl.check.modules import load
from optdsl.check.names import assigned
from optdsl.check.outline import outline_of
from optdsl.check.parts import Functions
from optdsl.diagnostics import Log, SpecError
from optdsl.diagnostics.source import Finder, Source, Span
from optdsl.lsp import symbols
from optdsl.lsp.symbols import Symbol, Symbols
from optdsl.syntax import tree


class Scope:
    """What surrounds the statement that begins at `start`, in a source that parses.

    `owner` is the function or the optimizer that it is in, as written, and `block` the update or the method.
    """

    def __init__(self, source: Source, start: Span, find: Finder) -> None:
        self._start, self._log = start, Log()
        self._modules = load(source, find, self._log)
        self._module, self._functions = self._modules[0], Functions(self._modules)
        owner = self._around(self._module.body)
        self.owner = owner if isinstance(owner, tree.Function | tree.Optimizer) else None
        block = self._around(self._declarations)
        self.block = block if isinstance(block, tree.Update | tree.Method) else None

    def definitions(self, own_only: bool = False) -> Symbols:
        """The functions and optimizers that the file defines or imports."""
        module = self._module
        found = {name: module.definition(name) for name in (module.definitions if own_only else module.homes)}
        return {name: symbols.of_definition(each, self._functions) for name, each in found.items() if each}

    def arguments(self, name: str) -> Symbols | None:
        """What a call of this function can give by name. None if the file has no such function."""
        function = self._module.definition(name)
        if not isinstance(function, tree.Function):
            return None
        found = {each.text: symbols.of_argument(each, function) for each in function.parameters}
        for key, statement in self._functions.bindable(function).items():
            found.setdefault(key, symbols.of_declaration(statement)[statement.name.text])
        return found

    def ways_in(self) -> set[str]:
        """The function around this place, and those of its file that call it. Empty outside a function."""
        functions = (each for each in self._module.definitions.values() if isinstance(each, tree.Function))
        return {each.name.text for each in functions if self.owner in self._functions.reached(each)}

    def methods(self) -> Symbols:
        methods = (each for each in self._declarations if isinstance(each, tree.Method))
        return {each.name.text: symbols.of_method(each) for each in methods if each.name.text.isidentifier()}

    def declared(self) -> Symbols:
        """The arguments, options, states and named conditions."""
        found: Symbols = {}
        if isinstance(self.owner, tree.Function):
            found |= {each.text: symbols.of_argument(each, self.owner) for each in self.owner.parameters}
        for statement in reversed(list(tree.flatten(self._declarations))):
            found |= symbols.of_declaration(statement)
            if isinstance(statement, tree.Use) and (part := self._functions.written(statement.value)):
                for name, each in self._functions.conditions(part).items():
                    found[self._functions.prefix(statement.value) + name] = symbols.of_declaration(each)[each.name.text]
        if isinstance(self.owner, tree.Optimizer) and self.owner is self._module.optimizer:
            with suppress(SpecError):  # Its base may be missing.
                found |= dict(self._of_the_outline(self.owner))
        return found

    def assigned(self, word: Span) -> Symbols:
        """The local names. Each leads to its last assignment on the way here, unless `word` is itself one."""
        code = self.block or (self.owner if isinstance(self.owner, tree.Function) else None)
        body, line = code.body if code else (), self._start.line
        names = [each for each in assigned(body) if each.text.isidentifier()]
        branches = (each for each in tree.flatten(body) if isinstance(each, tree.If))
        not_taken = (each.then for each in branches if any(x.span.line == line for x in tree.flatten(each.otherwise)))
        skipped = {name for side in not_taken for name in assigned(side)}
        above = [each for each in names if (each.span.line < line and each not in skipped) or each.span == word]
        return {each.text: Symbol("value", each.text, "", (each.span,)) for each in (*reversed(names), *above)}

    @property
    def _declarations(self) -> tree.Block:
        if isinstance(self.owner, tree.Function):
            return self.owner.declarations
        return self.owner.body if self.owner else ()

    def _around(self, block: tree.Block) -> tree.Statement | None:
        start, above = self._start, [each for each in block if each.span.line <= self._start.line]
        if above and (above[-1].span.line == start.line or above[-1].span.column < start.column):
            return above[-1]
        return None

    def _of_the_outline(self, written: tree.Optimizer) -> Iterator[tuple[str, Symbol]]:
        """The optimizer's options and states, with those that its parts and its bases add."""
        expand(self._modules, self._functions, self._log)
        assert self._module.optimizer
        outline = outline_of(self._module.optimizer, self._module, self._log)
        own = {each.name.text: each.name.span for each in written.body if isinstance(each, tree.Option | tree.Pin)}
        for layer in outline.layers:
            for statement in reversed(list(tree.flatten(layer.optimizer.body))):
                if isinstance(statement, tree.Option | tree.Pin | tree.Mode | tree.State):
                    key = statement.name.text
                    # The members of a part's tuple stay the part's own, unless the optimizer gives the option a place.
                    has_members = key in own or key not in layer.added_by or written.base is not None
                    for name, symbol in symbols.of_declaration(statement, outline.options.get(key)).items():
                        if name == key and key in own and own[key] not in symbol.places:
                            symbol = replace(symbol, places=(own[key], *symbol.places))
                        if name == key or has_members:
                            yield name, symbol
