"""Makes first values and `is_new` part of the update, so that allocating a state is separate from both.

A constant first value is written when the state is allocated, and needs nothing here. Any other is selected
inside the first update that uses the state. Usually that is the update at step 1. A guarded state can be born later,
and one that a method assigns earlier, so each of those gets a hidden scalar state, which holds 1 until its first use.
Both tests live beside the parameter, so they stay right under graph replay and when a step is skipped.

A method or a measure creates no state that it only reads. A flag tells it whether there is one.
"""

from dataclasses import replace
from functools import partial

from optdsl.common.interface import has_state
from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Given,
    Guard,
    IsNew,
    Level,
    Load,
    Matrix,
    OptionValue,
    Select,
    State,
    Store,
    Test,
    Type,
    Var,
    Variant,
    assigned,
    op,
    rewrite,
    walk,
)
from optdsl.passes.fresh import Fresh


def tracker_name(state: str) -> str:
    return f"<{state} is new>"


def asked_if_new(variant: Variant) -> set[str]:
    """The states that the spec passes to `is_new`."""
    nodes = (node for statement in variant.body for node in walk(statement.value))
    return {node.state for node in nodes if isinstance(node, IsNew)}


def existence_flags(variant: Variant) -> list[str]:
    changed = assigned(variant)
    return [has_state(state.name) for state in variant.states if state.name not in changed]


def take_first_values(variant: Variant, advances: bool) -> Variant:
    fresh, changed = Fresh(variant.body), assigned(variant)
    body: list[Assign] = []
    states, stores = {state.name: state for state in variant.states}, {store.slot: store for store in variant.stores}
    is_new: dict[str, Var] = {}

    def bind(name: str, value: Expr, guard: Guard) -> Var:
        body.append(Assign(fresh(name, value), value, guard))
        return body[-1].var

    def test_for_new(state: State, uses_it: bool) -> Var:
        if not state.is_tracked:
            return bind(f"{state.name}_is_new", op("eq", Given("step"), Const(1.0)), state.guard)
        tracker, name = tracker_name(state.name), f"{state.name}_unused"
        unused = bind(name, Load(tracker, Level.TENSOR), state.guard)
        states[tracker] = State(tracker, Level.TENSOR, Const(1.0), state.guard)
        answer = bind(f"{state.name}_is_new", op("ne", unused, Const(0.0)), state.guard)
        left = bind(name, Broadcast(Const(0.0), Level.TENSOR), state.guard) if uses_it else unused
        stores[tracker] = Store(tracker, left, state.guard)
        return answer

    def optional(state: State, load: Load) -> Expr:
        """The value of a state that may not exist, and that is left as it is."""
        exists = bind(f"has_{state.name}", OptionValue(has_state(state.name), Type.BOOL), ())
        outer, state = state.guard, replace(state, guard=(*state.guard, Test(exists)))
        value = bind(state.name, load, state.guard)
        states[state.name], stores[state.name] = state, Store(state.name, value, state.guard)
        if state.asked_if_new or isinstance(state.first, Var):
            unused = test_for_new(state, uses_it=False)
            is_new[state.name] = bind(unused.name, Select(exists, unused, Const(True)), outer)
            if isinstance(state.first, Var):
                value = bind(state.name, Select(unused, _first(state), value), state.guard)
        return Select(exists, value, _first(state))

    for statement in variant.body:
        load = statement.value if isinstance(statement.value, Load) else None
        if load is None or (state := states.get(load.slot)) is None:
            statement = replace(statement, value=rewrite(statement.value, partial(_answer, is_new)))
        elif not advances and state.name not in changed:
            statement = replace(statement, value=optional(state, load))
        elif isinstance(state.first, Var):
            is_new[state.name] = test_for_new(state, uses_it=True)
            stored = bind(state.name, load, state.guard)
            statement = replace(statement, value=Select(is_new[state.name], _first(state), stored))
            # A full-size state that is never assigned is written once.
            if state.level is Level.ELEMENT and state.name not in changed:
                stores[state.name] = replace(stores[state.name], only_if=is_new[state.name])
        elif state.asked_if_new:
            is_new[state.name] = test_for_new(state, uses_it=True)
        body.append(statement)
    return replace(variant, states=tuple(states.values()), body=tuple(body), stores=tuple(stores.values()))


def _first(state: State) -> Expr:
    """A shaped value carries its own sides, so a uniform one must be given them."""
    return Matrix("expand", (state.first, *state.sides)) if state.sides and state.first.level.is_scalar else state.first


def _answer(is_new: dict[str, Var], node: Expr) -> Expr:
    return is_new[node.state] if isinstance(node, IsNew) else node
