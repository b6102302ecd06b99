"""Fuses a phase for a batch of 1×1 matrices, such as the weight of a pointwise convolution.

There each element is a whole row, column and matrix, so a reduction within a matrix is its one term, and no loop
needs to wait for another.
"""

from optdsl.ir import Assign, Level, Store, Var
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
    return Phase(phase.scalars, (Loop(Level.ELEMENT, 0, (*body.values(), *stores)),))
