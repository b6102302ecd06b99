"""Tracks which arrays may share memory, to tell when one can be overwritten."""

from collections import defaultdict
from collections.abc import Sequence

from optdsl.backends.flow import Liveness
from optdsl.ir import Assign, Var, variables
from optdsl.schedule import Statement

# The memory of a slot goes by the slot's name, and other memory by the variable that first held it.
Memory = str | Var


class Ownership:
    """Is told of each statement in order, and answers for the next."""

    def __init__(self, statements: Sequence[Statement], slots: dict[str, Var]) -> None:
        self._liveness = Liveness(statements)
        self._memory: dict[Var, set[Memory]] = defaultdict(set)
        self._holders: dict[Memory, set[Var]] = defaultdict(set)
        for slot, var in slots.items():
            self._hold(var, {slot})

    def _hold(self, var: Var, memory: set[Memory]) -> None:
        self._memory[var] |= memory
        for each in memory:
            self._holders[each].add(var)

    def record(self, var: Var, shares_with: Var | None) -> None:
        self._hold(var, {var} if shares_with is None else set(self._memory[shares_with]))

    def slots_under(self, var: Var) -> set[str]:
        """The slots whose memory may hold `var`."""
        return {each for each in self._memory[var] if isinstance(each, str)}

    def may_overwrite(self, index: int, statement: Assign, var: Var, is_last: bool) -> bool:
        """Whether the statement at `index` may write over `var`, in its last call or in an earlier one.

        A slot's memory is only for that slot's new value, and the gradient's is never written.
        """
        slots = self.slots_under(var)
        if "grad" in slots or slots - {statement.var.name}:
            return False
        for holders in map(self._holders.__getitem__, self._memory[var]):
            holders -= {each for each in holders if not self._liveness.is_read_after(each, index - 1)}
        aliases = set().union(*(self._holders[each] for each in self._memory[var]))
        if not is_last and sum(read in aliases for read in variables(statement.value)) > 1:
            return False
        return not any(self._liveness.is_read_after(alias, index, statement.guard) for alias in aliases)
