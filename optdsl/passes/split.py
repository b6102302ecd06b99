"""Splits a lowered variant around its matrix stage, into two parts that every back end can print.

Each value that crosses the stage's border gets a scratch slot, of the parameter's shape and the working dtype. The part
before the stage stores the inputs, and changes nothing else. The last part is the rest of the update, and loads the
outputs. So its values are computed again from memory that still holds the old ones, as in the sweeps of a schedule.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from optdsl.ir import (
    OF_MATRICES,
    Assign,
    Broadcast,
    Const,
    Expr,
    Guard,
    Level,
    Load,
    OptionValue,
    Program,
    Reduce,
    Select,
    State,
    Store,
    Test,
    Type,
    Var,
    Variant,
    assigned,
    levels_in,
    map_children,
    needed,
    op,
    static_part,
    variables,
    walk,
)
from optdsl.passes import regions
from optdsl.passes.first_values import tracker_name
from optdsl.passes.fresh import Fresh
from optdsl.passes.logic import any_of, as_condition
from optdsl.passes.neurons import needs_only_neurons
from optdsl.passes.prune import prune


@dataclass(frozen=True)
class MatrixStage:
    """`body` has its own group values. Its guards have only tests that the host can read."""

    before: Variant
    body: tuple[Assign, ...]
    stores: tuple[Store, ...]  # Of outputs, and of the states that it owns.
    inputs: tuple[State, ...]
    outputs: tuple[State, ...]
    guard: Guard  # Under which it runs at all.
    flags: tuple[Var, ...]  # Those of its tests that a tensor option could keep the host from reading.
    readable: frozenset[Var]
    reads_host: bool

    @property
    def is_relay(self) -> bool:
        """Whether it has no work, because the part before it writes its outputs."""
        return not self.body


@dataclass(frozen=True)
class Split:
    whole: Variant  # Without the statements that only the stage runs.
    last: Variant
    stage: MatrixStage | None = None

    @property
    def gains_by_views(self) -> bool:
        """Whether kernels that follow the views take over some of the stage's work, and leave it none of theirs."""
        parts = [self.last, self.stage.before] if self.stage else [self.last]
        staged = {each.level for each in self.whole.states if each.is_owned}
        staged |= {each.var.level for each in self.stage.body} if self.stage else set()
        return any(not levels_in(part).isdisjoint(OF_MATRICES) for part in parts) and Level.NEURON not in staged


def split(variant: Variant, program: Program, kernels_follow_views: bool = False) -> Split:
    apart = regions.levels_apart(variant, bool(program.views) and not kernels_follow_views)
    if inside := regions.matrix_work(variant.body, apart):
        states = tuple(replace(state, is_owned=state.level in apart) for state in variant.states)
        return _Splitter(replace(variant, states=states), inside, program).split()
    return Split(variant, variant)


class _Splitter:
    def __init__(self, variant: Variant, inside: set[Var], program: Program) -> None:
        self._variant, self._inside, self._fresh = variant, inside, Fresh(variant.body)
        self._floats = {OptionValue(field.name, field.type) for field in program.fields if field.may_hold_tensors}
        self._owned = {state.name for state in variant.states if state.is_owned}
        self._counts = regions.counted(variant.body, {tracker_name(state.name) for state in variant.states})
        self._outside = [each for each in variant.body if each.var not in inside]
        self._conditions: list[Assign] = []

    def split(self) -> Split:
        variant, inside = self._variant, self._inside
        kept = [store for store in variant.stores if store.slot not in self._owned]
        owned = [store for store in variant.stores if store.slot in self._owned & assigned(variant)]
        read = {var for each in self._outside for var in variables(each.value)} | {store.var for store in kept}
        leaving = [each for each in variant.body if each.var in inside & read]
        outputs = {each.var: _scratch("output", at, static_part(each.guard)) for at, each in enumerate(leaving, 1)}
        work = self._work([*outputs, *(store.var for store in owned)])
        readers: dict[Var, list[Guard]] = {}
        for statement in work:
            for var in (each for each in variables(statement.value) if each not in inside | self._counts):
                readers.setdefault(var, []).append(static_part(statement.guard))
        entering = [each for each in self._outside if each.var in readers]
        inputs = {
            each.var: _scratch("input", at, _both(static_part(each.guard), self._either(readers[each.var])))
            for at, each in enumerate(entering, 1)
        }
        guard = self._either([*(each.guard for each in outputs.values()), *(each.guard for each in owned)])
        scratches = [*inputs.values(), *outputs.values()]
        body = []
        for statement in variant.body:
            if statement.var in outputs:
                body += self._received(statement.var, outputs[statement.var])
            elif statement.var not in inside:
                body.append(replace(statement, guard=tuple(x for x in statement.guard if x.var not in inside)))
        body = _group_first([*body, *self._conditions])
        states = [replace(x, first=Const(0.0)) if x.first in inside else x for x in variant.states if not x.is_owned]
        outer = replace(variant, states=(*states, *scratches), body=tuple(body))
        whole, last = replace(variant, body=tuple(body)), self._part(outer, variant.name, kept)
        if not work:
            return Split(whole, last)
        if not self._owned and needs_only_neurons(needed(variant.body, outputs)):
            return self._relay(replace(outer, states=(*states, *outputs.values())), kept, outputs, guard)
        sent = [self._sent(var, scratch, scratch.guard) for var, scratch in inputs.items()]
        # The stage computes both sides of a condition on data, so its inputs are made under none.
        body = [replace(each, guard=static_part(each.guard)) for each in body] + [x for made, _ in sent for x in made]
        before = self._part(replace(outer, body=tuple(body)), f"{variant.name}_before", [store for _, store in sent])
        return Split(whole, last, self._stage(before, work, inputs, outputs, owned, guard))

    def _relay(self, outer: Variant, kept: list[Store], outputs: dict[Var, State], guard: Guard) -> Split:
        """Work on neurons that needs nothing of the rows and columns is a part of its own, and stays in the kernels."""
        whole = replace(self._variant, body=tuple(_group_first([*self._variant.body, *self._conditions])))
        sent = [self._sent(var, scratch, scratch.guard) for var, scratch in outputs.items()]
        body = [replace(x, guard=static_part(x.guard)) for x in whole.body] + [x for made, _ in sent for x in made]
        before = self._part(replace(outer, body=tuple(body)), f"{whole.name}_before", [store for _, store in sent])
        stage = MatrixStage(before, (), (), (), tuple(outputs.values()), guard, (), frozenset(), reads_host=False)
        return Split(whole, self._part(outer, whole.name, kept), stage)

    def _work(self, wanted: Sequence[Var]) -> list[Assign]:
        work = [each for each in self._variant.body if each.var in self._inside]
        return list(needed([self._guarded(each, self._counts) for each in work], wanted))

    def _guarded(self, statement: Assign, readable: Container[Var]) -> Assign:
        return replace(statement, guard=tuple(test for test in statement.guard if test.var in readable))

    def _stage(
        self,
        before: Variant,
        work: Sequence[Assign],
        inputs: dict[Var, State],
        outputs: dict[Var, State],
        owned: Sequence[Store],
        guard: Guard,
    ) -> MatrixStage:
        reads_host = any(regions.needs_host(each, self._counts) for each in work)
        readable = {var for var in self._counts if reads_host or var.level is Level.GROUP}
        body, stores = [], list(owned)
        for statement in (self._guarded(each, readable) for each in self._variant.body):
            var = statement.var
            body += self._received(var, inputs[var]) if var in inputs else [statement]
            if var in outputs:
                made, store = self._sent(var, outputs[var], statement.guard)
                body, stores = body + made, [*stores, store]
        body = list(
            needed(
                _group_first([*_with_lazy_first_values(body, self._variant.states), *self._conditions]),
                (var for each in stores for var in each.reads),
            )
        )
        tests = dict.fromkeys(var for each in body if each.var.level is not Level.GROUP for var in each.reads)
        flags = [
            var for var in tests if (var.level, var.type) == (Level.GROUP, Type.BOOL) and self._rests_on_floats(var)
        ]
        passages = tuple(inputs.values()), tuple(outputs.values())
        return MatrixStage(
            before, tuple(body), tuple(stores), *passages, guard, tuple(flags), frozenset(readable), reads_host
        )

    def _rests_on_floats(self, var: Var) -> bool:
        body = needed([*self._variant.body, *self._conditions], [var])
        return any(node in self._floats for each in body for node in walk(each.value))

    def _either(self, guards: Sequence[Guard]) -> Guard:
        weakest = [each for each in dict.fromkeys(guards) if not any(set(other) < set(each) for other in guards)]
        if len(weakest) == 1:
            return weakest[0]
        condition = any_of(*map(as_condition, weakest))
        self._conditions.append(Assign(self._fresh("is_needed", condition), condition))
        return (Test(self._conditions[-1].var),)

    def _sent(self, var: Var, scratch: State, guard: Guard) -> tuple[list[Assign], Store]:
        """A smaller value is repeated to fill the slot."""
        made: list[Assign] = []
        if var.type is Type.BOOL:
            var = self._bind(made, var.name, op("real", var), guard)
        if var.level is not Level.ELEMENT:
            var = self._bind(made, var.name, Broadcast(var, Level.ELEMENT), guard)
        return made, Store(scratch.name, var, guard)

    def _received(self, var: Var, scratch: State) -> list[Assign]:
        """The slot has a variable of its own, since the value may be assigned to the name of another slot."""
        made: list[Assign] = []
        last = self._bind(made, scratch.name, Load(scratch.name, Level.ELEMENT), scratch.guard)
        for axis in var.level.reduced_axes:
            last = self._bind(made, var.name, Reduce("amax", last, axis), scratch.guard)
        return [*made, Assign(var, op("ne", last, Const(0.0)) if var.type is Type.BOOL else last, scratch.guard)]

    def _bind(self, body: list[Assign], name: str, value: Expr, guard: Guard) -> Var:
        body.append(Assign(self._fresh(name, value), value, guard))
        return body[-1].var

    def _part(self, outer: Variant, name: str, stores: list[Store]) -> Variant:
        """Every other slot stores what it loaded, which also keeps code that works in place from using it up."""
        body, stores = list(outer.body), list(stores)
        loads = {each.value.slot: each.var for each in body if isinstance(each.value, Load)}
        for slot in (State("param", Level.ELEMENT, Const(0.0)), *outer.states):
            if all(store.slot != slot.name for store in stores):
                old = loads.get(slot.name) or self._bind(body, slot.name, Load(slot.name, slot.level), slot.guard)
                stores.append(Store(slot.name, old, slot.guard))
        return prune(replace(outer, name=name, body=tuple(body), stores=tuple(stores)))


def _with_lazy_first_values(body: Sequence[Assign], states: Sequence[State]) -> list[Assign]:
    """Moves each matrix that a state starts from into its select, so that only the state's first step makes it."""
    firsts = {state.first for state in states if state.level is Level.SHAPED}
    values: dict[Expr, Expr] = {x.var: x.value for x in body if x.var in firsts and x.var.level is Level.SHAPED}
    return [
        replace(each, value=map_children(each.value, lambda side: values.get(side, side)))
        if isinstance(each.value, Select)
        else each
        for each in body
    ]


def _scratch(kind: str, number: int, guard: Guard) -> State:
    return State(f"<{kind} {number}>", Level.ELEMENT, Const(0.0), guard)


def _both(first: Guard, second: Guard) -> Guard:
    return tuple(dict.fromkeys((*first, *second)))


def _group_first(body: Sequence[Assign]) -> list[Assign]:
    return sorted(body, key=lambda statement: statement.var.level is not Level.GROUP)
