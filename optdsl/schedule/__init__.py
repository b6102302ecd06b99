"""Splits a lowered variant into the loops that every kernel runs, and the buffers between them."""

from dataclasses import replace

from optdsl.ir import Expr, Level, Load, Select, Store, Var, Variant, needed, static_part
from optdsl.schedule.fuse import fuse_unit_matrices
from optdsl.schedule.loops import Fetch, Keep, Loop, Phase, Reduction, Schedule, Statement
from optdsl.schedule.phases import split_into_phases
from optdsl.schedule.place import is_flag, keeping, place
from optdsl.schedule.transpose import transposed

__all__ = [
    "Fetch",
    "Keep",
    "Loop",
    "Phase",
    "Reduction",
    "Schedule",
    "Statement",
    "fuse_unit_matrices",
    "is_flag",
    "schedule",
    "transposed",
]


def schedule(variant: Variant) -> Schedule:
    # Kernels compute both sides of a condition on the step or on data, and the host computes group values.
    body = [
        replace(statement, guard=static_part(statement.guard))
        for statement in variant.body
        if statement.var.level is not Level.GROUP
    ]
    unchanged = {(each.value.slot, each.var) for each in body if isinstance(each.value, Load)}
    values = {each.var: each.value for each in body}
    stores = [_direct(store, values) for store in variant.stores if (store.slot, store.var) not in unchanged]
    body = list(needed(body, (var for store in stores for var in store.reads)))
    guards = {statement.var: statement.guard for statement in body}

    loops = place(body, stores, guards)
    if not loops or (loops[0].level, loops[0].round) != (Level.TENSOR, 0):
        loops.insert(0, Loop(Level.TENSOR, 0, ()))
    # A state that is left as it is counts too: the runtime chooses the form by what the variant has.
    levels = {*(each.var.level for each in variant.body), *(state.level for state in variant.states)}
    has_axes = not levels.isdisjoint((Level.MATRIX, Level.ROW, Level.COLUMN))
    phases = split_into_phases(body, stores, guards) if has_axes else []
    return Schedule(keeping(loops, loops), tuple(phases))


def _direct(store: Store, values: dict[Var, Expr]) -> Store:
    """A kernel skips a store that is not needed, so it need not read the slot to write its old value back."""
    match values.get(store.var):
        case Select(test, Var() as new, _) if test == store.only_if and new.level is store.var.level:
            return replace(store, var=new)
    return store
