"""What an expression can stand for, and the operators that need no statements."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from optdsl.diagnostics import AlreadyReported, did_you_mean, error, listing
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Field,
    Matrix,
    Op,
    OptionIs,
    OptionValue,
    Rows,
    Select,
    Setting,
    Type,
    Var,
    op,
)
from optdsl.syntax import tree

ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow"}

COMPARISONS: dict[str, tuple[str, Callable[[float, float], bool]]] = {
    "<": ("lt", operator.lt),
    "<=": ("le", operator.le),
    ">": ("gt", operator.gt),
    ">=": ("ge", operator.ge),
    "==": ("eq", operator.eq),
    "!=": ("ne", operator.ne),
}


@dataclass(frozen=True)
class Symbol:
    """A value that can be compared but not computed with: None, a string, or a choice option.

    `field` is the option that it comes from. `setting` is its value, unless it is an option that is free.
    """

    setting: str | None
    field: Field | None = None
    is_free: bool = False


@dataclass(frozen=True, kw_only=True)
class Table(Symbol):
    """Rows of `width` numbers, which can be indexed, passed to a function, and compared with a preset.

    One that `is_flat` is written as a single tuple of numbers, and so may be meant as a column.
    """

    rows: Expr
    width: int
    is_flat: bool = False


Value = Expr | Symbol


def written_out(node: tree.Tuple, name: str | None) -> Table:
    """The table that a tuple of numbers, or of such tuples, stands for."""
    is_flat = not isinstance(node.items[0], tree.Tuple)
    rows: list[tuple[float, ...]] = []
    for row in (node,) if is_flat else node.items:
        rows.append(tuple(map(_number_in_table, row.items if isinstance(row, tree.Tuple) else (row,))))
        if len(rows[-1]) != len(rows[0]):
            raise error(row.span, f"this row has {len(rows[-1])}, and the first {len(rows[0])} numbers")
    return Table(None, rows=Rows(tuple(rows), name or "table"), width=len(rows[0]), is_flat=is_flat)


def _number_in_table(node: tree.Expression) -> float:
    if isinstance(node, tree.Literal) and isinstance(node.value, int | float) and not isinstance(node.value, bool):
        return float(node.value)
    raise error(node.span, "a table holds numbers, written out", "a tuple of other values can follow 'in' or 'return'")


def free_option(field: Field) -> Value:
    if field.kind == "table":
        return Table(None, field, is_free=True, rows=OptionValue(field.name, Type.TABLE), width=len(field.columns))
    if field.kind == "choice":
        return Symbol(None, field, is_free=True)
    return OptionValue(field.name, field.type)


def constant(setting: Setting, field: Field | None = None) -> Value:
    if field and field.kind == "table":
        preset, width = setting if isinstance(setting, str) else None, len(field.columns)
        rows = setting if isinstance(setting, tuple) else ((math.nan,) * width,)
        return Table(preset, field, rows=Rows(rows, field.name), width=width)
    if isinstance(setting, int | float):
        return Const(setting if isinstance(setting, bool) else float(setting))
    assert not isinstance(setting, tuple)
    return Symbol(setting, field)


def computable(value: Value, span: Span) -> Expr:
    if not isinstance(value, Symbol):
        return value
    if isinstance(value, Table):
        raise error(span, "a table is not a number", "take the numbers of one row, as in 'a, b = table[i]'")
    if value.field and value.field.choices:
        name = value.field.name
        raise error(span, f"'{name}' is a choice, not a number", f'test it: {name} == "{value.field.choices[0]}"')
    if value.field:
        raise error(span, f"'{value.field.name}' is pinned to None", "use it only where it 'is not None'")
    if value.setting is None:
        advice = "only an option can be None; start a state from zeros(param), under an 'if' if it is not always needed"
        raise error(span, "None is not a number", advice)
    raise error(span, "a string is not a number", "a string can only be compared with a choice option")


def recorded(value: Value) -> Expr | str | None:
    """A value as a `Binding` holds it."""
    if isinstance(value, Table):
        return value.setting or value.rows
    if isinstance(value, Symbol):
        return OptionValue(value.field.name) if value.field and value.is_free else value.setting
    return value


def real(expr: Expr) -> Expr:
    if expr.type is Type.REAL:
        return expr
    return Const(float(expr.value)) if isinstance(expr, Const) else op("real", expr)


def negation(expr: Expr) -> Expr:
    match expr:
        case Const():
            return Const(not expr.value)
        case Op(name="not"):
            return expr.operands[0]
    return op("not", expr)


def connect(name: str, left: Expr, right: Expr) -> Expr:
    """`and` or `or`. A side that is known either decides the result or drops out."""
    for side, other in ((left, right), (right, left)):
        if isinstance(side, Const):
            return side if side.value == (name == "or") else other
    return op(name, left, right)


def select(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then.type is not otherwise.type:
        then, otherwise = real(then), real(otherwise)
    return Select(test, then, otherwise)


def fused(operator: str, left: Expr, right: Expr) -> Matrix | None:
    """A sum of a matrix and a product, either of them scaled, as the one operation that BLAS has for it."""
    if operator not in ("+", "-") or left.level.is_scalar or right.level.is_scalar:
        return None
    first, (factor, second) = _scaled(left), _scaled(right)
    if operator == "-":
        factor = Const(-factor.value) if isinstance(factor, Const) else op("neg", factor)
    for (beta, base), (alpha, product) in ((first, (factor, second)), ((factor, second), first)):
        if isinstance(product, Matrix) and product.name == "product":
            return Matrix("add_product", (beta, base, alpha, *product.operands))
    return None


def is_root_or_inverse(value: Expr, statements: Mapping[Var, Assign]) -> bool:
    """Whether it is one of each element, perhaps named or scaled."""
    while isinstance(value, Var) and value in statements:
        value = statements[value].value
    match _scaled(value)[1]:
        case Op("sqrt" | "rsqrt", _):
            return True
        case Op("pow", (_, power)):
            return power.level.is_scalar and not (isinstance(power, Const) and power.value >= 1)
        case Op("div", (numerator, _)):
            return numerator.level.is_scalar
    return False


def _scaled(term: Expr) -> tuple[Expr, Expr]:
    match term:
        case Op("mul", (factor, rest)) if factor.level.is_scalar:
            return factor, rest
    return Const(1.0), term


def same_symbol(value: Value, symbol: Symbol, span: Span, fields: dict[str, Field]) -> Expr:
    """Whether `value` is the None or the string that `symbol` is."""
    if isinstance(symbol, Table):
        raise error(span, "a table can only be compared with a preset", "write the preset out, in quotes")
    if symbol.is_free:
        raise error(span, "a choice can only be compared with a string", "write the choice out, in quotes")
    if isinstance(value, Table) and (symbol.setting is None or not (value.field and value.field.choices)):
        return Const(False)  # A function may test any table, since another call may pass one that has presets.
    if symbol.setting is None and not isinstance(value, Symbol):
        may_be_none = isinstance(value, OptionValue) and fields[value.name].optional
        return OptionIs(value.name, None) if isinstance(value, OptionValue) and may_be_none else Const(False)
    if isinstance(value, OptionValue) and "." in value.name:
        raise AlreadyReported  # `Inner.name` may be a choice. The statement is checked once the inner rule is known.
    if not isinstance(value, Symbol):
        raise error(span, "a number can't be compared with a string", "only a choice option holds a string")
    field = value.field
    if field and symbol.setting is not None and symbol.setting not in field.choices:
        choices = listing([f'"{choice}"' for choice in field.choices] or ["not a choice"], "or")
        advice = did_you_mean(symbol.setting, field.choices, f"it is {choices}")
        raise error(span, f"'{field.name}' is never \"{symbol.setting}\"", advice)
    if field and value.is_free:
        return OptionIs(field.name, symbol.setting) if symbol.setting is not None or field.optional else Const(False)
    return Const(value.setting == symbol.setting)
