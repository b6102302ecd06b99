"""Adds what every optimizer does to its gradient: undoing a loss scale, and `maximize`."""

from dataclasses import replace

from optdsl.common.interface import GRAD_SCALE
from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Load,
    OptionIs,
    OptionValue,
    Select,
    Test,
    Type,
    Var,
    Variant,
    op,
)
from optdsl.passes.fresh import Fresh


def prepare_gradient(variant: Variant, can_maximize: bool) -> Variant:
    """Rewrites the load of the gradient. `can_maximize` is false if the spec hides that setting."""
    fresh = Fresh(variant.body)
    body: list[Assign] = []

    def bind(name: str, value: Expr, *guard: Test) -> Var:
        body.append(Assign(fresh(name, value), value, guard))
        return body[-1].var

    for statement in variant.body:
        if not (isinstance(statement.value, Load) and statement.value.slot == "grad"):
            body.append(statement)
            continue
        grad = bind("grad", statement.value)
        is_scaled = bind("is_scaled", op("not", OptionIs(GRAD_SCALE, None)))
        unscale = bind("unscale", op("div", Const(1.0), OptionValue(GRAD_SCALE)))
        unscaled = bind("grad", op("mul", grad, unscale), Test(is_scaled))
        value = Select(is_scaled, unscaled, grad)
        if can_maximize:
            grad = bind("grad", value)
            maximize = bind("maximize", OptionValue("maximize", Type.BOOL))
            value = Select(maximize, bind("grad", op("neg", grad), Test(maximize)), grad)
        body.append(replace(statement, value=value))
    return replace(variant, body=tuple(body))
