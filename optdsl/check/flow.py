"""Follows a block line by line, to know at each call which names hold static values, and what it takes to get there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from optdsl.check.names import assigned
from optdsl.check.parts import LASTING, Functions
from optdsl.check.statics import Claim, NotStatic, connected, fact_of, negation, substituted
from optdsl.diagnostics import limits
from optdsl.syntax import tree

_CHANGING = ("step", "machine_eps")
# The condition under which a block runs to its end.
_Onward = tree.Expression | bool


class Flow(ABC):
    """`meanings` and `conditions` hold at the line at hand. `obstacle` says why no state can advance there, if so."""

    def __init__(self, functions: Functions, conditions: tuple[Claim, ...] = (), obstacle: str = "") -> None:
        self.functions, self.conditions, self.obstacle = functions, conditions, obstacle
        self.depth = 0  # Of the blocks and expressions that are open, the callers' included.
        self.meanings: dict[str, tree.Expression | None] = dict.fromkeys(("grad", *_CHANGING))

    @abstractmethod
    def name(self, node: tree.Name) -> tree.Expression:
        """What takes the place of a name that is read."""

    @abstractmethod
    def target(self, node: tree.Name) -> tree.Name:
        """What takes the place of a name that is assigned."""

    @abstractmethod
    def call(self, node: tree.Call) -> tree.Call:
        """What takes the place of a call, whose arguments are done."""

    def static(self, node: tree.Expression) -> tree.Expression | None:
        """The same value in the optimizer's names, if it is made of options and of the parameter's sizes."""
        value = self.fixed(node)
        return value if value and "param" not in self.facts_in(value) else None

    def fixed(self, node: tree.Expression) -> tree.Expression | None:
        """Like `static`, but it may also read the parameter as the update got it."""
        try:
            value = substituted(node, self.meanings)
        except NotStatic:
            return None
        is_small = next(islice(tree.walk(value), 2 * limits.NESTING, None), None) is None
        return value if is_small and "change" not in self.facts_in(value) else None

    def facts_in(self, node: object) -> set[str]:
        """What it reads beside options: any of "ndim", "size", "param", and "change" for what differs between steps."""
        facts, measured = set[str](), set[object]()
        for each in tree.walk(node):
            if isinstance(each, tree.Attribute) and (fact := fact_of(each)):
                facts.add(fact)
                measured.add(each.owner)
            elif isinstance(each, tree.Name) and each.text == "param" and each not in measured:
                facts.add("param")
            elif isinstance(each, tree.Call):
                facts |= self._facts_in_call(each)
        return facts

    def _facts_in_call(self, call: tree.Call) -> set[str]:
        function = self.functions.written(call)
        code = tuple(each.declarations + each.body for each in self.functions.reached(function)) if function else ()
        nodes = [call.callee, *(keyword for keyword, _ in call.arguments), *tree.walk(code)]
        names = {each.text for each in nodes if isinstance(each, tree.Name)}
        has_state = function and self.functions.declares(function, LASTING)
        if has_state or not names.isdisjoint((*_CHANGING, "randn", "every", "is_new", "per")):
            return {"change"}
        return {fact for each in tree.walk(code) if (fact := fact_of(each))}

    def block(self, block: tree.Block) -> tree.Block:
        return self._block(block)[0]

    def expression(self, node: tree.Expression) -> tree.Expression:
        self.depth += 1
        done = self._expression(node)
        self.depth -= 1
        return done

    def _expression(self, node: tree.Expression) -> tree.Expression:
        match node:
            case tree.Name():
                return self.name(node)
            case tree.Conditional(then=then, test=test, otherwise=otherwise):
                test, then, otherwise = self._choice(test, then, otherwise)
                return replace(node, then=then, test=test, otherwise=otherwise)
            case tree.Binary(operator="and" | "or"):
                left = self.expression(node.left)
                with self.under(self.static(left), node.operator == "and"):
                    return replace(node, left=left, right=self.expression(node.right))
            case tree.Comparison(operands=operands) if len(operands) > 2:
                first = tuple(map(self.expression, operands[:2]))
                with self.obstructed("a chain of comparisons may stop before this call"):
                    return replace(node, operands=(*first, *map(self.expression, operands[2:])))
            case tree.Call(callee=tree.Name(text=name)) if not self.functions.written(node):
                return self._builtin(node, name)
            case tree.Call():
                return self.call(tree.mapped(node, self.expression))
        return tree.mapped(node, self.expression)

    @contextmanager
    def under(self, test: _Onward | None, holds: bool = True) -> Iterator[None]:
        """A test that is not static adds no condition."""
        outer = self.conditions
        if isinstance(test, tree.Expression):
            self.conditions += (Claim(test, holds),)
        try:
            yield
        finally:
            self.conditions = outer

    @contextmanager
    def obstructed(self, obstacle: str) -> Iterator[None]:
        outer, self.obstacle = self.obstacle, self.obstacle or obstacle
        try:
            yield
        finally:
            self.obstacle = outer

    def _choice(self, test: tree.Expression, *sides: tree.Expression) -> list[tree.Expression]:
        done = [self.expression(test)]
        for side, holds in zip(sides, (True, False), strict=True):
            with self.under(self.static(done[0]), holds):
                done.append(self.expression(side))
        return done

    def _builtin(self, call: tree.Call, name: str) -> tree.Call:
        by_position = iter(("condition", "a", "b") if name == "where" else ("x",))
        given = {keyword.text if keyword else next(by_position, ""): value for keyword, value in call.arguments}
        done = {}
        if name == "where" and given.keys() == {"condition", "a", "b"}:
            nodes = given["condition"], given["a"], given["b"]
            done = dict(zip(nodes, self._choice(*nodes), strict=True))
        elif name in ("zeros", "full", "randn") and "x" in given:
            with self.obstructed(f"'{name}' doesn't compute its argument"):
                done = {given["x"]: self.expression(given["x"])}
        return tree.mapped(call, lambda node: done.get(node) or self.expression(node))

    def _block(self, block: tree.Block) -> tuple[tree.Block, _Onward]:
        done = []
        onward: _Onward = True
        self.depth += 1
        for statement in block:
            with self.under(onward):
                statement, goes_on = self._statement(statement)
            done.append(statement)
            onward = connected(onward, "and", goes_on)
        self.depth -= 1
        return tuple(done), onward

    def _statement(self, statement: tree.Statement) -> tuple[tree.Statement, _Onward]:
        match statement:
            case tree.If():
                return self._branch(statement)
            case tree.For():
                varying = dict.fromkeys(name.text for name in assigned((statement,)))
                statement = replace(statement, over=self.expression(statement.over))
                self.meanings |= varying
                with self.obstructed("this call is in a loop"):
                    statement = replace(statement, body=self.block(statement.body))
                self.meanings |= varying
            case tree.Assign():
                statement = replace(statement, value=self.expression(statement.value), name=self.target(statement.name))
                self.meanings[statement.name.text] = self.fixed(statement.value)
            case tree.Unpack():
                value = self.expression(statement.value)
                statement = replace(statement, value=value, names=tuple(map(self.target, statement.names)))  # type: ignore[arg-type]
                self.meanings |= dict.fromkeys(name.text for name in statement.names)
            case tree.Return() | tree.Require():
                statement = tree.mapped(statement, self.expression)
            case tree.Invoke():
                self.meanings |= dict.fromkeys([self.target(name).text for name in statement.names] or ["param"])
        return statement, not isinstance(statement, tree.Return)

    def _branch(self, statement: tree.If) -> tuple[tree.If, _Onward]:
        test = self.expression(statement.test)
        static, before, sides = self.static(test), self.meanings, []
        for block, holds in ((statement.then, True), (statement.otherwise, False)):
            self.meanings = dict(before)
            with self.under(static, holds):
                sides.append((*self._block(block), self.meanings))
        (then, a, first), (otherwise, b, second) = sides
        if a is False or b is False:
            self.meanings = second if a is False else first
        else:
            self.meanings = {name: self._merged(name, static, first, second) for name in first | second}
        if static and a is not b:
            a, b = connected(static, "and", a), connected(negation(static), "and", b)
        return replace(statement, test=test, then=then, otherwise=otherwise), connected(a, "or", b)

    @staticmethod
    def _merged(
        name: str, test: tree.Expression | None, *sides: dict[str, tree.Expression | None]
    ) -> tree.Expression | None:
        first, second = (each.get(name) for each in sides)
        if first is second:
            return first
        return tree.Conditional(first.span, first, test, second) if test and first and second else None
