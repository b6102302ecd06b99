"""Collects straight-line single assignments, each under the guard that is in force."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from optdsl.check.values import real
from optdsl.diagnostics import Log, limits
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Assign,
    Binding,
    Const,
    Expr,
    Field,
    Given,
    Guard,
    IsNew,
    Level,
    Op,
    OptionIs,
    OptionValue,
    Scope,
    Select,
    Store,
    Test,
    Type,
    Var,
    static_part,
)
from optdsl.ir.conditions import Conditions
from optdsl.ir.sharing import scope_of


@dataclass
class Side:
    """The statements of one side of a condition, or of the whole body.

    `conditions` has the static conditions that are bound here or further out, so that each is bound once.
    `assumed` has the guards of the states that are used here, and `bindings` the names that the author binds here.
    """

    guard: Guard = ()
    conditions: dict[Expr, Var] = field(default_factory=dict)
    body: list[Assign] = field(default_factory=list)
    assumed: set[Guard] = field(default_factory=set)
    bindings: list[Binding] = field(default_factory=list)


@dataclass(frozen=True)
class Branch:
    """Both sides of a condition. They join the enclosing body when the branch is closed."""

    condition: Var
    then: Side
    otherwise: Side
    span: Span
    is_fresh: bool


class Builder:
    def __init__(self, fields: Iterable[Field], log: Log) -> None:
        self.side = Side()
        self._log = log
        self._versions: Counter[str] = Counter()
        self._known: dict[Var, Expr] = {}
        self._conditions = Conditions(fields)
        self._count = 0
        self.statements: dict[Var, Assign] = {}
        self.counters: list[Var] = []  # Of loops.
        self.scopes: dict[Var, Scope] = {}
        self.terms: list[Store] = []

    def assign(self, name: str, value: Expr, span: Span | None, comment: str = "", under: Guard = ()) -> Var:
        """`under` adds tests to the guard in force."""
        self._count += 1
        if self._count > limits.STATEMENTS and span:
            message = f"this spec has more than {limits.STATEMENTS:,} statements once its functions are inlined"
            self._log.stop(span, message)
        var = self.variable(name, value.level, value.type)
        guard = self.side.guard + tuple(test for test in under if test not in self.side.guard)
        self.statements[var] = Assign(var, value, guard, comment, span)
        self.side.body.append(self.statements[var])
        self._conditions.define(var, value)
        self.scopes[var] = scope_of(value, self.scopes)
        if isinstance(known := self.known(value), Const) or known == Given("ndim"):
            self._known[var] = known
        return var

    def variable(self, name: str, level: Level, kind: Type = Type.REAL) -> Var:
        """A loop gives it its values, unless a statement does."""
        var = Var(name, self._versions[name], level, kind)
        self._versions[name] += 1
        self.scopes[var] = Scope.PARAMETER
        return var

    def bind(self, name: str, value: Expr, span: Span | None) -> Var:
        return value if isinstance(value, Var) else self.assign(name, value, span)

    def known(self, expr: Expr) -> Expr:
        """Sees through names to a constant or the rank."""
        return self._known.get(expr, expr) if isinstance(expr, Var) else expr

    def decided(self, test: Expr) -> bool | None:
        """The value of a test, if it is a constant or the guard in force is made of it."""
        if isinstance(known := self.known(test), Const):
            return bool(known.value)
        var = self.side.conditions.get(test, test)
        return next((enclosing.holds for enclosing in self.side.guard if enclosing.var == var), None)

    def is_implied(self, guard: Guard) -> bool | None:
        """Whether the static conditions in force show that `guard` holds. None if they are too many."""
        premises = ((test.var, test.holds) for test in static_part(self.side.guard))
        return self._conditions.implies(premises, ((test.var, test.holds) for test in guard))

    @contextmanager
    def inside(self, side: Side) -> Iterator[None]:
        outer, self.side = self.side, side
        try:
            yield
        finally:
            self.side = outer

    def aside(self) -> Side:
        """A side whose statements are thrown away."""
        return Side(self.side.guard, dict(self.side.conditions))

    def open(self, test: Expr, span: Span, comment: str = "", name: str = "") -> Branch:
        condition = test if isinstance(test, Var) else self.side.conditions.get(test)
        is_fresh = condition is None
        if condition is None:
            condition = self.assign(name or name_for(test) or "condition", test, span, comment)
            if test.level is Level.GROUP:
                self.side.conditions[test] = condition
        then, otherwise = (
            Side((*self.side.guard, Test(condition, holds)), dict(self.side.conditions)) for holds in (True, False)
        )
        return Branch(condition, then, otherwise, span, is_fresh)

    def withdraw(self, branch: Branch) -> bool:
        """Takes back a branch that turned out to guard nothing, and tells whether it did."""
        assumed = branch.then.assumed | branch.otherwise.assumed
        if branch.then.body or branch.otherwise.body or not all(map(self.is_implied, assumed)):
            return False
        self.side.assumed |= assumed
        test: Expr = branch.condition
        if branch.is_fresh:
            statement = self.side.body.pop()
            test = statement.value
            self.side.conditions.pop(statement.value, None)
            self._known.pop(statement.var, None)
            del self.statements[statement.var]
            self._versions[statement.var.name] -= 1
            self._count -= 1
        for binding in branch.then.bindings + branch.otherwise.bindings:
            guard = tuple((test if each == branch.condition else each, holds) for each, holds in binding.guard)
            self.side.bindings.append(replace(binding, guard=guard))
        return True

    def selection(self, branch: Branch, name: str, then: Expr, otherwise: Expr) -> Select:
        """Binds each side's value within that side. The result may be assigned once the branch is closed."""
        if then.type is not otherwise.type:
            then, otherwise = real(then), real(otherwise)
        with self.inside(branch.then):
            then = self.bind(name, then, branch.span)
        with self.inside(branch.otherwise):
            otherwise = self.bind(name, otherwise, branch.span)
        return Select(branch.condition, then, otherwise)

    def close(self, branch: Branch) -> None:
        self.side.body += branch.then.body + branch.otherwise.body
        self.side.bindings += branch.then.bindings + branch.otherwise.bindings


def name_for(test: Expr) -> str | None:
    """A name that tells a reader of the generated code what a condition is."""
    match test:
        case OptionValue(type=Type.BOOL) | Var():
            return test.name
        case Op("ne" | "gt", (OptionValue(name=name) | Var(name=name), Const(0))):
            return f"has_{name}"
        case Op("not", (OptionIs(name=name, value=None),)):
            return f"has_{name}"
        case OptionIs():
            name = f"{test.name}_is_{'none' if test.value is None else test.value}"
            return name if name.isascii() and name.isidentifier() else None
        case IsNew():
            return f"{test.state}_is_new"
        case Op("not", (operand,)) if inner := name_for(operand):
            return f"not_{inner}"
    return None
