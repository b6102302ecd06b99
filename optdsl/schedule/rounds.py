"""Decides in which round each value is computed. A new round starts where a value needs a finished reduction."""

from collections.abc import Callable, Sequence

from optdsl.ir import Assign, Level, Load, Reduce, Var, needed


def is_reduction(statement: Assign) -> bool:
    return isinstance(statement.value, Reduce)


def working_level(statement: Assign) -> Level:
    """The level of the loop that runs a statement."""
    return statement.value.operand.level if isinstance(statement.value, Reduce) else statement.var.level


def earliest(
    body: Sequence[Assign], waits: Callable[[Assign], bool], delayed: dict[Var, int] | None = None
) -> dict[Var, int]:
    """The first round in which each statement can run. The readers of one that `waits` run a round later."""
    rounds: dict[Var, int] = {}
    ready: dict[Var, int] = {}
    for statement in body:
        inputs = [ready.get(var, 0) for var in statement.reads]
        rounds[statement.var] = max([(delayed or {}).get(statement.var, 0), *inputs])
        ready[statement.var] = rounds[statement.var] + waits(statement)
    return rounds


def assign_rounds(body: Sequence[Assign]) -> dict[Var, int]:
    """Runs everything as early as it can, except a reduction over elements that has time to spare.

    Such a reduction joins the sweep to which it adds the fewest reads, and the latest of those, which leaves what
    it read in the cache for the next sweep.
    """
    rounds = earliest(body, is_reduction)
    latest = _latest(body, rounds)
    reductions = [each for each in body if is_reduction(each) and working_level(each) is Level.ELEMENT]
    reads = {reduction.var: _slots_read(body, reduction) for reduction in reductions}
    sweeps: dict[int, set[str]] = {}
    for reduction in reductions:
        if rounds[reduction.var] == latest[reduction.var]:
            sweeps.setdefault(rounds[reduction.var], set()).update(reads[reduction.var])

    delayed: dict[Var, int] = {}
    for reduction in reductions:
        var = reduction.var
        costs = [(len(reads[var] - read), -at) for at, read in sweeps.items() if rounds[var] <= at <= latest[var]]
        delayed[var] = -min(costs)[1] if costs else rounds[var]
        sweeps.setdefault(delayed[var], set()).update(reads[var])
        if delayed[var] != rounds[var]:
            rounds = earliest(body, is_reduction, delayed)
    return rounds


def _latest(body: Sequence[Assign], rounds: dict[Var, int]) -> dict[Var, int]:
    """The last round in which each statement can run without adding a round."""
    last = max((rounds[each.var] + is_reduction(each) for each in body), default=0)
    due: dict[Var, int] = {}
    latest: dict[Var, int] = {}
    for statement in reversed(body):
        latest[statement.var] = due.get(statement.var, last) - is_reduction(statement)
        for var in statement.reads:
            due[var] = min(due.get(var, last), latest[statement.var])
    return latest


def _slots_read(body: Sequence[Assign], reduction: Assign) -> set[str]:
    elements = [statement for statement in body if statement.var.level is Level.ELEMENT]
    return {each.value.slot for each in needed(elements, reduction.reads) if isinstance(each.value, Load)}
