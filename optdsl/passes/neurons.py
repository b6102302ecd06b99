"""Gives work on neurons to the back ends as work on rows: those of the parameter as one matrix, `(shape[0], -1)`."""

from collections.abc import Iterable
from dataclasses import replace

from optdsl.ir import (
    PER_NEURON,
    Assign,
    Broadcast,
    Expr,
    Given,
    Guard,
    Level,
    Load,
    Reduce,
    Var,
    Variant,
    rewrite,
    walk,
)


def needs_only_neurons(body: Iterable[Assign]) -> bool:
    """Whether a kernel whose rows are the neurons can run all of these statements."""
    levels = {node.level for statement in body for node in walk(statement.value)}
    return levels <= {Level.GROUP, Level.TENSOR, Level.NEURON, Level.ELEMENT}


def as_rows(part: Variant) -> Variant:
    body = (replace(x, var=_var(x.var), value=rewrite(x.value, _node), guard=_guard(x.guard)) for x in part.body)
    states = (
        replace(x, level=_level(x.level), first=_var(x.first) if isinstance(x.first, Var) else x.first)
        for x in part.states
    )
    stores = (replace(x, var=_var(x.var)) for x in part.stores)
    return replace(part, body=tuple(body), states=tuple(states), stores=tuple(stores))


def _level(level: Level) -> Level:
    return Level.ROW if level is Level.NEURON else level


def _var(var: Var) -> Var:
    return replace(var, level=_level(var.level))


def _guard(guard: Guard) -> Guard:
    return tuple(replace(test, var=_var(test.var)) for test in guard)


def _node(node: Expr) -> Expr:
    if isinstance(node, Var | Load | Broadcast):
        return replace(node, level=_level(node.level))
    if isinstance(node, Reduce) and node.axis == PER_NEURON:
        return replace(node, axis=-1)
    return Given("rows") if node == Given("neurons") else node
