"""Makes first values and `is_new` part of the update, so that allocating a state is separate from both.

A constant first value is written when the state is allocated, and needs nothing here. Any other is selected
inside the first update that uses the state. Without a guard, that is the update at step 1. A guarded state
can be born later, so it gets a hidden scalar state, which holds 1 until an update clears it. Both
tests live beside the parameter, so they stay right under graph replay and when a step is skipped.
"""

from dataclasses import replace
from functools import partial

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
    Select,
    State,
    Store,
    Var,
    Variant,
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


def take_first_values(variant: Variant) -> Variant:
    asked = asked_if_new(variant)
    late = {state.name: state for state in variant.states if state.name in asked or isinstance(state.first, Var)}
    fresh = Fresh(variant.body)
    body: list[Assign] = []
    states, stores = list(variant.states), list(variant.stores)
    is_new: dict[str, Var] = {}

    def bind(name: str, value: Expr, guard: Guard) -> Var:
        body.append(Assign(fresh(name, value), value, guard))
        return body[-1].var

    def test_for_new(state: State) -> Var:
        if not state.guard:
            return bind(f"{state.name}_is_new", op("eq", Given("step"), Const(1.0)), ())
        tracker, name = tracker_name(state.name), f"{state.name}_unused"
        unused = bind(name, Load(tracker, Level.TENSOR), state.guard)
        states.append(State(tracker, Level.TENSOR, Const(1.0), state.guard))
        answer = bind(f"{state.name}_is_new", op("ne", unused, Const(0.0)), state.guard)
        stores.append(Store(tracker, bind(name, Broadcast(Const(0.0), Level.TENSOR), state.guard), state.guard))
        return answer

    for statement in variant.body:
        state = late.get(statement.value.slot) if isinstance(statement.value, Load) else None
        if state is None:
            body.append(replace(statement, value=rewrite(statement.value, partial(_answer, is_new))))
            continue
        is_new[state.name] = test_for_new(state)
        if isinstance(state.first, Var):
            stored = bind(state.name, statement.value, state.guard)
            statement = replace(statement, value=Select(is_new[state.name], state.first, stored))
            # A full-size state that is never assigned is written once.
            if state.level is Level.ELEMENT and (store := Store(state.name, statement.var, state.guard)) in stores:
                stores[stores.index(store)] = replace(store, only_if=is_new[state.name])
        body.append(statement)
    return replace(variant, states=tuple(states), body=tuple(body), stores=tuple(stores))


def _answer(is_new: dict[str, Var], node: Expr) -> Expr:
    return is_new[node.state] if isinstance(node, IsNew) else node
