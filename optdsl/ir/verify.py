"""Checks the rules that all IR obeys. A failure is a fault in the compiler, never in a spec."""

from collections.abc import Iterable, Mapping, Sequence

from optdsl.common.interface import GRAD_SCALE
from optdsl.ir.conditions import Claim, Conditions
from optdsl.ir.expressions import (
    Broadcast,
    Const,
    Expr,
    Given,
    IsNew,
    Load,
    Loop,
    Matrix,
    Op,
    OptionIs,
    OptionValue,
    Reduce,
    Select,
    Var,
    children,
)
from optdsl.ir.levels import PER_NEURON, SQUEEZABLE, Level
from optdsl.ir.operators import OPERATORS, REDUCTIONS, Type
from optdsl.ir.printer import format_assign, format_expr
from optdsl.ir.program import Assign, Field, Formula, Guard, Program, State, Variant, static_part, with_loops

_GIVENS = frozenset(
    {"machine_eps", "prefers_bfloat16", "step"}
    | {"ndim", "own_ndim", "numel", "shape", "own_shape", "batch", "rows", "columns", "neurons"}
)
_MAXIMIZE = Field("maximize", "bool")
_GRAD_SCALE = Field(GRAD_SCALE, "float", optional=True)


class MalformedIR(AssertionError):
    pass


def verify(program: Program) -> None:
    fields = {field.name: field for field in (_MAXIMIZE, _GRAD_SCALE, *program.fields)}
    whole = _Verifier(program.name, fields)
    whole.distinct("option", [option.name for option in program.options])
    whole.distinct("field", [field.name for field in program.fields])
    whole.distinct("variant", [variant.name for variant in program.variants])
    whole.expect(bool(program.variants), "there is no variant")
    for rank in range(max(max(variant.ranks, default=0) for variant in program.variants) + 2):
        whole.expect(sum(v.serves(rank) for v in program.variants if v.ranks) < 2, f"two variants serve rank {rank}")
    for variant in program.variants:
        _Verifier(f"{program.name}, variant {variant.name}", fields).variant(variant)
    for method in program.methods:
        verify(method)
    for requirement in (*program.requirements, *program.checks):
        verifier = _Verifier(f"{program.name}, require {requirement.text}", fields)
        verifier.formula(requirement.holds, Type.BOOL, Level.GROUP, ())
    everywhere = [
        state
        for state in program.variants[0].states
        if not state.guard and all(state.name in (s.name for s in v.states) for v in program.variants)
    ]
    for report in program.reports:
        verifier = _Verifier(f"{program.name}, report {report.name}", fields)
        verifier.formula(report.value, Type.REAL, Level.TENSOR, everywhere)


def _claims(guard: Guard) -> tuple[Claim, ...]:
    return tuple((test.var, test.holds) for test in guard)


class _Verifier:
    def __init__(self, place: str, fields: Mapping[str, Field]) -> None:
        self._place = place
        self._statement: Assign | None = None
        self._fields = fields
        self._conditions = Conditions(fields.values())
        self._guards: dict[Var, Guard] = {}
        self._states: dict[str, State] = {}
        self._least_rank = 0

    def expect(self, holds: bool, fault: str) -> None:
        if not holds:
            statement = f"\n    {format_assign(self._statement)}" if self._statement else ""
            raise MalformedIR(f"{self._place}: {fault}{statement}")

    def distinct(self, what: str, names: Sequence[object]) -> None:
        self.expect(len(set(names)) == len(names), f"two of the {what}s have one name")

    def variant(self, variant: Variant) -> None:
        self.expect(bool(variant.ranks) and list(variant.ranks) == sorted(set(variant.ranks)), "ranks out of order")
        self.distinct("slot", ["param", "grad", *(state.name for state in variant.states)])
        self._least_rank = variant.ranks[0]
        self._states = {state.name: state for state in variant.states}
        self._body(variant.body)
        for state in variant.states:
            self._state(state)
        slots = {"param": (Level.ELEMENT, ()), **{s.name: (s.level, s.guard) for s in variant.states}}
        self.expect(sorted(store.slot for store in variant.stores) == sorted(slots), "not one store per slot")
        for store in variant.stores:
            fits = (store.var.level, store.guard) == slots[store.slot] and store.var.type is Type.REAL
            self.expect(fits, f"the store of {store.slot} has the wrong level, type or guard")
        for store in (*variant.stores, *variant.shared, *variant.terms):
            self._expr(store.var, _claims(store.guard))
        self.expect(all(each.var.level.is_scalar for each in variant.shared + variant.terms), "an array is shared")

    def formula(self, formula: Formula, kind: Type, level: Level, states: Iterable[State]) -> None:
        self._states = {state.name: State(state.name, state.level, Const(0.0)) for state in states}
        self._body(formula.body)
        self._expr(formula.result, ())
        self.expect(formula.result.type is kind, "the result has the wrong type")
        values = (formula.result, *(statement.var for statement in formula.body))
        self.expect(all(level.covers(value.level) for value in values), f"a value is finer than {level}")

    def _state(self, state: State) -> None:
        name = state.name
        self.expect((state.level is Level.SHAPED) == bool(state.sides), f"state {name} has the wrong sides")
        self.expect(state.level is not Level.GROUP, f"state {name} has the group level")
        self.expect(static_part(state.guard) == state.guard, f"the guard of state {name} is not static")
        self.expect(not state.squeezed or state.level in SQUEEZABLE, f"{name} can't be squeezed")
        fits = state.first.type is Type.REAL and state.level.covers(state.first.level)
        self.expect(fits, f"the first value of {name} does not fit it")
        self._guard(state.guard)
        self._expr(state.first, _claims(state.guard))

    def _body(self, body: Sequence[Assign], around: Guard = ()) -> None:
        self.distinct("variable", [(each.var.name, each.var.version) for each in with_loops(body)])
        for statement in body:
            self._statement, guard = statement, around + statement.guard
            var, value, claims = statement.var, statement.value, _claims(guard)
            self._guard(guard)
            if isinstance(value, Load):
                self._load(value, claims)
            elif isinstance(value, Loop):
                self._loop(value, guard)
            else:
                self._expr(value, claims)
            self.expect((var.level, var.type) == (value.level, value.type), "a variable differs from its value")
            self._guards[var] = guard
            self._conditions.define(var, value)
        self._statement = None

    def _loop(self, loop: Loop, guard: Guard) -> None:
        for var in (loop.start, loop.stop, *(each.first for each in loop.carried)):
            self._expr(var, _claims(guard))
        self._guards |= dict.fromkeys((loop.counter, *(each.var for each in loop.carried)), guard)
        self._body(loop.body, guard)
        for each in loop.carried:
            self._expr(each.next, _claims(guard))
            self.expect(each.var.level.covers(each.next.level), "a loop's value outgrows its level")

    def _guard(self, guard: Guard) -> None:
        for test in guard:
            self.expect(test.var.type is Type.BOOL, "a guard is not a truth value")
            self._expr(test.var, _claims(guard))

    def _load(self, load: Load, claims: tuple[Claim, ...]) -> None:
        if load.slot in ("param", "grad"):
            self.expect(load.level is Level.ELEMENT, f"{load.slot} is loaded at the wrong level")
            return
        state = self._existing_state(load.slot, claims)
        self.expect(load.level is state.level, f"{load.slot} is loaded at the wrong level")
        self._expr(state.first, claims)

    def _existing_state(self, name: str, claims: tuple[Claim, ...]) -> State:
        self.expect(name in self._states, f"there is no state {name}")
        self._available(f"state {name}", self._states[name].guard, claims)
        return self._states[name]

    def _available(self, what: str, guard: Guard, claims: tuple[Claim, ...]) -> None:
        """Only static tests count, because a pass may move a statement out from under any other."""
        if static := static_part(guard):
            implied = self._conditions.implies(claims, _claims(static))
            self.expect(implied is not False, f"{what} is read where its guard may not hold")

    def _expr(self, expr: Expr, claims: tuple[Claim, ...]) -> None:
        """`claims` hold wherever the value of `expr` matters."""
        match expr:
            case Select():
                self.expect(expr.test.type is Type.BOOL, "a select's test is not a truth value")
                self.expect(expr.then.type is expr.otherwise.type, "a select's sides differ in type")
                self._expr(expr.test, claims)
                self._expr(expr.then, (*claims, (expr.test, True)))
                self._expr(expr.otherwise, (*claims, (expr.test, False)))
            case Op("and" | "or", (left, right)):
                self._node(expr, claims)
                self._expr(left, claims)
                self._expr(right, (*claims, (left, expr.name == "and")))
            case _:
                self._node(expr, claims)
                for child in children(expr):
                    self._expr(child, claims)

    def _node(self, expr: Expr, claims: tuple[Claim, ...]) -> None:
        match expr:
            case Const():
                self.expect(isinstance(expr.value, float | bool), "a constant is not a float or a bool")
            case Var():
                self.expect(expr in self._guards, f"{format_expr(expr)} is not assigned earlier at its level")
                self._available(format_expr(expr), self._guards[expr], claims)
            case OptionValue() | OptionIs():
                self._option(expr)
            case Given():
                is_known = expr.name in _GIVENS and (expr.axis is not None) == expr.name.endswith("shape")
                self.expect(is_known, f"{format_expr(expr)} is not a fact about the parameter")
                self._axis(expr.axis if expr.name == "shape" else None)
            case Load() | Loop():
                self.expect(False, "a load or a loop is not a whole statement")
            case IsNew():
                self._existing_state(expr.state, claims)
            case Op():
                self.expect(expr.name in OPERATORS, f"there is no operator {expr.name}")
                types = tuple(operand.type for operand in expr.operands)
                self.expect(types == OPERATORS[expr.name].operands, f"{expr.name} has the wrong operands")
            case Matrix():
                self._axis(-2)
            case Broadcast():
                self.expect(expr.level.covers(expr.operand.level), "a broadcast is to a coarser level")
            case Reduce():
                is_known = expr.name in REDUCTIONS and expr.axis in (None, PER_NEURON, -1, -2)
                self.expect(is_known, "there is no such reduction")
                self.expect(expr.operand.type is Type.REAL, "a truth value is reduced")
                self.expect(expr.operand.level is not Level.SHAPED, "a shaped value is reduced as an element one")
                self.expect(expr.level is not expr.operand.level, "a reduction has nothing to reduce")
                self._axis(None if expr.axis == PER_NEURON else expr.axis)

    def _option(self, expr: OptionValue | OptionIs) -> None:
        self.expect(expr.name in self._fields, f"there is no option {expr.name}")
        field = self._fields[expr.name]
        if isinstance(expr, OptionIs):
            fits = field.optional if expr.value is None else expr.value in field.choices
        else:
            fits = field.kind != "choice" and expr.type is field.type
        self.expect(fits, f"{format_expr(expr)} does not fit the option's type")

    def _axis(self, axis: int | None) -> None:
        self.expect(axis is None or -self._least_rank <= axis < self._least_rank, f"axis {axis} may not exist")
