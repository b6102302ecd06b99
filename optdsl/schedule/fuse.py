"""Fuses a phase for a batch of 1×1 matrices, such as the weight of a pointwise convolution.

There each element is a whole row, column and matrix, so a reduction within a matrix is its one term, and no loop
needs to wait for another.
"""

from dataclasses import replace

from optdsl.ir import Assign, Broadcast, Const, Expr, Level, Op, Store, Var, op, rewrite
from optdsl.schedule.loops import Fetch, Loop, Phase, Reduction, Statement


def fuse_unit_matrices(phase: Phase) -> Phase:
    if not phase.loops:
        return phase
    body: dict[Var, Statement] = {}
    stores: list[Store] = []
    for statement in (statement for loop in phase.loops for statement in loop.body):
        match statement:
            case Reduction(var, _, term, guard) if not var.level.is_scalar:
                body[var] = Assign(var, term, guard)
            # A later loop fetches an array, or computes it again, only after an earlier one has assigned it.
            case Assign(var) | Fetch(var) | Reduction(var):
                body.setdefault(var, statement)
            case Store():
                stores.append(statement)
    return Phase(phase.scalars, (Loop(Level.ELEMENT, 0, _without_unread([*_share_divisions(body), *stores])),))


def _share_divisions(body: dict[Var, Statement]) -> list[Statement]:
    """A row's `rsqrt(a)` times a column's `rsqrt(b)` becomes `1 / (sqrt(a) * sqrt(b))`, which has the same range.

    The divider sets the pace of a fused loop.
    """

    def radicand(factor: Expr) -> Expr | None:
        var = factor.operand if isinstance(factor, Broadcast) else factor
        match body.get(var) if isinstance(var, Var) else None:
            case Assign(value=Op("rsqrt", (operand,))):
                return Broadcast(operand, Level.ELEMENT)
        return None

    def shared(node: Expr) -> Expr:
        match node:
            case Op("mul", (left, right)) if (a := radicand(left)) and (b := radicand(right)):
                return op("div", Const(1.0), op("mul", op("sqrt", a), op("sqrt", b)))
        return node

    return [
        replace(each, value=rewrite(each.value, shared)) if isinstance(each, Assign) else each for each in body.values()
    ]


def _without_unread(statements: list[Statement]) -> tuple[Statement, ...]:
    read = {var for statement in statements for var in statement.reads}
    return tuple(each for each in statements if not isinstance(each, Assign) or each.var in read)
