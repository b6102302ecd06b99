"""The fewest bytes that a step can move, from the rule's schedule."""

from collections.abc import Sequence
from typing import Any

from optdsl.compiler import units_of
from optdsl.ir import Guard, Level, Var
from optdsl.loading.wrappers import program_of
from optdsl.passes.family import Family, family_of
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.view import as_matrices
from optdsl.runtime.plan.groups import Groups
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import assign
from optdsl.schedule import Loop

# A matrix of up to this many elements is taken to fit in one program.
_SMALL = 1024


def least_bytes(optimizer: Any) -> int:
    """Each pass moves the full-size tensors that it needs. Rows and columns of state are read once, and written once.

    It is for an optimizer that has stepped, and leaves out clipping and matrix stages.
    """
    generated = next(cls for cls in type(optimizer).__mro__ if "rule" in vars(cls))
    family, rule = family_of(program_of(generated)), optimizer.rule
    blocks = zip((*family.measures, family), (*rule.measures, rule), strict=True)
    return sum(_least_of(optimizer, *block) for block in blocks)


def _least_of(optimizer: Any, family: Family, rule: Rule) -> int:
    """The bytes of the update, or of one of its measures."""
    inputs = Inputs(optimizer.param_groups, optimizer._optdsl.store(optimizer.state))
    inputs.resolved = Groups(optimizer.rule)
    inputs.resolved.read(inputs.groups, inputs.has_gradients)
    units, total = units_of(family), 0
    for member in assign(rule, inputs, inputs.positions, ()).values():
        param = inputs.params[member.position]
        unit = next(unit for unit in units if unit.variant.serves(param.ndim))
        flags = dict(zip(unit.flags, map(bool, member.key.flag_values), strict=True))
        _, rows, columns = as_matrices(param.shape)
        phases = [phase.loops for phase in unit.schedule.phases] if rows * columns <= _SMALL else []
        passes = phases or [(sweep,) for sweep in unit.schedule.sweeps]
        total += param.nbytes * sum(_full_size_accesses(loops, flags) for loops in passes)
        small = (slot for slot in member.key.slots.states if slot.level in ("matrix", "row", "column"))
        total += 2 * sum(optimizer.state[param][slot.name].nbytes for slot in small if slot in member.key.kept)
    return total


def _full_size_accesses(loops: Sequence[Loop], flags: dict[Var, bool]) -> int:
    def holds(guard: Guard) -> bool:
        return all(flags[test.var] == test.holds for test in guard)

    sweeps = [loop for loop in loops if loop.level is Level.ELEMENT and any(map(holds, loop.runs_when))]
    loads = {slot for loop in sweeps for slot, guard in loop.loads.items() if holds(guard)}
    return len(loads) + sum(holds(store.guard) for loop in sweeps for store in loop.stores)
