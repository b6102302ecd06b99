"""A schedule as the shards of a tensor run it: round by round, exchanging the totals of reductions in between."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, groupby

from optdsl.ir import Assign, Level, Reduce, Store
from optdsl.schedule.loops import Fetch, Loop, Reduction, Schedule


@dataclass(frozen=True)
class Round:
    """The loops of one round, seen as one straight line of statements."""

    loops: Sequence[Loop]

    @property
    def reductions(self) -> list[Reduction]:
        return [reduction for loop in self.loops for reduction in loop.reductions]

    @property
    def stores(self) -> list[Store]:
        return [store for loop in self.loops for store in loop.stores]

    @cached_property
    def body(self) -> list[Assign]:
        """Each reduction covers the shard at hand."""
        statements = (statement for loop in self.loops for statement in loop.body)
        return [
            _as_assignment(each) if isinstance(each, Reduction) else each
            for each in statements
            if isinstance(each, Assign | Reduction)
        ]

    @cached_property
    def fetches(self) -> list[Fetch]:
        """What it takes from earlier rounds."""
        own = {statement.var for statement in self.body}
        fetches = dict.fromkeys(fetch for loop in self.loops for fetch in loop.fetches)
        return [fetch for fetch in fetches if fetch.var not in own and fetch.var.level is not Level.GROUP]


def rounds_of(schedule: Schedule) -> list[Round]:
    return [Round(tuple(loops)) for _, loops in groupby(schedule.loops, lambda loop: loop.round)]


def phases_by_round(schedule: Schedule) -> list[int]:
    """How many phases to run in place of each round, so that they pause for the same totals at the same time.

    They are all 0 if there are no phases, or if those make or need the totals in another order.
    """
    rounds = rounds_of(schedule)
    round_of = {
        reduction.var: at
        for at, each in enumerate(rounds)
        for reduction in each.reductions
        if reduction.var.level is Level.TENSOR
    }
    phase_of = {
        reduction.var: at
        for at, phase in enumerate(schedule.phases)
        for reduction in Round(phase.loops).reductions
        if reduction.var.level is Level.TENSOR
    }
    if list(phase_of) != list(round_of) or any(
        phase_of[first] < phase_of[second] and round_of[first] == round_of[second]
        for first, second in combinations(phase_of, 2)
    ):
        return [0] * len(rounds)
    ends = [max((phase_of[var] + 1 for var in phase_of if round_of[var] <= at), default=0) for at in range(len(rounds))]
    ends[-1] = len(schedule.phases)
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def reduced_axes(reduction: Reduction) -> tuple[str, ...]:
    """Which of the batch, the rows and the columns a reduction runs over."""
    gone = reduction.operand.level.value - reduction.var.level.value
    return tuple(axis for axis in ("batch", "rows", "columns") if axis in gone)


def _as_assignment(reduction: Reduction) -> Assign:
    axis = None if reduction.var.level is Level.TENSOR else -1 if "columns" in reduced_axes(reduction) else -2
    return Assign(reduction.var, Reduce(reduction.operator, reduction.operand, axis), reduction.guard)
