"""Elaborates calls of the built-in functions."""

import math
from functools import partial, reduce

from optdsl.check import indexed, neurons, sharing
from optdsl.check.context import FIRST_VALUE, STATE_SHAPE
from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.vocabulary import BUILTINS
from optdsl.diagnostics import error
from optdsl.ir import REDUCTIONS, Broadcast, Const, Expr, IsNew, Level, Matrix, Op, Reduce, Sides, join, op
from optdsl.syntax import tree

Arguments = dict[str, tree.Expression]
_NO_ORDER = "'norm' is Euclidean, and takes no order: the others are sum(abs(x)) and amax(abs(x))"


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
            value, level, sides = filled(elaborator, arguments, None)
            if level is Level.SHAPED or (elaborator.frame.in_routine and not level.is_scalar):
                return elaborator.shapes.fitted(value, sides, "the shape to fill", call.span)
            if value.level is level:
                return value
            return elaborator.builder.assign(name or builtin, Broadcast(value, level), call.span)
        case "squeeze":
            advice = "write 'state name = squeeze(zeros(mean(param, axis=-1)))'"
            raise error(call.span, "'squeeze' can only enclose the first value of a state", advice)
        case "randn":
            _, level, sides = filled(elaborator, arguments, None)
            if level is Level.SHAPED or "columns" in arguments:
                return indexed.random_matrix(elaborator, call, sides)
            return indexed.randn(elaborator, call, level)
        case "every":
            return indexed.every(elaborator, arguments["n"])
        case _ if neurons.is_neuron(arguments.get("per")):
            value, axes = neurons.operand_and_axes(elaborator, builtin, arguments)
            return _along(elaborator, call, builtin, value, axes) if axes else _of_one_term(builtin, value)
        case _ if "per" in arguments and not _is_per_tensor(arguments):
            return sharing.total(elaborator, call, builtin, arguments)
        case _ if builtin in REDUCTIONS:
            return _reduction(elaborator, call, builtin, arguments)
    return Op(builtin, tuple(elaborator.real(arguments[name]) for name in BUILTINS[builtin].required))


def filled(elaborator: ExpressionElaborator, arguments: Arguments, name: str | None) -> tuple[Expr, Level, Sides]:
    """The value and the shape of `zeros(x)`, `zeros(rows, columns)` or `full(x, value)`. Nothing of `x` is computed."""
    value = elaborator.real(arguments["value"], name) if "value" in arguments else Const(0.0)
    place, x = STATE_SHAPE if elaborator.place is FIRST_VALUE else elaborator.place, arguments["x"]
    with elaborator.reading_as(place), elaborator.builder.inside(elaborator.builder.aside()):
        if "columns" in arguments:
            elaborator.need_matrices("a matrix of these sizes", x.span)
            level, sides = Level.SHAPED, (elaborator.size(x), elaborator.size(arguments["columns"]))
        else:
            level, sides = (model := elaborator.expr(x)).level, elaborator.shapes.of(model, x.span)
    level = elaborator.shapes.level_of(sides) if level is Level.SHAPED else level
    if level is Level.SHAPED and not value.level.is_scalar:
        value = elaborator.shapes.fitted(value, sides, "the shape to fill", arguments["value"].span)
    elif not join(level, Level.TENSOR).covers(elaborator.narrowed(value, x.span).level):
        message = f"this has one value per {value.level}, but the shape to fill has one per {level}"
        raise error(arguments["value"].span, message, "reduce it, or fill the shape of param")
    return value, level if value.level is Level.SHAPED else join(level, value.level), sides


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
    axes = _axes(elaborator, name, arguments.get("axis"))
    if _is_per_tensor(arguments) and axes != (None,):
        raise error(arguments["axis"].span, "a reduction over the whole tensor has no axis", "leave out one of the two")
    value = elaborator.real(arguments["x"])
    if elaborator.frame.in_routine and not value.level.is_scalar:
        value = elaborator.whole(value)
        if axes == (None,) and not _is_per_tensor(arguments):
            axes = (-1, -2)
            elaborator.context.unspoken_axes.append((call.span, elaborator.rank or 0, elaborator.frame.called_from))
    if value.level is Level.SHAPED:
        _check_condition(elaborator, call, Level.TENSOR if _is_per_tensor(arguments) else Level.MATRIX)
        value = Matrix(name, (value,), axes[0] if len(axes) == 1 else None)
        # Each of these reductions, of its own results for parts of one size, gives that of the whole.
        return Reduce(name, elaborator.narrowed(value, call.span), None) if axes == (None,) else value
    neurons.check_axes(elaborator, value, axes, call.span)
    return _along(elaborator, call, name, value, axes)


def _along(
    elaborator: ExpressionElaborator, call: tree.Call, name: str, value: Expr, axes: tuple[int | None, ...]
) -> Expr:
    for axis in axes:
        if (level := value.level.reduced(axis)) is value.level:
            value = _of_one_term(name, value)
        else:
            _check_condition(elaborator, call, level)
            value = Reduce(name, value, axis)
    return value


def _of_one_term(name: str, value: Expr) -> Expr:
    return op("abs", value) if name in ("rms", "norm") else value


def _is_per_tensor(arguments: Arguments) -> bool:
    return isinstance(per := arguments.get("per"), tree.Name) and per.text == "tensor"


def _check_condition(elaborator: ExpressionElaborator, call: tree.Call, level: Level) -> None:
    if not level.covers(condition := elaborator.frame.branch_level):
        message = f"this gives one value per {level}, but is under a condition that varies per {condition}"
        raise error(call.span, message, "reduce before the 'if'; to count some elements, reduce where(c, x, 0)")


def _axes(elaborator: ExpressionElaborator, name: str, node: tree.Expression | None) -> tuple[int | None, ...]:
    if node is None or _is_none(node):
        return (None,)
    if name == "norm" and isinstance(node, tree.Literal) and isinstance(node.value, str):
        raise error(node.span, "this argument is an axis, which must be -1 or -2", _NO_ORDER)
    known = [
        elaborator.builder.known(elaborator.expr(x)) for x in (node.items if isinstance(node, tree.Tuple) else (node,))
    ]
    axes = sorted(
        {int(each.value) for each in known if isinstance(each, Const) and each.value in (-1, -2)}, reverse=True
    )
    if len(axes) != len(known):
        advice = "write -1 for one value per row, -2 for one per column, or (-2, -1) for one per matrix"
        match known:
            case [Const(0.0 | 1.0 as axis)]:
                advice = f"axes count from the end: a matrix's axis {axis:g} is axis={axis - 2:g}"
            case [Const(0.0), Const(1.0)]:
                advice = "axes count from the end: a matrix's are axis=(-2, -1)"
            case [Const(1.0), Const(2.0), *_]:
                advice = "for every axis but the first, write per=neuron"
        if name == "norm" and known in ([Const(1.0)], [Const(2.0)], [Const(math.inf)]):
            advice += f"; {_NO_ORDER}"
        raise error(node.span, "this argument is an axis, which must be -1 or -2", advice)
    elaborator.need_axis(axes[-1], f"axis={axes[-1]}", node.span)
    return tuple(axes)


def _is_none(node: tree.Expression) -> bool:
    return isinstance(node, tree.Literal) and node.value is None
