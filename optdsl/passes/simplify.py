"""Rewrites reductions as sums and extremes, whose partial results combine, and some operators as cheaper ones."""

from dataclasses import replace

from optdsl.ir import Const, Expr, Level, Op, Reduce, Select, Variant, count_of, op, rewrite

_POWERS = {2.0: "square", 0.5: "sqrt"}


def simplify(variant: Variant) -> Variant:
    body = (replace(statement, value=rewrite(statement.value, _simpler)) for statement in variant.body)
    return replace(variant, body=tuple(body))


def _simpler(node: Expr) -> Expr:
    match node:
        # A back end has cheaper code for some exponents, such as a third, if it sees them as constants.
        case Op("pow", (base, Op() as written)) if not base.level.is_scalar and (number := _fraction(written)):
            return _simpler(op("pow", base, Const(number)))
        case Op("pow", (base, Const(exponent))) if exponent in _POWERS:
            return op(_POWERS[exponent], base)
        # The right side may read a state that exists only where the left side lets Python reach it.
        case Op("and", (left, right)) if left.level is Level.GROUP and right.level is not Level.GROUP:
            return Select(left, right, Const(False))
        case Op("or", (left, right)) if left.level is Level.GROUP and right.level is not Level.GROUP:
            return Select(left, Const(True), right)
        # Exact: a product with 1, -1 or 0 can't underflow, and where it is NaN, both forms are false.
        case Op("gt" | "lt" as name, (Op("mul", (Op("sign", (left,)), Op("sign") as right)), Const(0.0) as zero)):
            return op(name, op("mul", left, right), zero)
        case Reduce("mean", operand, axis):
            return op("div", Reduce("sum", operand, axis), count_of(node))
        case Reduce("norm", operand, axis):
            return op("sqrt", Reduce("sum", op("square", operand), axis))
        case Reduce("rms", operand, axis):
            return op("sqrt", op("div", Reduce("sum", op("square", operand), axis), count_of(node)))
    return node


def _fraction(expr: Expr) -> float | None:
    """The value of a number that is written with signs and divisions, such as `-1 / 3`."""
    match expr:
        case Const(value):
            return value
        case Op("neg", (operand,)) if number := _fraction(operand):
            return -number
        case Op("div", (left, right)) if (above := _fraction(left)) and (below := _fraction(right)):
            return above / below
    return None
