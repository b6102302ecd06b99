"""C's spelling of the operators."""

import math
from collections.abc import Callable

from optdsl.ir import Broadcast, Const, Expr, Op, Select

CONDITIONAL, OR, AND, COMPARISON, SUM, PRODUCT, PREFIX, ATOM = range(8)

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "gt": (">", COMPARISON),
    "ge": (">=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
    # Not && and ||, whose short circuit is a branch.
    "and": ("&", AND),
    "or": ("|", OR),
}
_PREFIX = {"neg": "-", "not": "!"}
# The rest are functions of operators.h, under the operator's own name.


class Speller:
    """Spells expressions in one floating-point type, `real` or `double`."""

    def __init__(self, leaf: Callable[[Expr], str], number_type: str) -> None:
        self._leaf = leaf
        self._cast, self._prefix = ("(real)", "op_") if number_type == "real" else ("", "op64_")

    def __call__(self, expr: Expr, at_least: int = CONDITIONAL) -> str:
        text, precedence = self._spell(expr)
        return text if precedence >= at_least else f"({text})"

    def _spell(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const(bool(value)):
                return str(value).lower(), ATOM
            case Const(value):
                text = repr(value) if math.isfinite(value) else repr(value).upper().replace("INF", "INFINITY")
                return f"{self._cast}{text}", PREFIX
            case Broadcast(operand):
                return self._spell(operand)
            case Select(test, then, otherwise):
                return f"{self(test, OR)} ? {self(then, OR)} : {self(otherwise, OR)}", CONDITIONAL
            case Op("real", (operand,)):
                return self._spell(Select(operand, Const(1.0), Const(0.0)))
            case Op(name, (operand,)) if name in _PREFIX:
                return f"{_PREFIX[name]}{self(operand, ATOM)}", PREFIX
            case Op(name, (left, right)) if name in _INFIX:
                symbol, precedence = _INFIX[name]
                floors = (PREFIX, PREFIX) if precedence in (AND, OR) else (precedence, precedence + 1)
                return f"{self(left, floors[0])} {symbol} {self(right, floors[1])}", precedence
            case Op(name, operands):
                return f"{self._prefix}{name}({', '.join(map(self, operands))})", ATOM
        return self._leaf(expr), PREFIX if self._leaf(expr).startswith("(") else ATOM
