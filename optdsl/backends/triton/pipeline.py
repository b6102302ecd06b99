"""Names the loops of a schedule as kernels, and the fields of the table through which they meet."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Generic, TypeVar

from optdsl.backends.names import PYTHON_WORDS, Namespace
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Level, Reduce, Store, Var
from optdsl.schedule import Fetch, Keep, Loop, Phase, Reduction, Statement, is_flag, transposed

# What has a field in an entry: a slot, a variable with a buffer, a reduction's partials, or an axis of the shape.
Field = str | Var | Reduction | int
Key = TypeVar("Key")


class Numbering(Generic[Key]):
    """A constant of the generated module that gives names to consecutive positions.

    Its own name is in camel case, so no variable or flag can hide it.
    """

    def __init__(self, title: str, wanted: Iterable[tuple[Key, str]]) -> None:
        self.name = title.title().replace("_", "")
        namespace = Namespace(PYTHON_WORDS | {"type", "value"})  # Every `tl.constexpr` has these two attributes.
        self.members = {key: namespace.fresh(name) for key, name in wanted}

    def __getitem__(self, key: Key) -> str:
        return f"{self.name}.{self.members[key]}"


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
    def fields(self) -> Numbering[Field]:
        """An entry's fields: the address of each slot, each buffer and each reduction's partials, and then sizes."""
        names: dict[Field, str] = {slot: slot for slot in self.unit.slots}
        for statement in (each for kernel in self.kernels for each in kernel.loop.body):
            if isinstance(statement, Keep | Reduction):
                names[statement.var] = statement.var.name
            if isinstance(statement, Reduction):
                names[statement] = f"{statement.var.name}_partials"
        for axis in self.unit.shape_axes:
            names[axis] = f"shape_{axis}".replace("-", "minus_")
        kind = "" if self.name == "general" else self.name
        return Numbering(f"{self.unit.name}_{kind}_fields", names.items())

    @cached_property
    def numbers(self) -> Numbering[Var]:
        """The values of a group. All the pipelines of a unit have the same."""
        return Numbering(f"{self.unit.name}_numbers", ((var, var.name) for var in self.unit.numbers))

    @property
    def addresses(self) -> int:
        return len(self.fields.members) - len(self.unit.shape_axes)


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
