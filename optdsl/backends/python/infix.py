"""Prints an expression with Python's operators and the runtime's `ops`, which take numbers and tensors alike."""

from collections.abc import Callable

from optdsl.backends.text import literal
from optdsl.ir import Const, Expr, Op, OptionIs, Select

CONDITIONAL, OR, AND, NOT, COMPARISON, BIT_OR, BIT_AND, SUM, PRODUCT, SIGN, ATOM = range(11)

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "gt": (">", COMPARISON),
    "ge": (">=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
    "and": ("&", BIT_AND),
    "or": ("|", BIT_OR),
}
_ON_PLAIN_VALUES = {"and": ("and", AND), "or": ("or", OR)}
# The rest are functions of `ops`, under the operator's own name unless Python has taken it.
_FUNCTIONS = {"pow": "power", "min": "minimum", "max": "maximum", "not": "negation"}

Spelling = tuple[str, int]


class Infix:
    """`leaf` spells what is not an operator. `is_plain` tells that a value is never a tensor."""

    def __init__(self, leaf: Callable[[Expr], Spelling], is_plain: Callable[[Expr], bool]) -> None:
        self._leaf, self._is_plain = leaf, is_plain

    def __call__(self, expr: Expr, at_least: int = CONDITIONAL) -> str:
        text, precedence = self._spell(expr)
        return text if precedence >= at_least else f"({text})"

    def _spell(self, expr: Expr) -> Spelling:
        match expr:
            case Const(value):
                text = literal(value)
                return text, SIGN if text.startswith("-") else ATOM
            case Select(test, then, otherwise) if self._is_plain(test):
                return f"{self(then, OR)} if {self(test, OR)} else {self(otherwise)}", CONDITIONAL
            case Select(test, then, otherwise):
                return f"ops.where({self(test)}, {self(then)}, {self(otherwise)})", ATOM
            case Op("neg", (operand,)):
                return f"-{self(operand, ATOM)}", SIGN
            case Op("abs", (operand,)):
                return f"abs({self(operand)})", ATOM
            case Op("not", (OptionIs(),)):
                return self._leaf(expr)
            case Op("not", (operand,)) if self._is_plain(operand):
                return f"not {self(operand, BIT_OR)}", NOT
            case Op("div", (left, Const(divisor) as right)) if divisor != 0:
                return f"{self(left, PRODUCT)} / {self(right, SIGN)}", PRODUCT
            case Op(name, (left, right)) if name in _INFIX:
                plain = name in _ON_PLAIN_VALUES and self._is_plain(expr)
                symbol, precedence = (_ON_PLAIN_VALUES if plain else _INFIX)[name]
                # Floating-point operators don't associate, and comparisons would chain.
                first = self(left, precedence + (precedence in (COMPARISON, OR)) + (precedence == OR))
                return f"{first} {symbol} {self(right, precedence + 1 + (precedence == OR))}", precedence
            case Op(name, operands):
                return f"ops.{_FUNCTIONS.get(name, name)}({', '.join(map(self, operands))})", ATOM
        return self._leaf(expr)
