"""Makes a slot of each function of the index. No memory stands behind it: a back end computes what it loads there."""

from dataclasses import replace
from functools import partial

from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Guard,
    Indexed,
    Level,
    Load,
    State,
    Store,
    Var,
    Variant,
    rewrite,
    static_part,
    walk,
)
from optdsl.passes.fresh import Fresh


def load_indexed(variant: Variant) -> Variant:
    guards: dict[Indexed, Guard] = {}  # What all of its uses have in common.
    for statement in variant.body:
        for source in (each for each in walk(statement.value) if isinstance(each, Indexed)):
            common = guards.get(source, static_part(statement.guard))
            guards[source] = tuple(test for test in common if test in statement.guard)
    body, states, stores = [], list(variant.states), list(variant.stores)
    fresh, loaded = Fresh(variant.body), dict[Indexed, Var]()
    for statement in variant.body if guards else ():
        for node in walk(statement.value):
            if isinstance(node, Indexed) and node not in loaded:
                load, guard = Load(f"<{node.kind} {node.number}>", Level.ELEMENT), guards[node]
                loaded[node] = fresh(node.kind, load)
                body.append(Assign(loaded[node], load, guard))
                states.append(State(load.slot, Level.ELEMENT, Const(0.0), guard, source=node))
                stores.append(Store(load.slot, loaded[node], guard))
        body.append(replace(statement, value=rewrite(statement.value, partial(_loaded, loaded))))
    return replace(variant, states=tuple(states), body=tuple(body), stores=tuple(stores)) if guards else variant


def _loaded(loaded: dict[Indexed, Var], node: Expr) -> Expr:
    return loaded[node] if isinstance(node, Indexed) else node
