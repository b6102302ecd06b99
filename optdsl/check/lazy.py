"""`accept lazy`: refuses what can't be done a row at a time, and shields the other rows from a wrapped lazy rule."""

from collections.abc import Collection
from dataclasses import replace

from optdsl.check.builder import Builder
from optdsl.check.context import Context, Unset
from optdsl.check.values import Value
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Const,
    Expr,
    Level,
    Load,
    Reduce,
    Select,
    State,
    Var,
    Variant,
    has_two_kinds_of_rows,
    op,
    rows,
    walk,
    work_of,
)

_Held = Value | Unset
_WITHIN_A_ROW = "a lazy rule may work within a row, with axis=-1 or per=neuron"


def refuse_work_across_rows(context: Context, variant: Variant, rank: int, lazy: Collection[Var | str]) -> None:
    """`lazy` has the variables and the states of the lazy rule, without those of any wrapper around it."""
    layer = context.outline.lazy_layer
    assert layer
    rule, name = context.outline.layers[0], layer.optimizer.name.text
    claim = f"{name} is lazy" if layer is rule else f"{name} makes {rule.optimizer.name.text} lazy"
    states = tuple(each for each in variant.states if each.name in lazy)
    body = tuple(each for each in work_of(variant) if each.var in lazy)
    loads = {each.value.slot: each.span for each in variant.body if isinstance(each.value, Load)}

    def refuse(span: Span | None, what: str, advice: str) -> None:
        context.log.error(span or layer.optimizer.name.span, f"{claim}, {what}", advice)

    def joins_rows(work: Expr | State) -> bool:
        least = rows.least_rank(work)
        if context.has_views or work.level is Level.SHAPED:
            return least != 0
        # A vector has no rows to reduce within. Its gradient is made dense, and the absent elements are put back.
        return rank >= 2 and (least is None or least > rank)

    advice = "under a view, only elementwise work is lazy" if context.has_views else _WITHIN_A_ROW
    for state in states:
        if joins_rows(state):
            refuse(loads.get(state.name), f"but the rows share the state '{state.name}'", advice)
        elif not rows.starts_without_update(variant, state):
            what = f"so absent rows can't compute the first value of '{state.name}'"
            refuse(loads.get(state.name), what, "start it from numbers and options, or from 'param' itself")
    if spans := [each.span for each in body if any(map(joins_rows, walk(each.value)))]:
        refuse(next(filter(None, spans), None), "but this needs the rows that a sparse gradient lacks", advice)
    elif has_two_kinds_of_rows(replace(variant, states=states, body=body)):
        by_neuron = (each.span for each in body if any(node.level is Level.NEURON for node in walk(each.value)))
        what = f"so at rank {rank} it can't work both per neuron and along an axis"
        refuse(next(filter(None, by_neuron), None), what, "use one of the two throughout")


def in_named_rows(builder: Builder, name: str, new: _Held, old: _Held, state: State | None = None) -> _Held:
    """A value that is `new` in the rows that a sparse gradient holds, and `old` in the others."""
    level, guard = (state.level, state.guard) if state else (Level.ELEMENT, ())
    if not (isinstance(new, Expr) and isinstance(old, Expr)) or new == old or level.is_scalar or level is Level.SHAPED:
        return new
    named: Expr = rows.NAMED
    for axis in level.reduced_axes:
        named = Reduce("amax", named, axis)
    is_named = builder.assign("is_named", op("ne", named, Const(0.0)), None, "", guard)
    return builder.assign(name, Select(is_named, new, old), None, "", guard)
