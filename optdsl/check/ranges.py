"""Interval arithmetic: bounds on a value, which let a warning say that something is certain."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple


class Range(NamedTuple):
    """A value lies between the bounds, both included. A truth value counts as 0 or 1."""

    low: float
    high: float
    is_whole: bool = False

    @property
    def truth(self) -> bool | None:
        """What a condition makes of the value, or None if that may be either."""
        return True if self.low > 0 or self.high < 0 else False if self.low == self.high == 0 else None


ANY = Range(-math.inf, math.inf)
COUNT = Range(1, math.inf, is_whole=True)

_RISING: dict[str, Callable[[float], float]] = {
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "tanh": math.tanh,
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": lambda x: x if math.isinf(x) else x // 1,
    "real": float,
}
# Each of these has its extremes where its operands have theirs.
_AT_CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a and b and a * b,  # An infinite bound is never reached, so zero times it is zero.
    "min": min,
    "max": max,
}


def exactly(value: float) -> Range:
    return ANY if math.isnan(value) else Range(value, value, value % 1 == 0)


def either(first: Range, second: Range) -> Range:
    return Range(min(first.low, second.low), max(first.high, second.high), first.is_whole and second.is_whole)


def of_truth(truth: bool | None) -> Range:
    return Range(0, 1, is_whole=True) if truth is None else exactly(truth)


def apply(name: str, *operands: Range) -> Range:
    """The range of the result of one of the IR's operators, or of "mod", which is `%`."""
    try:
        result = _apply(name, operands)
    except (ArithmeticError, ValueError):
        return ANY
    return result if result.low <= result.high else ANY


def _apply(name: str, operands: tuple[Range, ...]) -> Range:
    is_whole = all(each.is_whole for each in operands)
    match name, *operands:
        case _, Range() as x if name in _RISING:
            return Range(_RISING[name](x.low), _RISING[name](x.high), name in ("sign", "floor"))
        case _, Range() as a, Range() as b if name in _AT_CORNERS:
            return _at_corners(_AT_CORNERS[name], a, b)._replace(is_whole=is_whole)
        case "neg", Range() as x:
            return Range(-x.high, -x.low, is_whole)
        case "abs", Range() as x:
            return Range(max(x.low, -x.high, 0), max(x.high, -x.low), is_whole)
        case "rsqrt", Range() as x:
            return apply("div", exactly(1), apply("sqrt", x))
        case "div", Range() as a, Range() as b if b.truth:
            return _at_corners(lambda x, y: 0 if math.isinf(y) else x / y, a, b)
        case "mod", Range(), Range() as b if b.low > 0:
            return Range(0, b.high - is_whole, is_whole)
        case "pow", Range() as a, Range() as b if a.low >= 0 or b == exactly(2):
            return _at_corners(math.pow, apply("abs", a), b)
        case "lerp", Range() as start, Range() as end, Range() as weight:
            return apply("add", apply("mul", start, apply("sub", exactly(1), weight)), apply("mul", end, weight))
        case _, Range() as a, Range() as b if name in ("lt", "le", "gt", "ge", "eq", "ne"):
            return of_truth(_compared(name, a, b))
        case "not", Range() as x:
            return of_truth(None if x.truth is None else not x.truth)
        case "and" | "or", Range() as a, Range() as b:
            return apply("min" if name == "and" else "max", of_truth(a.truth), of_truth(b.truth))
    return ANY


def _at_corners(function: Callable[[float, float], float], a: Range, b: Range) -> Range:
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return ANY if any(map(math.isnan, corners)) else Range(min(corners), max(corners))


def _compared(name: str, a: Range, b: Range) -> bool | None:
    if name in ("gt", "le"):
        a, b = b, a
    if name in ("eq", "ne"):
        is_fraction = any(x.is_whole and y.low == y.high and y.low % 1 > 0 for x, y in ((a, b), (b, a)))
        is_apart = a.high < b.low or b.high < a.low or is_fraction
        holds = False if is_apart else True if a.low == a.high == b.low == b.high else None
    else:
        holds = True if a.high < b.low else False if a.low >= b.high else None
    return holds if holds is None or name in ("lt", "gt", "eq") else not holds
