"""Which values many parameters share. Those are computed once, on behalf of all ranks of tensor."""

from collections.abc import Mapping
from functools import partial

from optdsl.ir.expressions import (
    Broadcast,
    Const,
    Expr,
    Op,
    OptionIs,
    OptionValue,
    Rows,
    Select,
    Shared,
    Var,
    rewrite,
    walk,
)
from optdsl.ir.levels import Scope
from optdsl.ir.program import Assign, Variant


def scope_of(expr: Expr, scopes: Mapping[Var, Scope]) -> Scope:
    """An option counts as the optimizer's, since it must be equal in all groups wherever that matters."""

    def own(node: Expr) -> Scope:
        if isinstance(node, Var | Shared):
            return scopes[node] if isinstance(node, Var) else node.scope
        is_plain = isinstance(node, Const | Rows | OptionValue | OptionIs | Op | Select | Broadcast)
        return Scope.OPTIMIZER if is_plain and node.level.is_scalar else Scope.PARAMETER

    return max(map(own, walk(expr)))


class SharedValues:
    """The shared statements of several variants as one body, without guards. Equal values have one variable."""

    def __init__(self) -> None:
        self.body: list[Assign] = []
        self.varying: set[Var] = set()  # Those that options alone don't settle.
        self._known: dict[Expr, Var] = {}

    def add(self, variant: Variant) -> dict[Var, Var]:
        """What stands in `body` for each of the variant's shared variables."""
        scopes: dict[Var, Scope] = {}
        merged: dict[Var, Var] = {}
        for statement in variant.body:
            scopes[statement.var] = scope_of(statement.value, scopes)
            if scopes[statement.var] is not Scope.PARAMETER:
                merged[statement.var] = self._variable(statement, rewrite(statement.value, partial(_renamed, merged)))
        return merged

    def _variable(self, statement: Assign, value: Expr) -> Var:
        if isinstance(value, Var):
            return value
        if value not in self._known:
            var = self._known[value] = Var(statement.var.name, len(self.body), value.level, value.type)
            self.body.append(Assign(var, value, comment=statement.comment))
            if any(isinstance(node, Shared) or node in self.varying for node in walk(value)):
                self.varying.add(var)
        return self._known[value]


def _renamed(merged: Mapping[Var, Var], node: Expr) -> Expr:
    return merged[node] if isinstance(node, Var) else node.operand if isinstance(node, Broadcast) else node
