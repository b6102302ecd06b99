"""Prints `kernels.c`. The headers in `optdsl/runtime/backends/c` hold the tiling, threads and number formats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from optdsl.backends.c.expressions import sleef_functions
from optdsl.backends.c.loops import LoopPrinter, condition
from optdsl.backends.c.sweeps import SweepPrinter
from optdsl.backends.c.words import RESERVED
from optdsl.backends.names import Namespace
from optdsl.backends.render import render
from optdsl.backends.unit import Unit
from optdsl.ir import Level, Program, Var
from optdsl.schedule import Keep, Loop, Phase, Reduction, fuse_unit_matrices, transposed


@dataclass(frozen=True)
class _Function:
    name: str
    pass_number: int
    level: str
    is_used: str
    body: list[str]


@dataclass(frozen=True)
class _Buffer:
    name: str
    level: str
    reduction: str
    loop: int
    is_used: str


@dataclass(frozen=True)
class _Section:
    """What one build of the file compiles."""

    title: str
    condition: str
    slots: list[str]
    shape_axes: int
    passes: int
    advances_step: int
    calls: list[str]
    buffers: list[_Buffer]
    functions: list[_Function]


def print_c(program: Program, units: Sequence[Unit]) -> str:
    sections = []
    for number, unit in enumerate(units):
        for place, part in enumerate(unit.parts):
            title, chosen = f"The {part.name} variant", f"VARIANT == {number} && PART == {place}"
            sections += [_section(part, title + kind, f"{chosen} && {test}", each) for kind, test, each in _kinds(part)]
    return render("c/kernels.c", name=program.name, sections=sections)


def _kinds(unit: Unit) -> Iterator[tuple[str, str, Sequence[Sequence[Loop]]]]:
    """For each kind of tensor: its name, the condition that picks it, and its passes."""
    loops, phases = unit.schedule.loops, unit.schedule.phases
    yield "", "!BATCHED && !TRANSPOSED", [[loop] for loop in loops]
    if phases:
        yield ", for transposed matrices", "TRANSPOSED", [[transposed(loop)] for loop in loops]
        yield ", for a batch of small matrices", "BATCHED && ROWS * COLUMNS != 1", _passes(phases)
        yield ", for a batch of 1 by 1 matrices", "ROWS * COLUMNS == 1", _passes([*map(fuse_unit_matrices, phases)])


def _passes(phases: Sequence[Phase]) -> list[Sequence[Loop]]:
    return [loops for phase in phases for loops in ([phase.scalars], phase.loops) if loops]


def _section(unit: Unit, title: str, chosen_when: str, passes: Sequence[Sequence[Loop]]) -> _Section:
    loops = [(pass_number, loop) for pass_number, each in enumerate(passes) for loop in each]
    slot_names, buffer_names, function_names = Namespace(RESERVED), Namespace(()), Namespace(())
    slots = {slot: slot_names.fresh(slot) for slot in unit.slots}
    buffers: dict[Var, _Buffer] = {}
    for index, (_, loop) in enumerate(loops):
        for writer in loop.body:
            # Phases may compute one value again, into the same buffer.
            if isinstance(writer, Keep | Reduction) and writer.var not in buffers:
                buffers[writer.var] = _Buffer(
                    name=f"BUFFER_{buffer_names.fresh(writer.var.name)}",
                    level=writer.var.level.name,
                    reduction=writer.operator.upper() if isinstance(writer, Reduction) else "KEPT",
                    loop=index,
                    is_used=condition(unit, [writer.guard]),
                )
    names = {var: buffer.name for var, buffer in buffers.items()}
    functions = [
        _Function(
            name=function_names.fresh(f"each_{loop.level}"),
            pass_number=pass_number,
            level=loop.level.name,
            is_used=condition(unit, loop.runs_when),
            body=(LoopPrinter if loop.level is Level.TENSOR else SweepPrinter)(unit, loop, slots, names).print(),
        )
        for pass_number, loop in loops
    ]
    return _Section(
        title=title,
        condition=chosen_when,
        slots=[f"SLOT_{name}" for name in slots.values()],
        shape_axes=len(unit.shape_axes),
        passes=len(passes),
        advances_step=int(unit.advances),
        calls=sleef_functions(statement.value for statement in unit.variant.body),
        buffers=list(buffers.values()),
        functions=functions,
    )
