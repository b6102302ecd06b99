"""Moves the declarations of one call of a part to the optimizer, in the optimizer's names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from optdsl.check.additions import Additions
from optdsl.check.flow import Flow
from optdsl.check.names import assigned
from optdsl.check.parts import Around, Called, Calls, StandIn
from optdsl.check.statics import Claim, Declared, Meanings, NotStatic, negation, spelled, substituted
from optdsl.check.vocabulary import GIVEN
from optdsl.diagnostics import SpecError, error
from optdsl.syntax import tree

_Wanted = Callable[[tree.Statement], bool]


@dataclass(frozen=True, eq=False, repr=False)
class Views(tree.Statement):
    """Those that a call among a function's declarations leaves there. They are already in the optimizer's names."""

    body: tree.Block


@dataclass
class Hoister:
    """`flow` is at the end of the `declarations`. `kept` has the optimizer's names for the states and the modes.

    `bound` has the options that the call binds, by the names that the function reads.
    """

    flow: Flow
    additions: Additions
    declarations: tree.Block
    calls: Calls
    prefix: str
    arguments: Collection[str]
    bound: Collection[str]
    kept: dict[str, str]
    is_declaring: bool

    def __post_init__(self) -> None:
        self.call, self._conditions = self.calls[-1], self.flow.conditions
        given = set(GIVEN).difference(self.arguments)  # These mean in a declaration what they do in the optimizer's.
        self._meanings = {name: each for name, each in self.flow.meanings.items() if name not in given}
        self._meanings |= {name: Declared(self.call, full) for name, full in self.kept.items()}

    def views(self) -> tree.Block:
        return self._only(self.declarations, lambda each: isinstance(each, tree.View | Views))

    def states(self) -> Called | None:
        """Adds those that each parameter has."""
        block = self._only(self.declarations, lambda each: isinstance(each, tree.State) and not each.is_shared)
        if not block:
            return None
        guarded = _under(self._conditions, block, Around)
        called = Called(self.call, "", tree.Literal(self.call, True), "", guarded, (), self.calls)
        self.additions.late.append(called)
        return called

    def add(self, statement: tree.Statement, follows_view: bool) -> None:
        """Adds any declaration but an option, a view, a method and the state of a parameter."""
        try:
            block = self._only(self.declarations, lambda each: each is statement)
        except _Dropped:
            return
        block = _under(self._conditions_on(statement, block), block)
        key = statement.span, tuple(spelled(each) for each in tree.walk(block) if isinstance(each, tree.Expression))
        if key in self.additions.seen:
            return
        self.additions.seen.add(key)
        modes = {self.kept[each.name.text] for each in self.declarations if isinstance(each, tree.Mode)}
        if isinstance(statement, tree.Require) and modes & _names_in(block):
            self.additions.checks.append(_folded(block[0]))
        else:
            (self.additions.early if self.is_declaring and not follows_view else self.additions.late).append(block[0])

    def _conditions_on(self, statement: tree.Statement, block: tree.Block) -> list[Claim]:
        """Those of the call's that apply to a declaration. The options that parts add are checked wherever they are."""
        facts = set[str]()
        if isinstance(statement, tree.Require):
            names = _names_in(block)
            facts = self.flow.facts_in(block) & {"ndim"}
            if names and names <= self.additions.fields and not facts:
                return []
        elif not isinstance(statement, tree.Alias | tree.Default):
            return []
        return self._conditions_about(facts)

    def _conditions_about(self, facts: set[str]) -> list[Claim]:
        """The call's conditions, or their clauses, that read only options and `facts`."""

        def usable(claim: Claim) -> list[Claim]:
            if self.flow.facts_in(claim.test) <= facts:
                return [claim]
            return [each for clause in claim.clauses for each in usable(clause)]

        return [each for claim in self._conditions for each in usable(claim)]

    def add_method(self, method: tree.Method) -> None:
        meanings = {name: each for name, each in self._meanings.items() if name not in GIVEN}
        meanings |= {name: None for name, each in meanings.items() if "param" in self.flow.facts_in(each)}
        for name in {each.text: each for each in assigned(method.body)}.values():
            if name.text not in self._meanings and name.text not in GIVEN:
                meanings[name.text] = Declared(name.span, self.additions.hide(name.text, f"{name.text}_"))
            elif name.text not in self.kept and name.text not in GIVEN:
                message = f"a function's method can't assign '{name.text}'"
                raise error(name.span, message, "give the new value another name")
        body = [self._substituted(each, meanings) for each in method.body]
        on_options = self._conditions_about(set())
        checks = (_folded(_under(on_options, (each,))[0]) for each in body if isinstance(each, tree.Require))
        code = _under(self._conditions, tuple(each for each in body if not isinstance(each, tree.Require)))
        self.additions.late.append(replace(method, body=(*checks, *code)))

    def _only(self, block: tree.Block, is_wanted: _Wanted) -> tree.Block:
        """The wanted declarations, under their own `if`s."""
        found: list[tree.Statement] = []
        for each in block:
            if isinstance(each, tree.If):
                then, otherwise = self._only(each.then, is_wanted), self._only(each.otherwise, is_wanted)
                if then or otherwise:
                    header = self._substituted(replace(each, then=(), otherwise=()), self._meanings)
                    found.append(replace(header, then=then, otherwise=otherwise))
            elif is_wanted(each):
                found += each.body if isinstance(each, Views) else [self._declaration(each)]
        return tuple(found)

    def _declaration(self, statement: tree.Statement) -> tree.Statement:
        meanings = self._meanings
        match statement:
            case tree.Require():
                return self._requirement(statement)
            case tree.State(is_shared=False):
                unknown = (x for x in (*self.arguments, *self.bound) if meanings.get(x) is None)
                value = self._substituted(statement.value, meanings | {x: StandIn(self.call, x) for x in unknown})
                return replace(self._substituted(replace(statement, value=statement.name), meanings), value=value)
            case tree.Alias(name=name, value=value) | tree.Report(name=name, value=value):
                if isinstance(statement, tree.Alias) and isinstance(value, tree.Name):
                    self._need_options([value])
                return replace(
                    statement,
                    name=replace(name, text=self.prefix + name.text),
                    value=self._substituted(value, meanings),
                )
            case tree.Default(name=name):
                self._need_options([name])
            case tree.Formerly(names=names):
                self._need_options(names)
            case tree.Prefer():
                return statement
        return self._substituted(statement, meanings)

    def _need_options(self, names: Iterable[tree.Name]) -> None:
        """A declaration about an option is void if the call gives some other value in the option's place."""
        if not all(isinstance(self._meanings.get(each.text, each), tree.Name) for each in names):
            raise _Dropped

    def _requirement(self, statement: tree.Require) -> tree.Require:
        bound = {x.text for x in tree.walk(statement.test) if isinstance(x, tree.Name) and x.text in self.bound}
        if any((value := self._meanings[name]) is None or self.flow.facts_in(value) for name in bound):
            raise _Dropped  # The option is bound to a value that only the update computes.
        done = self._substituted(statement, self._meanings)
        return replace(done, test=replace(done.test, span=self.call)) if bound else done

    def _substituted(self, node: tree.Node, meanings: Meanings) -> tree.Node:
        try:
            return substituted(node, meanings)
        except NotStatic as found:
            raise _not_static(found.name) from None


class _Dropped(Exception):
    """The declaration says nothing about this call."""


def _not_static(name: tree.Name) -> SpecError:
    message = f"'{name.text}' is needed outside the update, but this call computes it there"
    return error(name.span, message, "pass an option, or a value that is made of options")


def _names_in(block: tree.Block) -> set[str]:
    return {each.text for each in tree.walk(block) if isinstance(each, tree.Name)}


def _under(conditions: Iterable[Claim], block: tree.Block, kind: type[tree.If] = tree.If) -> tree.Block:
    for test, holds in reversed(list(conditions)):
        block = (kind(test.span, "", test, spelled(test), *((block, ()) if holds else ((), block))),)
    return block


def _folded(statement: tree.Statement) -> tree.Require:
    """A requirement under `if`s as one line, which can open a block."""
    if isinstance(statement, tree.Require):
        return statement
    assert isinstance(statement, tree.If)
    inner, test = _folded((statement.then + statement.otherwise)[0]), statement.test
    return replace(
        inner, test=tree.Binary(test.span, negation(test) if statement.then else test, "or", inner.test, test.span)
    )
