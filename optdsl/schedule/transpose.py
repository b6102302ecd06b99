"""The loops for matrices that lie column by column: the same ones, with rows and columns exchanged.

Sizes such as `rows` keep their meaning, since they come from the tensor and not from the loop.
"""

from dataclasses import replace

from optdsl.ir import Assign, Broadcast, Expr, Level, Load, Var, rewrite
from optdsl.schedule.loops import Loop, Reduction, Statement

_EXCHANGED = {Level.ROW: Level.COLUMN, Level.COLUMN: Level.ROW}


def transposed(loop: Loop) -> Loop:
    return Loop(_EXCHANGED.get(loop.level, loop.level), loop.round, tuple(map(_statement, loop.body)))


def _statement(statement: Statement) -> Statement:
    if isinstance(statement, Assign):
        statement = replace(statement, value=rewrite(statement.value, _node))
    elif isinstance(statement, Reduction):
        statement = replace(statement, operand=rewrite(statement.operand, _node))
    return replace(
        statement, var=replace(statement.var, level=_EXCHANGED.get(statement.var.level, statement.var.level))
    )


def _node(node: Expr) -> Expr:
    if isinstance(node, Var | Load | Broadcast) and node.level in _EXCHANGED:
        return replace(node, level=_EXCHANGED[node.level])
    return node
