"""Elaborates the functions that rest on an element's place in its tensor: `randn` and `every`."""

import math

from optdsl.check.expressions import ExpressionElaborator
from optdsl.common.interface import LOW_INDEX_BITS
from optdsl.diagnostics import error
from optdsl.ir import Const, Expr, Given, Indexed, Level, Matrix, OptionValue, Reduce, Sides, count_of, op
from optdsl.syntax import tree


def randn(elaborator: ExpressionElaborator, call: tree.Call, level: Level) -> Expr:
    """By the Box-Muller transform. Coarser noise is a scaled sum of that, which is standard normal again."""
    number = _first_stream(elaborator, call)
    radius = op("sqrt", op("mul", Const(-2.0), op("log", Indexed("uniform", number))))
    noise: Expr = op("mul", radius, op("cos", op("mul", Const(2 * math.pi), Indexed("uniform", number + 1))))
    for axis in level.reduced_axes:
        noise = op("mul", total := Reduce("sum", noise, axis), op("rsqrt", count_of(total)))
    return elaborator.builder.assign("noise", noise, call.span)


def random_matrix(elaborator: ExpressionElaborator, call: tree.Call, sides: Sides) -> Expr:
    """Noise that the matrix stage draws for itself, so that it costs nothing in a step that skips it."""
    return Matrix("randn", (Given("step"), *sides), _first_stream(elaborator, call))


def _first_stream(elaborator: ExpressionElaborator, call: tree.Call) -> int:
    """The number of the first of the two uniform streams that belong to this call."""
    elaborator.allow("index", call.span, "noise")
    noises = elaborator.context.noises
    return 2 * noises.setdefault((elaborator.first_value, elaborator.frame.calls, call), len(noises))


def every(elaborator: ExpressionElaborator, node: tree.Expression) -> Expr:
    """Whether the index is a multiple of `n`. Up to 2**LOW_INDEX_BITS, all this arithmetic is exact in float32."""
    elaborator.allow("index", node.span, "an element's index")
    n, builder, unit = elaborator.real(node), elaborator.builder, 2.0**LOW_INDEX_BITS
    if isinstance(n, OptionValue) and elaborator.context.fields[n.name].kind == "int":
        elaborator.context.strides[n.name] = None
    elif not (isinstance(n, Const) and 1 <= n.value <= unit and n.value % 1 == 0):
        raise error(node.span, f"'every' takes an int option, or a whole number from 1 to {unit:.0f}")

    def remainder(value: Expr) -> Expr:
        dividend = builder.assign("dividend", value, node.span)
        return op("sub", dividend, op("mul", n, op("floor", op("div", dividend, n))))

    carried = remainder(op("mul", remainder(Indexed("high")), remainder(Const(unit))))
    return op("eq", remainder(op("add", carried, Indexed("low"))), Const(0.0))
