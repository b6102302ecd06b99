"""C's spelling of the operators."""

import math
from collections.abc import Callable, Iterable

from optdsl.ir import Broadcast, Const, Expr, Op, Select, walk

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

# Powers that roots compute faster than pow does: each exponent's function, and its numerator.
_BY_ROOTS = {
    **{thirds / 3: ("op_pow_thirds", thirds) for thirds in (-2, -1, 1, 2)},
    **{quarters / 4: ("op_pow_quarters", quarters) for quarters in (-6, -3, -2, -1, 1, 2, 3, 6)},
}
_FROM_SLEEF = ("exp", "log", "tanh", "sin", "cos", "pow", "atan2")


def sleef_functions(values: Iterable[Expr]) -> list[str]:
    """The functions that sleef.h has to vectorise for the arrays among these values."""
    nodes = (node for value in values for node in walk(value))
    called = {node.name for node in nodes if isinstance(node, Op) and not node.level.is_scalar and not _roots(node)}
    return [name for name in _FROM_SLEEF if name in called]


def _roots(expr: Expr) -> tuple[str, int] | None:
    match expr:
        case Op("pow", (base, Const(exponent))) if not base.level.is_scalar:
            return _BY_ROOTS.get(exponent)
    return None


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
            case Op("pow", (base, _)) if roots := _roots(expr):
                function, numerator = roots
                return f"{function}({self(base)}, {numerator})", ATOM
            case Op(name, operands):
                return f"{self._prefix}{name}({', '.join(map(self, operands))})", ATOM
        return self._leaf(expr), PREFIX if self._leaf(expr).startswith("(") else ATOM
