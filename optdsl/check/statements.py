"""Elaborates statements and inlines functions. Each `if` becomes guards, and a select for each name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain, count, takewhile

from optdsl.check import matrices, values
from optdsl.check.builder import Branch, Side
from optdsl.check.builtins import call_builtin
from optdsl.check.context import BLOCKS, Context, Frame, Place, Scope, Unset
from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.loops import repeat
from optdsl.check.names import assigned
from optdsl.check.parts import Called, Copy, key_in_function, name_at
from optdsl.check.shapes import sides_at
from optdsl.check.sharing import check_assignment
from optdsl.check.sizes import EVERY_CASE
from optdsl.check.statics import Passed
from optdsl.check.tables import name_table, row_of
from optdsl.check.values import Symbol, Value
from optdsl.check.vocabulary import TENSORS
from optdsl.diagnostics import AlreadyReported, SpecError, error
from optdsl.diagnostics.source import Span
from optdsl.ir import Const, Expr, Guard, Level, Matrix, Select, State, Type, Var, children, join
from optdsl.syntax import tree

# Where a function's result is kept in its scope. It is a keyword, so it can't be a name of the author's. Further
# results are under "return 1" and so on.
_RESULT = "return"


class Elaborator(ExpressionElaborator):
    """`widened` has the assignment that last gave each state a value too fine for it."""

    def __init__(self, context: Context, rank: int | None, place: Place) -> None:
        super().__init__(context, rank, place)
        self.widened: dict[str, Span] = {}
        self.last_assigned: dict[str, Span] = {}  # Of shared states and modes.
        self._result_name = ""

    def absent_state(self, node: tree.Name) -> Exception:
        line = self.context.outline.states[node.text].span.line
        if self.rank is None:
            return error(node.span, f"{self.place.what} can't read the state '{node.text}'", self.place.advice)
        if self.place not in BLOCKS:
            return error(node.span, f"state '{node.text}' is not declared yet", self.place.advice)
        message = f"state '{node.text}' does not exist here, for a parameter of rank {self.rank}"
        return error(node.span, message, f"use it under the condition that its declaration on line {line} has")

    def block(self, block: tree.Block) -> None:
        for index, statement in enumerate(block):
            if isinstance(statement, tree.If) and statement.returns:
                # What follows runs only on the paths that have not returned, so it moves into each side.
                rest = block[index + 1 :]
                self._attempt(replace(statement, then=statement.then + rest, otherwise=statement.otherwise + rest))
                return
            self._attempt(statement)
            if isinstance(statement, tree.Return):
                return

    def invoke(self, statement: tree.Invoke) -> None:
        """Only an update has these."""

    def reach(self, call: Called, arguments: Scope) -> None:
        """Notes a call of a part that has states. Only an update has these."""

    def call(self, node: tree.Call | tree.Subscript, name: str | None) -> Value:
        return self._results(node, name, 1)[0]

    def _results(self, node: tree.Call | tree.Subscript, name: str | None, wanted: int) -> list[Value]:
        if isinstance(node, tree.Subscript):
            return [*row_of(self, node, wanted)]
        if len(results := self._inline(node, name)) != wanted:
            message = f"this gives {len(results)} value{'s' * (len(results) > 1)}, and {wanted} would fit here"
            raise error(node.span, message, "assign each to a name of its own: 'a, b = f(x)'" * (wanted == 1))
        return results

    def _inline(self, node: tree.Call, name: str | None) -> list[Value]:
        callee = self.context.resolution.calls[node]
        function = callee.function
        if isinstance(function, str):
            if function in matrices.NAMES:
                return [*matrices.call_on_matrices(self, node, function, callee.arguments)]
            return [call_builtin(self, node, function, callee.arguments, name)]
        is_routine = function in self.context.resolution.routines
        scope: Scope = {key: self._argument(key, argument, is_routine) for key, argument in callee.arguments.items()}
        given = dict(scope)
        lent: dict[str, str] = {}  # The keys of the states that a part works on, here and in its own scope.
        if isinstance(function, Copy):
            if function.states:
                self.reach(function.states, scope)
            lent = self._lent(function)
            scope |= {name: self.context.option_scope[full] for name, full in function.options.items()}
            scope |= {inner: self.frame.scope[outer] for outer, inner in lent.items()}
        caller, calls = (self.frame, self._result_name), (*self.frame.calls, node.span)
        functions = (*self.frame.functions, (node.callee if isinstance(node.callee, tree.Name) else function.name).text)
        self.frame = Frame(scope, calls, self.frame.branch_level, is_routine or self.frame.in_routine, functions)
        self._result_name = name or function.name.text
        for each in function.parameters:
            if not isinstance(argument := given.get(each.text, Unset()), Unset):
                self.record("argument", each.text, argument, each.span, callee.arguments[each.text].span)
        try:
            with self.nested(node.span):
                self.block(function.body)
            results = [self.frame.scope[key] for key in _result_keys(self.frame.scope)]
        finally:
            self.frame, self._result_name = caller
        self.frame.scope |= {outer: scope[inner] for outer, inner in lent.items()}
        if not results or any(isinstance(each, Unset) for each in results):
            raise AlreadyReported
        return [each for each in results if not isinstance(each, Unset)]

    def _lent(self, part: Copy) -> dict[str, str]:
        outline = self.context.outline
        names = sorted(part.reaches & {*outline.states, *outline.shared, *outline.modes})
        return {key: key_in_function(name) for name in names if (key := self.frame.key(name)) in self.frame.scope}

    def _argument(self, name: str, node: tree.Expression, is_whole: bool) -> Value:
        """An option is passed as itself, so that the function can test it for None or for a choice."""
        value = self.value(node, name)
        if is_whole and not isinstance(value, Symbol) and not value.level.is_scalar:
            self.need_matrices("a matrix routine", node.span)
            value = self.whole(value)
        return value if isinstance(value, Symbol) or not children(value) else self._named(name, value, node.span)

    def _attempt(self, statement: tree.Statement) -> None:
        """After an error, what the statement would have assigned gives no more errors."""
        with self.context.log.catching(self.frame.called_from), self.nested(statement.span):
            match statement:
                case tree.Assign(value=tree.Tuple() as rows):
                    name_table(self, statement.name, rows)
                case tree.Assign():
                    self._assign(statement.name, statement)
                case tree.Unpack(names=names):
                    if statement.value in self.context.resolution.broken:
                        raise AlreadyReported
                    for name, result in zip(names, self._unpacked(statement), strict=True):
                        self._assign(name, statement, result)
                case tree.If():
                    self._branch(statement)
                case tree.For() if self.frame.called_from:
                    repeat(self, statement, self.block)
                case tree.Return():
                    self._return(statement)
                case tree.Invoke():
                    self.invoke(statement)
            return
        self.frame.scope |= {name.text: Unset() for name in assigned((statement,))}
        if tree.contains((statement,), tree.Return):
            self.frame.scope[_RESULT] = Unset()

    def _unpacked(self, statement: tree.Unpack) -> list[Expr]:
        results = self._results(statement.value, None, len(statement.names))
        return [self.settled(values.computable(each, statement.value.span), statement.span) for each in results]

    def _assign(self, target: tree.Name, statement: tree.Assign | tree.Unpack, value: Expr | None = None) -> None:
        key, name = target.text, name_at(target.text)
        state = self.state(target)
        value = value or self.expr(statement.value, name)
        is_shared = self.is_declared(key, self.context.outline.shared)
        if state or is_shared or name in TENSORS:
            value = values.real(value)
        if is_shared or self.is_declared(key, self.context.outline.modes):
            check_assignment(self, replace(target, text=name), value, statement.value.span)
            self.last_assigned[name] = target.span
        if state or (name == "param" and not self.frame.called_from):
            value = self._fitted(value, state, statement.value.span)
        condition = self.frame.branch_level
        if state and not state.level.covers(condition):
            message = f"state '{name}' has one value per {state.level}, but this condition varies per {condition}"
            raise error(target.span, message, "assign it outside the 'if', or reduce the condition")
        if state and not state.level.covers(value.level):
            self.widened[name] = statement.value.span
        self.frame.scope[key] = value = self._named(name, value, statement.span, statement.comment)
        self.record("assignment", key, value, target.span, statement.span)

    def _fitted(self, value: Expr, state: State | None, span: Span) -> Expr:
        """In the shape of a state or else of the parameter, if either it or the value is shaped."""
        level, what = (state.level, f"state '{state.name}'") if state else (Level.ELEMENT, "the parameter")
        if Level.SHAPED not in (level, value.level):
            return value
        if level.is_scalar:
            raise error(span, f"this is a matrix, but {what} is one number", "reduce it, as in mean(x)")
        value = self.shapes.fitted(value, (state and state.sides) or sides_at(level), what, span)
        return value if level is Level.SHAPED else Matrix("at_level", (value,), level=level)

    def _return(self, statement: tree.Return) -> None:
        nodes = statement.value.items if isinstance(statement.value, tree.Tuple) else (statement.value,)
        for at, node in enumerate(nodes):
            value = self.expr(node, self._result_name)
            if statement.comment or _size(value) > _LARGEST_UNNAMED_RESULT:
                value = self._named(self._result_name, value, statement.span, statement.comment)
            self.frame.scope[f"{_RESULT} {at}" if at else _RESULT] = value
            self.record("result", self._name_of_result(at, len(nodes)), value, node.span)

    def _name_of_result(self, at: int, count: int) -> str:
        return f"{''.join(self.frame.functions[-1:])}()" + f"[{at}]" * (count > 1)

    def _named(self, name: str, value: Expr, span: Span, comment: str = "") -> Expr:
        if isinstance(value, Const) and value.type is Type.BOOL:
            return value  # A settled condition leaves no statement, which could tell equal ranks apart.
        if isinstance(value, Var) and value.name == name and not comment:
            return value
        self.shapes.of(var := self.builder.assign(name, value, span, comment), span)
        return var

    def open(self, statement: tree.If, test: Expr) -> Branch:
        name = statement.test.name if isinstance(statement.test, Passed) else ""
        return self.builder.open(test, statement.span, statement.comment, name)

    def _branch(self, statement: tree.If) -> None:
        test = self.narrowed(self.test(statement.test), statement.test.span)
        self.record("branch", "", test, statement.span, statement.test.span)
        decided = self.builder.decided(test)
        if decided is not None:
            self.block(statement.then if decided else statement.otherwise)
            return
        branch = self.open(statement, test)
        with self._side(branch.then, test.level) as then:
            self.block(statement.then)
        with self._side(branch.otherwise, test.level) as otherwise:
            self.block(statement.otherwise)
        self.merge(branch, then, otherwise)

    @contextmanager
    def _side(self, side: Side, condition: Level) -> Iterator[Scope]:
        frame = replace(self.frame, scope=dict(self.frame.scope), branch_level=join(self.frame.branch_level, condition))
        with self.within(frame), self.builder.inside(side):
            yield frame.scope

    def merge(self, branch: Branch, then: Scope, otherwise: Scope) -> None:
        selections = {}
        returned = _result_keys(then), _result_keys(otherwise)
        is_sound = Unset() not in (then.get(_RESULT), otherwise.get(_RESULT))
        if all(returned) and is_sound and returned[0] != returned[1]:
            message = f"one side of this returns {len(returned[0])} and the other {len(returned[1])} values"
            raise error(branch.span, message, "return as many on every path")
        results = max(returned, key=len)
        for name in (x for x in then | otherwise if not results or x in results or x != name_at(x)):
            a, b = then.get(name, Unset(branch.span)), otherwise.get(name, Unset(branch.span))
            if self.frame.in_routine and Unset(branch.span) in (a, b) and self.static(branch.condition):
                a, b = self._or_gap(a, b), self._or_gap(b, a)
            if a is b:
                self.frame.scope[name] = a
            elif isinstance(a, Unset) or isinstance(b, Unset):
                self.frame.scope[name] = Unset() if Unset() in (a, b) else a if isinstance(a, Unset) else b
            else:
                sides = values.computable(a, branch.span), values.computable(b, branch.span)
                selections[name] = self.builder.selection(branch, self._spelling(name), *sides)
        self.builder.close(branch)
        for name, selection in selections.items():
            state = self.states.get(name_at(name)) if self.is_declared(name, self.states) else None
            under = state.guard if state else ()
            self.frame.scope[name] = merged = self._selected(name, selection, branch.span, under)
            written = self._name_of_result(results.index(name), len(results)) if name in results else name
            if isinstance(merged, Expr) and not branch.condition.level.is_scalar:
                self.record("merged", written, merged, branch.span)

    def _or_gap(self, value: Value | Unset, other: Value | Unset) -> Value | Unset:
        """In a routine, a name may be assigned and read under the same condition on sizes."""
        if not (isinstance(value, Unset) and isinstance(other, Expr)):
            return value
        gap = self.builder.assign("nothing", Const(False if other.type is Type.BOOL else 0.0), None)
        self.shapes.gaps[gap] = EVERY_CASE
        return gap

    def _selected(self, name: str, selection: Select, span: Span, under: Guard) -> Expr | Unset:
        sides = ((selection.then, True), (selection.otherwise, False))
        gaps = [
            self.shapes.where(selection.test, holds) & x for side, holds in sides if (x := self.shapes.gaps.get(side))
        ]
        try:
            value = selection if gaps else self.settled(selection, span)
            self.shapes.of(value, span)
        except SpecError:
            if name.partition(" ")[0] == _RESULT:
                raise
            return Unset(span, "gets shapes that don't fit each other from the 'if' on")
        if self.is_declared(name, self.states) or (name == "param" and not self.frame.called_from):
            value = self._fitted(value, self.states.get(name_at(name)), span)
        var = self.builder.assign(self._spelling(name), value, span, "", under)
        self.shapes.of(var, span)
        self.shapes.gaps[var] = reduce(int.__or__, gaps, 0)
        return var

    def _spelling(self, name: str) -> str:
        return self._result_name if name.partition(" ")[0] == _RESULT else name_at(name)


def _result_keys(scope: Scope) -> list[str]:
    return list(takewhile(scope.__contains__, chain([_RESULT], (f"{_RESULT} {at}" for at in count(1)))))


# A small result joins its caller's expression. A larger one is named, which bounds the depth of any tree.
_LARGEST_UNNAMED_RESULT = 16


def _size(expr: Expr) -> int:
    return 1 + sum(map(_size, children(expr)))
