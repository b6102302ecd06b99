"""Names for values that the author left unnamed.

A name is made from the expression alone, so an edit elsewhere in the spec does not change it.
"""

from optdsl.ir import (
    PER_NEURON,
    Broadcast,
    Const,
    Expr,
    Given,
    Matrix,
    Op,
    OptionIs,
    OptionValue,
    Reduce,
    Type,
    Var,
    children,
)

_LONGEST = 32
_NUMBERS = {0.0: "zero", 0.5: "half", 1.0: "one", 2.0: "two"}
_INFIX = {
    "add": "plus",
    "sub": "minus",
    "mul": "times",
    "div": "over",
    "pow": "to",
    "lt": "below",
    "gt": "above",
    "eq": "is",
    "ne": "is_not",
    "and": "and",
    "or": "or",
}
_ROLES = {
    **dict.fromkeys(("add", "sub"), ("term", "term")),
    **dict.fromkeys(("min", "max", "lt", "le", "gt", "ge"), ("bound", "bound")),
    "mul": ("factor", "factor"),
    "div": ("numerator", "divisor"),
    "pow": ("base", "exponent"),
    "lerp": ("end", "weight"),
}
_ALONG = {None: "", PER_NEURON: "neuron_", -1: "row_", -2: "column_"}


def describe(expr: Expr, target: str, parent: Expr | None) -> str:
    """Spells out a short expression, and names a long one after its part in computing `target`."""
    words = _words(expr)
    if words and len(words) <= _LONGEST:
        return words
    if isinstance(expr, Reduce):
        return f"{target}_{_ALONG[expr.axis]}{expr.name}"
    if expr.type is Type.BOOL:
        return f"{target}_test"
    roles = _ROLES.get(parent.name) if isinstance(parent, Op) else None
    return f"{target}_{roles[expr is children(parent)[-1]] if parent and roles else 'part'}"


def _words(expr: Expr) -> str | None:
    match expr:
        case Var(name) | OptionValue(name):
            return name
        case OptionIs(name, value):
            return f"{name}_is_{value or 'none'}"
        case Given(name, axis):
            return name if axis is None else f"{name}_{axis}".replace("-", "minus_")
        case Const(value):
            return _NUMBERS.get(value)
        case Broadcast(operand):
            return _words(operand)
        case Reduce(name, operand, axis):
            return _joined(_ALONG[axis] + name, _words(operand))
        case Op(name, (left, right)) if name in _INFIX:
            return _joined(_words(left), _INFIX[name], _words(right))
        case Matrix("at_level", (operand,)):
            return _words(operand)
        case Op(name, operands) | Matrix(name, operands):
            return _joined(name, *map(_words, operands))
    return None


def _joined(*parts: str | None) -> str | None:
    return None if None in parts else "_".join(filter(None, parts))
