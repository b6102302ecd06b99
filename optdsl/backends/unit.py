"""One variant with all that the printers share: its schedule, and its interface to the runtime."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from optdsl.backends.names import PYTHON_WORDS, Namespace
from optdsl.ir import Expr, Given, Guard, Indexed, Level, Load, Reduce, Var, Variant, static_part, walk
from optdsl.passes.split import MatrixStage
from optdsl.schedule import Schedule, is_flag
from optdsl.schedule.exchange import Round, rounds_of


@dataclass(frozen=True)
class Unit:
    checked: Variant  # As the checker left it.
    variant: Variant  # After the passes, and split at any matrix stage.
    schedule: Schedule
    # A variant that has a matrix stage is printed in two parts, which share the group values of the `whole`.
    whole: Variant
    stage: MatrixStage | None = None
    before: Unit | None = None  # The last part stands for the variant, and has the other.
    advances: bool = True  # Whether it is the last part of the update, which counts the step.
    frame: str | None = None  # Whose rows it works on, if not the parameter's: see the runtime's `Part`.
    in_rows: bool = False  # Whether a kernel may be given only the rows of a sparse gradient.
    viewed: Unit | None = None  # The same update, with the work on the rows and columns of views in its parts.

    @property
    def parts(self) -> list[Unit]:
        return [self.before, self] if self.before else [self]

    @property
    def name(self) -> str:
        return self.variant.name

    @cached_property
    def group_values(self) -> dict[Var, str]:
        """What the host computes for the back ends, with its field in the variant's tuple. Flags come first."""
        finer = [statement for statement in self.whole.body if statement.var.level is not Level.GROUP]
        reads = [var for each in finer for var in each.reads]
        reads += [var for store in self.whole.stores for var in store.reads]
        if stage := self.stage:
            guards = [stage.guard, *(each.guard for each in stage.inputs)]
            reads += [*(test.var for guard in guards for test in guard), *stage.flags]
        ordered = sorted(
            dict.fromkeys(var for var in reads if var.level is Level.GROUP), key=lambda var: not is_flag(var)
        )
        namespace = Namespace({*PYTHON_WORDS, "count", "index"})
        # A shared value comes from the host as `<name version>`.
        return {var: namespace.fresh(re.sub(r" \d+>$", ">", var.name)) for var in ordered}

    @cached_property
    def flags(self) -> list[Var]:
        """The truth values that specialise a kernel."""
        return [var for var in self.group_values if is_flag(var)]

    @cached_property
    def numbers(self) -> list[Var]:
        """The values that a kernel is given at every step, as an array of float64 in this order."""
        return [var for var in self.group_values if not is_flag(var)]

    @cached_property
    def slots(self) -> dict[str, Level]:
        """The tensors of one parameter, in the order in which every back end takes them."""
        states = {state.name: state.level for state in self.variant.states}
        return {"param": Level.ELEMENT, "grad": Level.ELEMENT, **states}

    @cached_property
    def rounds(self) -> list[Round]:
        return rounds_of(self.schedule)

    @cached_property
    def kept_names(self) -> dict[Var, str]:
        """A distinct name for each value that one round of the schedule leaves for a later one."""
        namespace, fetched = Namespace(()), dict.fromkeys(fetch.var for each in self.rounds for fetch in each.fetches)
        return {var: namespace.fresh(var.name) for var in fetched}

    @cached_property
    def steps(self) -> set[Var]:
        return {each.var for each in self.variant.body if each.value == Given("step")}

    @cached_property
    def sides(self) -> dict[Var, str]:
        """The variables that hold the number of rows or of columns."""
        givens = {each.var: each.value.name for each in self.variant.body if isinstance(each.value, Given)}
        return {var: name for var, name in givens.items() if name in ("rows", "columns")}

    @cached_property
    def givens(self) -> set[Given]:
        nodes = (node for statement in self.variant.body for node in walk(statement.value))
        return {node for node in nodes if isinstance(node, Given) and not node.is_static}

    @property
    def shape_axes(self) -> list[int]:
        """The `i` of each `param.shape[i]` that the rule reads. A kernel's table holds them in this order."""
        return sorted(given.axis for given in self.givens if given.axis is not None)

    @cached_property
    def sources(self) -> dict[str, Indexed]:
        """The slots that are computed from the index, and not read from memory."""
        return {state.name: state.source for state in self.variant.states if state.source}

    @property
    def writes(self) -> list[str]:
        stored = {store.slot for loop in self.schedule.loops for store in loop.stores}
        return [slot for slot in self.slots if slot in stored]

    @cached_property
    def loaded(self) -> set[str]:
        return {statement.value.slot for statement in self.variant.body if isinstance(statement.value, Load)}

    @cached_property
    def has_axes(self) -> bool:
        """Whether the rule tells rows from columns."""
        levels = {*self.slots.values(), *(statement.var.level for statement in self.variant.body)}
        return not levels <= {Level.GROUP, Level.TENSOR, Level.ELEMENT}

    @cached_property
    def looks_beyond(self) -> list[Guard]:
        """The guard of each statement or state that makes an element's update depend on others, or on the shape."""

        def is_size(value: Expr) -> bool:
            return isinstance(value, Given) and value.is_size

        def looks(value: Expr) -> bool:
            return isinstance(value, Reduce) or (is_size(value) and value.level is Level.TENSOR)

        plain = (Level.GROUP, Level.TENSOR, Level.ELEMENT)
        found = [each for each in self.whole.body if looks(each.value) or each.var.level not in plain]
        guards = [each.guard for each in found] + [each.guard for each in self.whole.states if each.level not in plain]
        # Group values have lost their guards by now.
        sizes = [each for each in self.checked.body if self.reads_shape and any(map(is_size, walk(each.value)))]
        guards += [tuple(test for test in each.guard if test.var in self.group_values) for each in sizes]
        return [*map(static_part, guards), *([self.stage.guard] if self.stage else [])]

    @cached_property
    def reads_shape(self) -> bool:
        """Whether the host needs it."""
        nodes = (node for each in (*self.whole.body, *self.checked.body) for node in walk(each.value))
        return any(isinstance(x, Given) and x.is_static for x in nodes) or any(x.is_owned for x in self.whole.states)

    @property
    def is_elementwise(self) -> bool:
        return not self.looks_beyond
