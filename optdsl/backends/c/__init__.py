"""Prints `kernels.c`. The headers in `optdsl/runtime/c` hold the tiling, the threads and the number formats."""

from collections.abc import Sequence
from dataclasses import dataclass

from optdsl.backends.c.loops import LoopPrinter, condition
from optdsl.backends.c.sweeps import SweepPrinter
from optdsl.backends.names import Namespace
from optdsl.backends.render import render
from optdsl.backends.unit import Unit
from optdsl.ir import Level, Program, Var
from optdsl.schedule import Keep, Loop, Phase, Reduction, fuse_unit_matrices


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
class _Kernel:
    """What one build of the file compiles."""

    title: str
    condition: str
    slots: list[str]
    shape_axes: int
    passes: int
    buffers: list[_Buffer]
    functions: list[_Function]


def print_c(program: Program, units: Sequence[Unit]) -> str:
    kernels = []
    for number, unit in enumerate(units):
        title, chosen, phases = f"The {unit.name} variant", f"VARIANT == {number}", unit.schedule.phases
        kernels.append(_kernel(unit, title, f"{chosen} && !BATCHED", [[loop] for loop in unit.schedule.loops]))
        if phases:
            forms = {
                "small": ("BATCHED && ROWS * COLUMNS != 1", phases),
                "1 by 1": ("ROWS * COLUMNS == 1", tuple(map(fuse_unit_matrices, phases))),
            }
            kernels += [
                _kernel(unit, f"{title}, for a batch of {size} matrices", f"{chosen} && {test}", _passes(each))
                for size, (test, each) in forms.items()
            ]
    return render("c/kernels.c", name=program.name, kernels=kernels)


def _passes(phases: Sequence[Phase]) -> list[Sequence[Loop]]:
    return [loops for phase in phases for loops in ([phase.scalars], phase.loops) if loops]


def _kernel(unit: Unit, title: str, chosen_when: str, passes: Sequence[Sequence[Loop]]) -> _Kernel:
    loops = [(pass_number, loop) for pass_number, each in enumerate(passes) for loop in each]
    slot_names, buffer_names, function_names = Namespace(()), Namespace(()), Namespace(())
    slots = {slot: f"SLOT_{slot_names.fresh(slot)}" for slot in unit.slots}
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
    return _Kernel(
        title=title,
        condition=chosen_when,
        slots=list(slots.values()),
        shape_axes=len(unit.shape_axes),
        passes=len(passes),
        buffers=list(buffers.values()),
        functions=functions,
    )
