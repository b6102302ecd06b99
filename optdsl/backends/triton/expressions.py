"""Prints an expression with Triton's operators and `optdsl.runtime.backends.triton.ops`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from optdsl.ir import Broadcast, Const, Expr, Op, Select

COMPARISON, OR, AND, SUM, PRODUCT, SIGN, ATOM = range(7)


class _Operator(NamedTuple):
    form: str
    precedence: int = ATOM
    # The least precedence that each operand may have without brackets.
    operands: tuple[int, ...] = (COMPARISON,) * 3
    # Whether an operand may be a bare literal, which takes the dtype of the other one.
    takes_literals: bool = False


def _infix(symbol: str, precedence: int) -> _Operator:
    # Floating-point operators don't associate, and comparisons would chain.
    first = precedence + (precedence == COMPARISON)
    return _Operator(f"{{}} {symbol} {{}}", precedence, (first, precedence + 1), takes_literals=True)


_OPERATORS = {
    "neg": _Operator("ops.neg({})"),
    "abs": _Operator("tl.abs({})"),
    "sign": _Operator("ops.sign({})"),
    "square": _Operator("ops.square({})"),
    "sqrt": _Operator("ops.sqrt({})"),
    "rsqrt": _Operator("ops.rsqrt({})"),
    "exp": _Operator("library.exp({})"),
    "log": _Operator("library.log({})"),
    "tanh": _Operator("library.tanh({})"),
    "sin": _Operator("library.sin({})"),
    "cos": _Operator("library.cos({})"),
    "floor": _Operator("tl.floor({})"),
    "add": _infix("+", SUM),
    "sub": _infix("-", SUM),
    "mul": _infix("*", PRODUCT),
    "div": _Operator("ops.div({}, {})", takes_literals=True),
    "pow": _Operator("library.pow({}, {})"),
    "min": _Operator("ops.minimum({}, {})", takes_literals=True),
    "max": _Operator("ops.maximum({}, {})", takes_literals=True),
    "atan2": _Operator("library.atan2({}, {})"),
    "lerp": _Operator("ops.lerp({}, {}, {})"),
    "lt": _infix("<", COMPARISON),
    "le": _infix("<=", COMPARISON),
    "gt": _infix(">", COMPARISON),
    "ge": _infix(">=", COMPARISON),
    "eq": _infix("==", COMPARISON),
    "ne": _infix("!=", COMPARISON),
    "and": _infix("&", AND),
    "or": _infix("|", OR),
    "not": _Operator("~{}", SIGN, (ATOM,)),
    "real": _Operator("{}.to({dtype})", ATOM, (ATOM,)),
}


class Expressions:
    """Every number has `dtype`. `leaf` spells variables, and whatever else depends on the kernel."""

    def __init__(self, dtype: str, leaf: Callable[[Expr], str]) -> None:
        self._dtype, self._leaf = dtype, leaf

    def __call__(self, expr: Expr, at_least: int = COMPARISON) -> str:
        text, precedence = self._spell(expr)
        return text if precedence >= at_least else f"({text})"

    def _spell(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const(value):
                return self._constant(value), ATOM
            case Broadcast(operand):
                # Stores and reductions spread a value over their own lanes.
                return self._spell(operand)
            case Select(test, then, otherwise):
                return f"tl.where({self(test)}, {self(then)}, {self(otherwise)})", ATOM
            case Op(name, operands):
                operator = _OPERATORS[name]
                literals = operator.takes_literals and not all(isinstance(each, Const) for each in operands)
                texts = (
                    repr(each.value)
                    if literals and isinstance(each, Const) and _is_short(each.value)
                    else self(each, least)
                    for each, least in zip(operands, operator.operands, strict=False)
                )
                return operator.form.format(*texts, dtype=self._dtype), operator.precedence
        return self._leaf(expr), ATOM

    def _constant(self, value: float) -> str:
        if isinstance(value, bool):
            return f"ops.constant({value}, tl.int1)"
        if value == 0 and math.copysign(1, value) < 0:
            return f"ops.neg({self._constant(0.0)})"
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
        return f"ops.constant({text}, {self._dtype})"


def _is_short(value: float) -> bool:
    """Whether a literal is safe as it stands. Triton takes some through float32, and drops a zero's sign."""
    if isinstance(value, bool):
        return False
    return repr(value) == "0.0" or (2.0**-126 <= abs(value) < 2.0**127 and (math.frexp(value)[0] * 2**24).is_integer())
