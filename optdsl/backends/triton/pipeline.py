"""Names the loops of a schedule as kernels, and numbers the fields of the table through which they meet."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Level, Reduce, Store, Var
from optdsl.schedule import Fetch, Keep, Loop, Phase, Reduction, Statement, is_flag, transposed


@dataclass(frozen=True)
class Kernel:
    name: str
    doc: str
    loop: Loop
    # Whether each program loops over a strip of tiles.
    is_sweep: bool = False

    @property
    def flags(self) -> list[Var]:
        return list(dict.fromkeys(var for each in self.loop.body for var in each.reads if is_flag(var)))


@dataclass(frozen=True)
class Pipeline:
    """The kernels of one step, in order. The first advances `step`."""

    name: str
    unit: Unit
    kernels: tuple[Kernel, ...]

    @property
    def rounds(self) -> list[list[Kernel]]:
        return [list(kernels) for _, kernels in groupby(self.kernels, lambda kernel: kernel.loop.round)]

    @cached_property
    def reduced(self) -> set[Var]:
        return {reduction.var for kernel in self.kernels for reduction in kernel.loop.reductions}

    @cached_property
    def fields(self) -> dict[str | Var, int]:
        """Each slot and each buffer has a field for its address. A reduction has a second one for its partials."""
        fields: dict[str | Var, int] = {slot: field for field, slot in enumerate(self.unit.slots)}
        field = len(fields)
        for statement in (each for kernel in self.kernels for each in kernel.loop.body):
            if isinstance(statement, Keep | Reduction):
                fields[statement.var] = field
                field += 1 + isinstance(statement, Reduction)
        return fields

    @property
    def field_count(self) -> int:
        return len(self.fields) + len(self.reduced)


def pipelines_of(unit: Unit) -> list[Pipeline]:
    """That for any tensor and, if the rule has axes, those for batches of small matrices and for transposed ones."""
    general = [_kernel(unit.name, loop) for loop in unit.schedule.loops]
    small = []
    for number, phase in enumerate(unit.schedule.phases):
        doc = f"For a few whole matrices at a time, in phase {number}."
        small.append(_kernel(f"{unit.name}_small", phase.scalars))
        small.append(Kernel(f"{unit.name}_small_matrices_{number}", doc, _in_one_program(phase)))
    turned = [_kernel(f"{unit.name}_transposed", transposed(loop)) for loop in unit.schedule.loops if small]
    kinds = {"general": general, "small": small, "transposed": turned}
    return [
        Pipeline(name, unit, (kernels[0], *(each for each in kernels[1:] if each.loop.runs_when)))
        for name, kernels in kinds.items()
        if kernels
    ]


def _kernel(prefix: str, loop: Loop) -> Kernel:
    doc = f"For each {loop.level}, in round {loop.round}."
    return Kernel(f"{prefix}_{loop.level}_{loop.round}", doc, loop, is_sweep=loop.level is Level.ELEMENT)


def _in_one_program(phase: Phase) -> Loop:
    """A phase's loops as one. Its values stay in registers, so each is computed once and none is kept."""
    defined: dict[Var, Statement] = {}
    stores: list[Store] = []
    for statement in (each for loop in phase.loops for each in loop.body):
        match statement:
            case Store():
                stores.append(statement)
            case Reduction(var, operator, operand, guard) if var.level is not Level.TENSOR:
                axis = -1 if operand.level.has_axis(-1) and not var.level.has_axis(-1) else -2
                defined[var] = Assign(var, Reduce(operator, operand, axis), guard)
            case Assign() | Fetch() | Reduction():
                defined.setdefault(statement.var, statement)
    body = sorted(defined.values(), key=lambda statement: not isinstance(statement, Fetch))
    return Loop(Level.ELEMENT, phase.scalars.round, (*body, *stores))
