"""Gives `sign(move)` its meaning: the sign of the step, without the divisors that can't be negative.

So the sign of Adam's step is that of its average gradient, and a sweep that counts signs reads no second moment.
"""

from collections.abc import Mapping

from optdsl.check.values import connect
from optdsl.ir import Assign, Const, Expr, Level, Matrix, Op, Select, Var, needed, op, variables, walk

_TRUE, _FALSE = Const(True), Const(False)
_NEVER_NEGATIVE = ("sqrt", "rsqrt", "abs", "exp")
# How many names the search looks through, which bounds the size of its result.
_DEPTH = 8


def with_same_sign(move: Var, statements: Mapping[Var, Assign]) -> Expr:
    """A cheaper value that has the sign of `move`, or else `move` itself."""
    work = needed(list(statements.values()), variables(move))
    if any(isinstance(node, Matrix) for each in work for node in walk(each.value)):
        return move  # A numerator would be one more array for the matrix stage to hand over.
    values = {each.var: each.value for each in work}
    numerator, holds = _undivided(move, values, _DEPTH)
    if numerator.level is not move.level:
        return move
    return numerator if holds == _TRUE else Select(holds, numerator, move)


def _undivided(expr: Expr, values: Mapping[Var, Expr], depth: int) -> tuple[Expr, Expr]:
    """`expr` without its full-size divisors, and the static condition under which that keeps its sign."""
    match expr:
        case Var() if depth and expr in values:
            numerator, holds = _undivided(values[expr], values, depth - 1)
            return (expr if numerator == values[expr] else numerator), holds
        case Op("div", (left, right)) if right.level is Level.ELEMENT:
            if (is_positive := _not_negative(right, values, depth)) != _FALSE:
                numerator, holds = _undivided(left, values, depth)
                return numerator, connect("and", holds, is_positive)
        case Op("mul" | "div" as name, (left, right)) if right.level.is_scalar:
            numerator, holds = _undivided(left, values, depth)
            return op(name, numerator, right), holds
        case Op("mul", (left, right)) if left.level.is_scalar:
            numerator, holds = _undivided(right, values, depth)
            return op("mul", left, numerator), holds
    return expr, _TRUE


def _not_negative(expr: Expr, values: Mapping[Var, Expr], depth: int) -> Expr:
    """A static condition under which `expr` is nowhere below zero."""
    match expr:
        case Const(value):
            return Const(value >= 0)
        case Op(name) if name in _NEVER_NEGATIVE:
            return _TRUE
        case _ if expr.level is Level.GROUP:
            return op("ge", expr, Const(0.0))
        case Var() if depth and expr in values:
            return _not_negative(values[expr], values, depth - 1)
        case Op("add" | "mul" | "div" | "min" | "max", operands):
            left, right = (_not_negative(each, values, depth // 2) for each in operands)
            return connect("and", left, right)
    return _FALSE
