"""Elaborates calls of the built-in functions."""

from functools import partial, reduce

from optdsl.check import indexed, sharing
from optdsl.check.context import FIRST_VALUE, STATE_SHAPE
from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.vocabulary import BUILTINS
from optdsl.diagnostics import error
from optdsl.ir import REDUCTIONS, Broadcast, Const, Expr, IsNew, Level, Op, Reduce, join, op
from optdsl.syntax import tree

Arguments = dict[str, tree.Expression]


def call_builtin(
    elaborator: ExpressionElaborator, call: tree.Call, builtin: str, arguments: Arguments, name: str | None
) -> Expr:
    match builtin:
        case "min" | "max":
            return reduce(partial(op, builtin), map(elaborator.real, arguments.values()))
        case "clamp":
            return _clamp(elaborator, call, arguments)
        case "where":
            return elaborator.conditional(arguments["condition"], arguments["a"], arguments["b"], name)
        case "is_new":
            return _is_new(elaborator, call, arguments["state"])
        case "zeros" | "full":
            value, level = filled(elaborator, arguments, None)
            if value.level is level:
                return value
            return elaborator.builder.assign(name or builtin, Broadcast(value, level), call.span)
        case "squeeze":
            advice = "write 'state name = squeeze(zeros(mean(param, axis=-1)))'"
            raise error(call.span, "'squeeze' can only enclose the first value of a state", advice)
        case "bfloat16":
            advice = "use it in a function that has '@', '.T' or a loop; for stored values there is state_dtype"
            raise error(call.span, "only a matrix routine can lower its precision", advice)
        case "randn":
            return indexed.randn(elaborator, call, filled(elaborator, arguments, None)[1])
        case "every":
            return indexed.every(elaborator, arguments["n"])
        case _ if "per" in arguments:
            return sharing.total(elaborator, call, builtin, arguments)
        case _ if builtin in REDUCTIONS:
            return _reduction(elaborator, call, builtin, arguments)
    return Op(builtin, tuple(elaborator.real(arguments[name]) for name in BUILTINS[builtin].required))


def filled(elaborator: ExpressionElaborator, arguments: Arguments, name: str | None) -> tuple[Expr, Level]:
    """The value and the level of `zeros(x)` or `full(x, value)`. Nothing of `x` is computed."""
    value = elaborator.real(arguments["value"], name) if "value" in arguments else Const(0.0)
    place = STATE_SHAPE if elaborator.place is FIRST_VALUE else elaborator.place
    with elaborator.reading_as(place), elaborator.builder.inside(elaborator.builder.aside()):
        level = elaborator.expr(arguments["x"]).level
    if not join(level, Level.TENSOR).covers(value.level):
        message = f"this has one value per {value.level}, but the shape to fill has one per {level}"
        raise error(arguments["value"].span, message, "reduce it, or fill the shape of param")
    return value, join(level, value.level)


def _clamp(elaborator: ExpressionElaborator, call: tree.Call, arguments: Arguments) -> Expr:
    bounds = {name: node for name, node in arguments.items() if name != "x" and not _is_none(node)}
    if not bounds:
        raise error(call.span, "'clamp' needs a bound", "the form is clamp(x, min, max)")
    result = elaborator.real(arguments["x"])
    for bound, operator in (("min", "max"), ("max", "min")):
        if bound in bounds:
            result = op(operator, result, elaborator.real(bounds[bound]))
    return result


def _is_new(elaborator: ExpressionElaborator, call: tree.Call, argument: tree.Expression) -> Expr:
    elaborator.allow("is_new", call.span)
    state = elaborator.state(argument) if isinstance(argument, tree.Name) else None
    if state is None:
        advice = "call it in the update, and pass the result" if elaborator.frame.called_from else ""
        raise error(argument.span, "'is_new' takes the name of a state", advice)
    return IsNew(state.name)


def _reduction(elaborator: ExpressionElaborator, call: tree.Call, name: str, arguments: Arguments) -> Expr:
    axis = _axis(elaborator, arguments.get("axis"))
    operand = elaborator.real(arguments["x"])
    level = operand.level.reduced(axis)
    if level is operand.level:
        return op("abs", operand) if name in ("rms", "norm") else operand
    condition = elaborator.frame.branch_level
    if not level.covers(condition):
        message = f"this gives one value per {level}, but is under a condition that varies per {condition}"
        raise error(call.span, message, "reduce before the 'if'; to count some elements, reduce where(c, x, 0)")
    return Reduce(name, operand, axis)


def _axis(elaborator: ExpressionElaborator, node: tree.Expression | None) -> int | None:
    if node is None or _is_none(node):
        return None
    known = None if isinstance(node, tree.Tuple) else elaborator.builder.known(elaborator.expr(node))
    if not isinstance(known, Const) or known.value not in (-1, -2):
        advice = "write -1 for one value per row, or -2 for one per column; leave it out to reduce everything"
        raise error(node.span, "this argument is an axis, which must be -1 or -2", advice)
    axis = int(known.value)
    elaborator.need_axis(axis, f"axis={axis}", node.span)
    return axis


def _is_none(node: tree.Expression) -> bool:
    return isinstance(node, tree.Literal) and node.value is None
