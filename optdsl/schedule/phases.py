"""The form of a schedule for batches of small matrices.

Only a reduction to the tensor level makes one matrix wait for the others, so only such a reduction ends a phase.
Row and column values are computed again in each phase that needs them, as element values are in each sweep.
"""

from collections.abc import Sequence

from optdsl.ir import Assign, Guard, Level, Load, Store, Var, needed
from optdsl.schedule.loops import Phase
from optdsl.schedule.place import keeping, make_loop, place
from optdsl.schedule.rounds import earliest, is_reduction, working_level


def split_into_phases(body: Sequence[Assign], stores: Sequence[Store], guards: dict[Var, Guard]) -> list[Phase]:
    number = earliest(body, _ends_phase)
    ready = {statement.var: number[statement.var] + _ends_phase(statement) for statement in body}
    totals = [statement for statement in body if _ends_phase(statement)]
    arrays = [statement for statement in body if not statement.var.level.is_scalar]
    array_stores = [store for store in stores if not store.var.level.is_scalar]
    last = max([number[each.var] for each in totals] + [ready[store.var] for store in array_stores], default=0)
    count = max([last, *ready.values()]) + 1

    phases = []
    for at in range(count):
        reductions = [total for total in totals if number[total.var] == at]
        later = [var for total in totals if number[total.var] > at for var in total.reads]
        wanted = [var for reduction in reductions for var in reduction.reads]
        due = array_stores if at >= last else _early_stores(arrays, array_stores, wanted, later)
        statements = [*needed(arrays, [*wanted, *(store.var for store in due)]), *reductions]
        loops = place(statements, due, guards)
        arrays, array_stores = _reloading(arrays, due), [store for store in array_stores if store not in due]

        scalars = [each for each in body if working_level(each) is Level.TENSOR and number[each.var] == at]
        scalar_stores = [store for store in stores if store.var.level.is_scalar and ready[store.var] == at]
        first = make_loop(Level.TENSOR, at, scalars, scalar_stores, guards)
        phases.append(Phase(first, keeping(loops, loops)))

    readers = [loop for phase in phases for loop in (phase.scalars, *phase.loops)]
    return list(map(Phase, keeping((each.scalars for each in phases), readers), (each.loops for each in phases)))


def _ends_phase(statement: Assign) -> bool:
    return is_reduction(statement) and statement.var.level is Level.TENSOR


def _early_stores(arrays: list[Assign], stores: list[Store], wanted: list[Var], later: list[Var]) -> list[Store]:
    """The small states that this phase computes anyway, and whose old values no later phase needs.

    They are stored at the working precision, so later phases can read them back in place of computing them.
    """
    computed = {statement.var for statement in needed(arrays, wanted)}
    early = [each for each in stores if each.var in computed and each.var.level is not Level.ELEMENT and not each.guard]
    while True:
        rest = [*later, *(store.var for store in stores if store not in early)]
        still_run = needed(arrays, rest, known=(store.var for store in early))
        old = {each.value.slot for each in still_run if isinstance(each.value, Load)}
        if not any(store.slot in old for store in early):
            return early
        early = [store for store in early if store.slot not in old]


def _reloading(arrays: list[Assign], stored: list[Store]) -> list[Assign]:
    reloads = {store.var: Assign(store.var, Load(store.slot, store.var.level)) for store in stored}
    return [reloads.get(statement.var, statement) for statement in arrays]
