"""What a variant costs under given options: the state that it keeps, and the memory that its sweeps touch."""

from dataclasses import dataclass

from optdsl import interpret
from optdsl.backends.unit import Unit
from optdsl.ir import Formula, Guard, Level, OptionValue, Program, State, Var, needed, walk
from optdsl.schedule import Loop, Reduction
from optdsl.tools.trials import Options

# Of a parameter or its gradient, and by default of full-size state, which is float32 beside float16.
SIZES = {"float32": (4, 4), "bfloat16": (2, 2), "float16": (2, 4), "float64": (8, 8)}


@dataclass(frozen=True)
class Sweep:
    reads: list[str]
    writes: list[str]
    reductions: list[Reduction]
    bytes_per_element: int


@dataclass(frozen=True)
class Costs:
    program: Program
    unit: Unit
    options: Options
    dtype: str

    @property
    def states(self) -> list[State]:
        """Those of the spec's own states that exist."""
        declared = {state.name for state in self.unit.checked.states}
        return [state for state in self.unit.variant.states if state.name in declared and self.holds(state.guard)]

    @property
    def sweeps(self) -> list[Sweep]:
        """Those that run."""
        loops = (loop for part in self.unit.parts for loop in part.schedule.sweeps)
        return [self._sweep(loop) for loop in loops if any(map(self.holds, loop.runs_when))]

    @property
    def routines(self) -> list[str]:
        """The matrix routines that run between the sweeps."""
        return [each.call.name for each, _ in self.unit.calls if self.holds(each.scratch.guard)]

    def size_of(self, slot: str) -> int:
        """The bytes in one value of a slot."""
        param, state = SIZES[self.dtype]
        if slot in ("param", "grad"):
            return param
        is_wide = any(state.name == slot and "wide" in state.words for state in self.unit.variant.states)
        if is_wide or any(slot == call.scratch.name for call, _ in self.unit.calls):
            return max(state, 4)
        return {Level.ELEMENT: state, Level.TENSOR: 8}.get(self.unit.slots[slot], max(state, 4))

    def holds(self, guard: Guard) -> bool:
        return all(self._flag(test.var) in (test.holds, None) for test in guard)

    @property
    def _in_training(self) -> Options:
        """The options, once every state exists."""
        return self.options | {field.name: True for field in self.program.given if field.kind == "bool"}

    def _flag(self, var: Var) -> bool | None:
        """None if it rests on the mode of a method, or on an option that is None. Both sides are then counted."""
        formula = Formula(needed(self.unit.whole.body, [var]), var)
        modes = {option.name for option in self.program.options if option.is_mode and self.program.method}
        if any(isinstance(x, OptionValue) and x.name in modes for each in formula.body for x in walk(each.value)):
            return None
        try:
            return bool(interpret.evaluate(self.program, formula, self._in_training, rank=self.unit.variant.ranks[0]))
        except ValueError:
            return None

    def _sweep(self, loop: Loop) -> Sweep:
        loaded = {slot for slot, guard in loop.loads.items() if self.holds(guard)}
        stored = {store.slot for store in loop.stores if self.holds(store.guard) and not store.only_if}
        full_size = [
            slot for slot, level in self.unit.slots.items() if level is Level.ELEMENT and slot not in self.unit.sources
        ]
        reads, writes = ([slot for slot in full_size if slot in slots] for slots in (loaded, stored))
        reductions = [reduction for reduction in loop.reductions if self.holds(reduction.guard)]
        return Sweep(reads, writes, reductions, sum(map(self.size_of, [*reads, *writes])))
