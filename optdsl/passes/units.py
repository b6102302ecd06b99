"""Spares an array its multiplication by 1, which is a pass over memory on the torch back ends."""

from dataclasses import replace

from optdsl.ir import Assign, Const, Expr, Level, Op, Select, Test, Var, Variant, op, rewrite
from optdsl.passes.fresh import Fresh

_ONE = Const(1.0)


def skip_unit_factors(variant: Variant) -> Variant:
    """Drops a factor of 1. One that is 1 under a static condition, as no weight decay is, applies only otherwise."""
    values: dict[Expr, Expr] = {}
    body, fresh = list[Assign](), Fresh(variant.body)
    for statement in variant.body:
        value = rewrite(statement.value, _without_one)
        values[statement.var] = values.get(value, value) if isinstance(value, Var) else value
        match value:
            case Op("mul", (Var() as array, Var() as factor)) if not array.level.is_scalar and factor.level.is_scalar:
                if side := _only_side(values.get(factor), values):
                    test, product = side[0], op("mul", array, side[1])
                    guard = statement.guard + (test,) * (test not in statement.guard)
                    body.append(
                        Assign(scaled := fresh(statement.var.name, product), product, guard, "", statement.span)
                    )
                    value = Select(test.var, *((scaled, array) if test.holds else (array, scaled)))
        body.append(replace(statement, value=value))
    return replace(variant, body=tuple(body))


def _without_one(node: Expr) -> Expr:
    match node:
        case Op("mul", (first, second)) if _ONE in (first, second) and not node.level.is_scalar:
            return second if first == _ONE else first
    return node


def _only_side(factor: Expr | None, values: dict[Expr, Expr]) -> tuple[Test, Expr] | None:
    """If a static condition chooses between 1 and another value: the side on which it has that, and the value."""
    match factor:
        case Select(Var(level=Level.GROUP) as test, Var() as then, Var() as otherwise):
            if values.get(otherwise) == _ONE:
                return Test(test, True), then
            if values.get(then) == _ONE:
                return Test(test, False), otherwise
    return None
