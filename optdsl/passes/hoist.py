"""Gives every value a statement at its own level, so that it is computed once there.

Afterwards a statement that is finer than the group level is one of these:

- a `Load` or a `Given`;
- a `Select` among variables and constants, whose sides were computed under guards;
- a `Reduce` or a `Broadcast` of a tree;
- a tree: operators that all have one level, over variables and constants;
- a `Matrix` operation on shaped trees, or a `Loop`, whose body stays as it is.

Group values keep their expressions and lose their guards. The host computes all of them, which never raises.
"""

from dataclasses import replace

from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Guard,
    Level,
    Matrix,
    Op,
    Reduce,
    Select,
    Test,
    Var,
    Variant,
    map_children,
)
from optdsl.passes.describe import describe
from optdsl.passes.fresh import Fresh


def hoist(variant: Variant) -> Variant:
    hoister = _Hoister(variant)
    for statement in variant.body:
        hoister.add(statement)
    return replace(variant, body=tuple(hoister.body))


class _Hoister:
    def __init__(self, variant: Variant) -> None:
        self.body: list[Assign] = []
        self._fresh = Fresh(variant.body)
        self._hoisted: dict[Expr, Assign] = {}
        self._current: Assign

    def add(self, statement: Assign) -> None:
        if statement.var.level is Level.GROUP:
            self.body.append(replace(statement, guard=()))
            return
        self._current = statement
        value = self._whole(statement.value, statement.guard)
        self.body.append(replace(statement, value=value))

    def _whole(self, expr: Expr, guard: Guard) -> Expr:
        """`expr` in a form that a statement may hold."""
        match expr:
            case Select(test, then, otherwise):
                var = test if isinstance(test, Var) else self._bind(test, guard)
                return Select(
                    var,
                    self._side(then, (*guard, Test(var)), expr.level),
                    self._side(otherwise, (*guard, Test(var, holds=False)), expr.level),
                )
            case Reduce(operand=operand):
                return replace(expr, operand=self._part(operand, guard, operand.level))
            case Broadcast(operand):
                return replace(expr, operand=self._part(operand, guard, expr.level))
        level = Level.SHAPED if isinstance(expr, Matrix) else expr.level
        return map_children(expr, lambda child: self._part(child, guard, level, expr))

    def _part(self, expr: Expr, guard: Guard, level: Level, parent: Expr | None = None) -> Expr:
        """`expr` as part of a tree of `level`."""
        if isinstance(expr, Var | Const):
            return expr
        if expr.level is level and (isinstance(expr, Op) or (isinstance(expr, Matrix) and level is Level.SHAPED)):
            return self._whole(expr, guard)
        return self._bind(expr, guard, describe(expr, self._current.var.name, parent))

    def _side(self, expr: Expr, guard: Guard, level: Level) -> Expr:
        if isinstance(expr, Var | Const):
            return expr
        target = self._current.var
        return self._bind(expr, guard, target.name if expr.level is level is target.level else None)

    def _bind(self, expr: Expr, guard: Guard, name: str | None = None) -> Var:
        if expr.level is Level.GROUP:
            value, guard = expr, ()
        else:
            value = self._whole(expr, guard)
        earlier = self._hoisted.get(value)
        if earlier is not None and set(earlier.guard) <= set(guard):
            return earlier.var
        var = self._fresh(name or describe(expr, self._current.var.name, None), value)
        self._hoisted[value] = Assign(var, value, guard, span=self._current.span)
        self.body.append(self._hoisted[value])
        return var
