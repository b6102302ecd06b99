"""Elaborates expressions: types them, and settles what the rank and the pinned options decide."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import TypeVar

from optdsl.check import values
from optdsl.check.advice import for_name_of_the_optimizer
from optdsl.check.builder import Branch, Builder
from optdsl.check.context import IDLE, METHOD, VIEW, Context, Frame, Place, Scope, Unset
from optdsl.check.parts import name_at
from optdsl.check.shapes import Shapes
from optdsl.check.sizes import as_static
from optdsl.check.statics import Passed
from optdsl.check.values import Symbol, Table, Value
from optdsl.check.vocabulary import GIVEN, OWN_RANK, SCALARS, TENSORS
from optdsl.diagnostics import AlreadyReported, error, limits
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Binding,
    Const,
    Expr,
    Given,
    Level,
    Matrix,
    Op,
    OptionIs,
    OptionValue,
    Select,
    State,
    Type,
    Var,
    children,
    op,
)
from optdsl.ir.bindings import Call, Kind
from optdsl.syntax import tree

_Value = TypeVar("_Value", bound=Value)


class ExpressionElaborator(ABC):
    """`rank` is None for code that must serve every rank."""

    def __init__(self, context: Context, rank: int | None, place: Place) -> None:
        self.context = context
        self.rank = rank
        self.depends_on_rank = False
        self.place, self.is_between_steps = place, place in (METHOD, IDLE)
        self.builder = Builder(context.fields.values(), context.log)
        self.shapes = Shapes(context.sizes, self.builder, self.static)
        self.frame = Frame(dict(context.option_scope))
        self.states: dict[str, State] = {}
        # The declared names that the code at hand can see.
        self.declared: Collection[str] = {name for layer in context.outline.layers for name in layer.names}
        self.first_value = ""  # The name of the one at hand. Copies of a part share its text, but not its noise.
        self._depth = 0

    @abstractmethod
    def call(self, node: tree.Call | tree.Subscript, name: str | None) -> Value: ...

    @property
    def rule_name(self) -> str:
        """That of the optimizer or the wrapper whose code is at hand."""
        return self.context.outline.layers[0].optimizer.name.text

    def record(self, kind: Kind, key: str, value: Value, span: Span, value_span: Span | None = None) -> None:
        """Adds a name that the author has bound to the record that tools read."""
        outline, frame = self.context.outline, self.frame
        is_tensor = key in TENSORS and not frame.calls
        is_slot = is_tensor or any(self.is_declared(key, x) for x in (outline.states, outline.shared, outline.modes))
        calls, held = tuple(map(Call, frame.functions, frame.calls)), values.recorded(value)
        if key != "_" and " " not in name_at(key):  # The compiler's own names have a space.
            guard = tuple((test.var, test.holds) for test in self.builder.side.guard)
            self.builder.side.bindings.append(
                Binding(name_at(key), kind, held, span, value_span or span, self.rule_name, calls, is_slot, guard)
            )

    def value(self, node: tree.Expression, name: str | None = None) -> Value:
        """`name` is what the value will be called, should it need statements of its own."""
        value = self._value(node, name)
        return value if isinstance(value, Symbol) else self.settled(value, getattr(node, "operator_span", node.span))

    def _value(self, node: tree.Expression, name: str | None) -> Value:
        with self.nested(node.span):
            if node in self.context.resolution.broken:
                raise AlreadyReported
            match node:
                case tree.Name():
                    value = self._read(node)
                    if self.context.records_reads:
                        self.record("read", node.text, value, node.span)
                    return value
                case tree.Literal():
                    return values.constant(node.value)
                case Passed():
                    with self._as_passed():
                        return self._as_named(node, self.value(node.value, name))
                case tree.Unary(operator="not"):
                    return values.negation(self.test(node.operand))
                case tree.Unary():
                    operand = self.real(node.operand)
                    return op("neg", operand) if node.operator == "-" else operand
                case tree.Binary(operator="and" | "or"):
                    return self._deciding_operand(node, name)
                case tree.Binary():
                    return self._arithmetic(node)
                case tree.Comparison():
                    return self._chain(node)
                case tree.Conditional():
                    return self.conditional(node.test, node.then, node.otherwise, name)
                case _ if node in self.context.resolution.facts:
                    return self._fact(node)
                case _ if node in self.context.resolution.inner_options:
                    return self.context.inner_option(node)
                case tree.Attribute():
                    return Matrix("transpose", (self.matrix(node.owner, "'.T'"),))
                case tree.Subscript(owner=tree.Attribute(owner=owner)):
                    return self.shapes.of(self.matrix(owner, "'.shape'"), owner.span)[self.axis(node.index)]
                case tree.Call() | tree.Subscript():
                    return self.call(node, name)
            assert isinstance(node, tree.Tuple)
            return values.written_out(node, name)

    def expr(self, node: tree.Expression, name: str | None = None) -> Expr:
        return values.computable(self.value(node, name), node.span)

    def real(self, node: tree.Expression, name: str | None = None) -> Expr:
        return values.real(self.expr(node, name))

    def matrix(self, node: tree.Expression, what: str) -> Expr:
        self.need_matrices(what, node.span)
        if (value := self.real(node)).level.is_scalar:
            raise error(node.span, f"this is a number, and {what} needs a matrix", "to scale by a number, write '*'")
        return value

    def size(self, node: tree.Expression) -> Expr:
        size = self.static(self.real(node))
        if size is None or (isinstance(size, Const) and (size.value < 0 or size.value % 1)):
            raise error(node.span, "this is not a size", "make it of whole numbers, int options and param.shape[i]")
        return size

    def axis(self, node: tree.Expression) -> int:
        known = None if isinstance(node, tree.Tuple) else self.builder.known(self.expr(node))
        if not isinstance(known, Const) or known.value not in (-1, -2):
            raise error(node.span, "the axis must be -1 or -2", "a matrix has only rows and columns")
        return int(known.value)

    def static(self, expr: Expr) -> Expr | None:
        return as_static(expr, self.context.fields, self.builder.statements, self._from_end)

    def counted(self, expr: Expr) -> Expr | None:
        """A whole number as a static tree, which may hold the counters of loops."""
        found = as_static(expr, self.context.fields, self.builder.statements, int, self.builder.counters)
        return None if isinstance(found, Const) and found.value % 1 else found

    def _from_end(self, axis: int) -> int:
        if axis < 0 or self.rank is None or self.place is VIEW:
            return axis
        self.context.top_rank = max(self.context.top_rank, axis + 3)
        self.shapes.counts_from_batch |= self.rank > 2
        return axis - self.rank if axis >= self.rank - 2 >= 0 else axis

    def settled(self, value: Expr, span: Span) -> Expr:
        """Checks a shaped value. Outside a routine, one that has a level's shape takes that level, for the kernels."""
        if value.level is not Level.SHAPED:
            return value
        sides = self.shapes.of(value, span)
        if isinstance(value, Select) and not self.shapes.fills(value, span):
            value = Matrix("expand", (value, *sides), type=value.type)
        return value if self.frame.in_routine else self.narrowed(value, span)

    def narrowed(self, value: Expr, span: Span) -> Expr:
        level = self.shapes.level_of(self.shapes.of(value, span)) if value.level is Level.SHAPED else value.level
        return value if level is value.level else Matrix("at_level", (value,), level=level, type=value.type)

    def whole(self, value: Expr) -> Expr:
        """An array as a shaped value."""
        is_plain = value.level.is_scalar or value.level is Level.SHAPED
        return value if is_plain else Matrix("at_level", (value,), type=value.type)

    def test(self, node: tree.Expression) -> Expr:
        """An expression's truth, as Python's `if` sees it."""
        if isinstance(node, Passed):
            with self._as_passed():
                return self._as_named(node, self.test(node.value))
        if isinstance(node, tree.Binary) and node.operator in ("and", "or"):
            with self.nested(node.span):
                return self._connect(node.operator, self.test(node.left), partial(self.test, node.right), node.span)
        return self._truth(self.value(node), node.span)

    def conditional(
        self, test: tree.Expression, then: tree.Expression, otherwise: tree.Expression, name: str | None
    ) -> Expr:
        sides = partial(self.expr, then, name), partial(self.expr, otherwise, name)
        self.record("branch", "", truth := self.test(test), then.span, test.span)
        return self._choose(truth, *sides, values.select, name or "chosen", test.span)

    @contextmanager
    def nested(self, span: Span) -> Iterator[None]:
        self.context.spend(span)
        if self._depth > limits.NESTING:
            self.context.log.stop(span, "this is nested too deep once its functions are inlined")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def reading_as(self, place: Place) -> Iterator[None]:
        outer, self.place = self.place, place
        try:
            yield
        finally:
            self.place = outer

    @contextmanager
    def within(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    def _as_passed(self) -> AbstractContextManager[None]:
        return self.within(replace(self.frame, scope=self.frame.scope | self.context.option_scope))

    def _as_named(self, node: Passed, value: _Value) -> _Value:
        if node.name:
            self.record("condition", node.name, value, node.span, node.value.span)
        return value

    def need_matrices(self, what: str, span: Span) -> None:
        self.allow("matrices", span, "a matrix")
        self.need_axis(-2, what, span)

    def allow(self, what: str, span: Span, spelled: str | None = None) -> None:
        if what not in self.place.reads:
            raise error(span, f"{self.place.what} can't read {spelled or repr(what)}", self.place.advice)

    def need_axis(self, axis: int, what: str, span: Span) -> None:
        self.depends_on_rank = True
        least = axis + 1 if axis >= 0 else -axis
        if self.rank is None:
            raise error(span, f"{self.place.what} can't use an axis", self.place.advice)
        if self.rank < least:
            advice = f"put it under 'if param.ndim >= {least}:', or add 'require param.ndim >= {least}'"
            raise error(span, f"{what} needs a parameter of rank {least} or more", advice)

    def is_declared(self, key: str, among: Collection[str]) -> bool:
        name = name_at(key)
        return name in among and name in self.declared and name not in GIVEN and key == self.frame.key(name)

    def state(self, node: tree.Name) -> State | None:
        """The state that a name stands for, if any. It is an error to use one where it may not exist."""
        name = name_at(node.text)
        if not self.is_declared(node.text, self.context.outline.states):
            return None
        self.allow("state", node.span, f"the state '{name}'")
        state = self.states.get(name)
        if state is None:
            raise AlreadyReported if node.text in self.frame.scope else self.absent_state(replace(node, text=name))
        is_implied = self.builder.is_implied(state.guard)
        if not is_implied:
            line = self.context.outline.states[name].span.line
            advice = f"use it under an 'if' that tests only options, as its declaration on line {line} is"
            if is_implied is None:
                raise error(node.span, f"too many conditions decide whether state '{name}' exists", advice)
            raise error(node.span, f"state '{name}' may not exist here", advice)
        self.builder.side.assumed.add(state.guard)
        return state

    @abstractmethod
    def merge(self, branch: Branch, then: Scope, otherwise: Scope) -> None:
        """Closes a branch, and gives each name that its sides' scopes have the value of the side that is taken."""

    @abstractmethod
    def absent_state(self, node: tree.Name) -> Exception: ...

    def _read(self, node: tree.Name) -> Value:
        name = node.text
        if node in self.context.resolution.constants:
            return Const(self.context.resolution.constants[node])
        if name in SCALARS:
            self.allow(name, node.span)
            # Outside the update it is the number of updates so far.
            return op("sub", Given(name), Const(1.0)) if name == "step" and self.is_between_steps else Given(name)
        if self.is_declared(name, self.context.outline.shared):
            self.allow("state", node.span, f"the state '{name}'")
        if name in GIVEN and not self.frame.called_from:
            self.allow(name, node.span)
        self.state(node)
        value = self.frame.scope.get(name)
        if value is None:
            if self.frame.calls and (kind := self.context.outline.kind_of(name)):
                raise error(node.span, *for_name_of_the_optimizer(name, kind))
            advice = "assign it on an earlier line; a value that lasts from step to step is a 'state'"
            raise error(node.span, f"'{name_at(name)}' has no value yet", advice)
        if isinstance(value, Unset):
            if value.branch is None:
                raise AlreadyReported
            advice = "assign it before the 'if', or on both sides" if value.why == Unset.why else "keep one shape"
            raise error(node.span, f"'{name_at(name)}' {value.why} line {value.branch.line}", advice)
        if isinstance(value, Var) and (gaps := self.shapes.gaps.get(value)) and gaps & self.shapes.in_force:
            raise error(node.span, f"for some shapes, '{name}' has no value here", "assign it earlier")
        return value

    def _fact(self, node: tree.Expression) -> Given:
        fact = self.context.resolution.facts[node]
        self.allow(f"param.{fact.name}", node.span)
        if fact.name == "prefers_bfloat16" and not self.frame.in_routine:
            advice = "use it in a function that has '@', '.T' or a loop"
            raise error(node.span, "only a matrix routine can read 'param.prefers_bfloat16'", advice)
        if fact == OWN_RANK and not self.context.has_views:
            return Given("ndim")
        # Before the views, the rank is not known. A size is NaN if there is no such axis.
        if fact.axis is not None and fact.name == "shape" and self.place is not VIEW:
            self.need_axis(fact.axis, f"param.shape[{fact.axis}]", node.span)
        return fact

    def _arithmetic(self, node: tree.Binary) -> Expr:
        if node.operator == "@":
            return Matrix("product", (self._factor(node.left), self._factor(node.right)))
        left, right = self.real(node.left), self.real(node.right)
        if node.operator == "//":
            return op("floor", op("div", left, right))
        if node.operator == "%":
            left, right = self._shared("dividend", left, node.span), self._shared("divisor", right, node.span)
            return op("sub", left, op("mul", right, op("floor", op("div", left, right))))
        return values.fused(node.operator, left, right) or op(values.ARITHMETIC[node.operator], left, right)

    def _factor(self, node: tree.Expression) -> Expr:
        """An operand of `@`. Papers write a matrix's inverse root as a power, which here is that of each element."""
        factor = self.matrix(node, "'@'")
        if values.is_root_or_inverse(factor, self.builder.statements) and self.shapes.is_square(factor, node.span):
            advice = "for the matrix's own, take 'values, vectors = eigh(x)', then (vectors * values ** p) @ vectors.T"
            self.context.log.warn(node.span, "this is a power of each element, and not of the matrix", advice)
        return factor

    def _shared(self, name: str, expr: Expr, span: Span) -> Expr:
        """Names a value that is used twice, since copies of copies would grow exponentially."""
        return self.builder.assign(name, expr, span) if children(expr) else expr

    def _truth(self, value: Value, span: Span) -> Expr:
        if isinstance(value, Symbol) and not isinstance(value, Table):
            if not value.is_free:
                return Const(bool(value.setting))
            if value.field and value.field.optional and "" not in value.field.choices:
                return op("not", OptionIs(value.field.name, None))
        expr = values.computable(value, span)
        truth = self.builder.known(expr) if expr.type is Type.BOOL else self._order("!=", expr, Const(0.0), span)
        if isinstance(expr, OptionValue) and self.context.fields[expr.name].optional:
            return op("and", op("not", OptionIs(expr.name, None)), truth)
        return truth

    def _choose(
        self,
        test: Expr,
        then: Callable[[], Expr],
        otherwise: Callable[[], Expr],
        combine: Callable[[Expr, Expr, Expr], Expr],
        name: str,
        span: Span,
    ) -> Expr:
        """One of two values: as a tree, unless a side needs the test as its guard.

        It does if it makes statements, which might compute with an option that is None, or if it reads a
        state that exists only on that side. A side may also call a part, and so change a state.
        """
        decided = self.builder.decided(test)
        if decided is not None:
            return then() if decided else otherwise()
        before = dict(self.frame.scope)
        if not test.level.is_scalar:  # No back end can skip a side, and a side may reduce over all elements.
            chosen = combine(test, then(), otherwise())
            if _changed(before, self.frame.scope):
                message = f"this condition varies per {test.level}, and a call that depends on it changes state"
                raise error(span, message, "to change all of the state, call it on an earlier line; else write an 'if'")
            return chosen
        branch, sides = self.builder.open(test, span), [replace(self.frame, scope=dict(before)) for _ in range(2)]
        with self.builder.inside(branch.then), self.within(sides[0]):
            a = then()
        with self.builder.inside(branch.otherwise), self.within(sides[1]):
            b = otherwise()
        changed = [key for side in sides for key in _changed(before, side.scope)]
        if not changed and self.builder.withdraw(branch):
            return combine(test, a, b)
        selection = self.builder.selection(branch, name, a, b)
        self.merge(branch, *({key: side.scope[key] for key in changed} for side in sides))
        return self.builder.assign(name, selection, span)

    def _connect(self, word: str, left: Expr, right: Callable[[], Expr], span: Span) -> Expr:
        """`and` or `or` of two truths. The right one counts only where the left one does not decide."""
        settled: Callable[[], Expr] = partial(Const, word == "or")

        def combine(test: Expr, then: Expr, otherwise: Expr) -> Expr:
            return values.connect(word, test, then if word == "and" else otherwise)

        then, otherwise = (right, settled) if word == "and" else (settled, right)
        return self._choose(left, then, otherwise, combine, "condition", span)

    def _deciding_operand(self, node: tree.Binary, name: str | None) -> Expr:
        """As in Python, `a or b` is one of its operands, so `eps or 1e-8` is a number."""
        is_and = node.operator == "and"
        left = self.value(node.left)
        if not isinstance(left, Symbol) and left.type is Type.REAL:
            left = self._shared("operand", left, node.span)
        truth = self._truth(left, node.left.span)

        def kept() -> Expr:
            is_bool = not isinstance(left, Symbol) and left.type is Type.BOOL
            return Const(not is_and) if is_bool else values.computable(left, node.left.span)

        def combine(test: Expr, then: Expr, otherwise: Expr) -> Expr:
            if then.type is otherwise.type is Type.BOOL:
                return values.connect(node.operator, test, then if is_and else otherwise)
            return values.select(test, then, otherwise)

        other: Callable[[], Expr] = partial(self.expr, node.right, name)
        then, otherwise = (other, kept) if is_and else (kept, other)
        return self._choose(truth, then, otherwise, combine, name or "chosen", node.span)

    def _chain(self, node: tree.Comparison) -> Expr:
        if {"in", "not in"} & set(node.operators):
            return self._membership(node)
        left = self.value(node.operands[0])
        result: Expr = Const(True)
        for operator, (left_node, right_node) in zip(node.operators, pairwise(node.operands), strict=True):
            if result == Const(False):
                break
            right = self.value(right_node)
            if right_node is not node.operands[-1] and not isinstance(right, Symbol):
                right = self._shared("middle", right, right_node.span)
            result = values.connect("and", result, self._compare(operator, left_node, left, right_node, right))
            left = right
        return result

    def _membership(self, node: tree.Comparison) -> Expr:
        subject, options = node.operands[:2]
        if len(node.operators) > 1 or not isinstance(options, tree.Tuple):
            raise error(node.span, "'in' needs one value and one tuple", 'write mode in ("a", "b")')
        value = self.value(subject)
        value = value if isinstance(value, Symbol) else self._shared("member", value, subject.span)
        tests = [self._compare("==", subject, value, item, self.value(item)) for item in options.items]
        found = reduce(partial(values.connect, "or"), tests)
        return found if node.operators == ("in",) else values.negation(found)

    def _compare(
        self,
        operator: str,
        left_node: tree.Expression,
        left: Value,
        right_node: tree.Expression,
        right: Value,
    ) -> Expr:
        is_identity = operator in ("is", "is not")
        if is_identity and Symbol(None) not in (left, right):
            raise error(right_node.span, f"'{operator}' only tests for None", "to compare, write '==' or '!='")
        if is_identity or operator in ("==", "!="):
            if type(left) is Symbol and not left.field:
                left_node, left, right_node, right = right_node, right, left_node, left
            if isinstance(right, Symbol):
                if right == Symbol(None):
                    self._check_may_be_none(left_node, left)
                same = values.same_symbol(left, right, right_node.span, self.context.fields)
                return same if operator in ("==", "is") else values.negation(same)
        operands = values.computable(left, left_node.span), values.computable(right, right_node.span)
        return self._order(operator, *operands, right_node.span)

    def _check_may_be_none(self, node: tree.Expression, value: Value) -> None:
        """A function may test any argument, since another call may pass an option that can be None."""
        if self.frame.called_from or isinstance(node, Passed):
            return
        field = self.context.fields.get(node.text) if isinstance(node, tree.Name) else None
        if field is None or value is not self.context.option_scope[field.name]:
            name, advice = name_at(getattr(node, "text", "")), "test the option itself, before any assignment"
            if name == "grad":
                advice = "leave this out: the update runs only where there is a gradient"
            elif name in self.states:
                advice = f"a state always has a value; to tell its first update, write is_new({name})"
            raise error(node.span, "only an option can be None", advice)
        if not field.optional:
            raise error(node.span, f"'{field.name}' is never None", "" if field.columns else "add '| None' to its type")

    def _order(self, operator: str, left: Expr, right: Expr, span: Span) -> Expr:
        name, holds = values.COMPARISONS[operator]
        match self.builder.known(left), self.builder.known(right):
            case Const(a), Const(b):
                return Const(holds(a, b))
            case Given("ndim"), Const(b) if self.rank is not None:
                self._note_rank(b, span)
                return Const(holds(self.rank, b))
            case Const(a), Given("ndim") if self.rank is not None:
                self._note_rank(a, span)
                return Const(holds(a, self.rank))
        comparison = Op(name, (values.real(left), values.real(right)))
        return (self.static(comparison) if comparison.level is Level.TENSOR else None) or comparison

    def _note_rank(self, bound: float, span: Span) -> None:
        self.depends_on_rank = True
        if bound > limits.RANK:
            raise error(span, f"param.ndim can't be compared with more than {limits.RANK}")
        self.context.top_rank = max(self.context.top_rank, math.floor(bound) + 1)


def _changed(before: Scope, after: Scope) -> list[str]:
    return [key for key, value in before.items() if after[key] is not value]
