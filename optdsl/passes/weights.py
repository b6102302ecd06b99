"""Finds the states that hold weights. An error in one is an error of the same size in the model, so 8 bits won't do.

The gradient under an L2 penalty is made from the weights too, but they are only a scaled term beside it.
"""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum

from optdsl.ir import Expr, Level, Load, Matrix, Op, Select, Type, Var, Variant, assigned, children, needed


class _Kind(IntEnum):
    """What an array is made of. Of two alternatives, the higher counts."""

    NEITHER = 0
    GRADIENT = 1  # It depends on the gradient, or is a difference of weights.
    OF_WEIGHTS = 2  # It is made from the weights alone, such as a multiple or a square of them.
    WEIGHTS = 3  # It is the weights, or they are one of its terms, unscaled.


def holding_weights(variants: Sequence[Variant]) -> set[str]:
    """Those that get a copy, a blend or another function of the weights, and those that the parameter is set from.

    `variants` are the checker's, of the update and of every method.
    """
    found = set[str]()
    # What `param - state` is depends on whether that state holds weights, so differences count only in a second pass.
    for counts_differences in (False, True):
        while more := set().union(*(_holding(variant, found, counts_differences) for variant in variants)) - found:
            found |= more
    return found


def kept_aside(updates: Sequence[Variant]) -> set[str]:
    """The states that these updates leave out of the new parameter, and that they carry on from their old values."""

    def read_for(variant: Variant, slot: str) -> set[str]:
        work = needed(variant.body, (store.var for store in variant.stores if store.slot == slot))
        return {each.value.slot for each in work if isinstance(each.value, Load)}

    carried = {slot for variant in updates for slot in assigned(variant) if slot in read_for(variant, slot)}
    return carried.difference(*(read_for(variant, "param") for variant in updates))


def _holding(variant: Variant, known: Collection[str], counts_differences: bool) -> set[str]:
    sources, kinds = _sources_of(variant, {"param", *known}), dict[Var, _Kind]()

    def kind_of(expr: Expr) -> _Kind:
        match expr:
            case _ if expr.type is Type.BOOL or expr.level not in (Level.ELEMENT, Level.SHAPED):
                return _Kind.NEITHER
            case Var():
                return kinds[expr]
            case Load("grad"):
                return _Kind.GRADIENT
            case Load(slot):
                return _Kind.WEIGHTS if slot in known else _Kind.NEITHER
            case Op("sub") if not counts_differences:
                return _Kind.GRADIENT
        if alternatives := _alternatives(expr):
            return max(map(kind_of, alternatives))
        return _combined(expr, list(map(kind_of, children(expr))))

    for statement in variant.body:
        is_param = statement.var.name == "param" or statement.var in sources
        kinds[statement.var] = _Kind.WEIGHTS if is_param else kind_of(statement.value)
    read = {each.value.slot for each in variant.body if isinstance(each.value, Load) and each.var in sources}
    values = *((each.name, each.first) for each in variant.states), *((each.slot, each.var) for each in variant.stores)
    return (read | {name for name, value in values if kind_of(value) >= _Kind.OF_WEIGHTS}) - {"param", "grad"}


def _combined(expr: Expr, operands: Sequence[_Kind]) -> _Kind:
    name = expr.name if isinstance(expr, Op) else None
    if name == "sub" and min(operands) is _Kind.WEIGHTS:
        return _Kind.GRADIENT
    if name in ("add", "sub") and _Kind.WEIGHTS in operands:
        return _Kind.WEIGHTS
    return _Kind.GRADIENT if _Kind.GRADIENT in operands else min(max(operands, default=_Kind.NEITHER), _Kind.OF_WEIGHTS)


def _alternatives(expr: Expr) -> Sequence[Expr]:
    """The operands, if the result is one of them or lies between them."""
    match expr:
        case Select(_, then, otherwise) | Op("lerp" | "min" | "max", (then, otherwise, *_)):
            return then, otherwise
        case Matrix("at_level", operands):
            return operands
    return ()


def _sources_of(variant: Variant, slots: Collection[str]) -> set[Var]:
    """The arrays that the new value of one of `slots` is a choice among, a blend of or a multiple of."""

    def operands(expr: Expr) -> Iterable[Expr]:
        if isinstance(expr, Op) and expr.name in ("mul", "div", "neg"):
            arrays = [each for each in expr.operands if each.level is Level.ELEMENT]
            return arrays if len(arrays) == 1 else ()
        return _alternatives(expr)

    values, found = {each.var: each.value for each in variant.body}, set[Var]()
    pending: list[Expr] = [store.var for store in variant.stores if store.slot in slots]
    while pending:
        if not isinstance(expr := pending.pop(), Var):
            pending += operands(expr)
        elif expr not in found and expr.level in (Level.ELEMENT, Level.SHAPED):
            found.add(expr)
            pending.append(values[expr])
    return found
