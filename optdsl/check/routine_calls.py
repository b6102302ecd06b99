"""Elaborates a call of a matrix routine, which becomes a statement of its own."""

from collections.abc import Mapping

from optdsl.check.context import BLOCKS
from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.routines import checked_count
from optdsl.diagnostics import error
from optdsl.ir import Call, Const, Expr, Level, OptionValue, Var, static_part
from optdsl.ir.routines import Local, Routine, Sort
from optdsl.syntax import tree


def call_routine(
    elaborator: ExpressionElaborator,
    call: tree.Call,
    routine: Routine,
    arguments: Mapping[str, tree.Expression],
    name: str | None,
) -> Var:
    builder = elaborator.builder
    if elaborator.place not in BLOCKS:
        raise error(call.span, f"{elaborator.place.what} can't call a matrix routine", "call it in the update")
    if static_part(builder.side.guard) != builder.side.guard:
        message = "a matrix routine can't be called under a condition on a size, the step or data"
        advice = "call it before the 'if', or compare x.shape[-2] and x.shape[-1] inside the routine"
        raise error(call.span, message, advice)
    elaborator.need_axis(-2, f"'{routine.name}'", call.span)

    first, *others = routine.parameters
    name = name or routine.name
    matrix = elaborator.real(arguments[first.name], name)
    if matrix.level is not Level.ELEMENT:
        message = f"this has one value per {matrix.level}, but a matrix routine takes one per element first"
        raise error(arguments[first.name].span, message, "to repeat it, write full(param, value)")
    operands = [builder.bind(name, matrix, call.span)]
    for parameter in others:
        node = arguments[parameter.name]
        operands.append(builder.bind(parameter.name, _group_value(elaborator, routine, parameter, node), node.span))
    return builder.assign(name, Call(routine, tuple(operands)), call.span)


def _group_value(elaborator: ExpressionElaborator, routine: Routine, parameter: Local, node: tree.Expression) -> Expr:
    value = elaborator.test(node) if parameter.sort is Sort.TRUTH else elaborator.real(node, parameter.name)
    if value.level is not Level.GROUP:
        message = f"this has one value per {value.level}, but '{parameter.name}' may depend only on options"
        raise error(node.span, message, "only the first argument of a matrix routine may vary")
    if parameter.name in routine.counts:
        known = elaborator.builder.known(value)
        if isinstance(known, Const) and float(known.value).is_integer():
            checked_count(known.value, node.span)
        elif not (isinstance(value, OptionValue) and elaborator.context.fields[value.name].kind == "int"):
            raise error(node.span, f"'{parameter.name}' counts a loop", "pass a whole number, or an int option")
    return value
