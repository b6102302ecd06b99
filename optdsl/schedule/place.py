"""Builds loops from statements whose rounds are known."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from optdsl.ir import Assign, Guard, Level, Load, Reduce, Store, Type, Var, needed
from optdsl.schedule.loops import Fetch, Keep, Loop, Reduction, Statement
from optdsl.schedule.rounds import assign_rounds, is_reduction, working_level

_Place = tuple[int, Level]


def place(body: Sequence[Assign], stores: Sequence[Store], guards: dict[Var, Guard]) -> list[Loop]:
    """Puts each statement and store in a loop. What `body` reads and does not assign is fetched.

    Element values are computed in every sweep that needs them, and stored by the last one. Until then memory
    holds the old values, so no sweep reads a rounded or a half-updated one.
    """
    rounds = assign_rounds(body)
    ready = {statement.var: rounds[statement.var] + is_reduction(statement) for statement in body}
    elements = [statement for statement in body if statement.var.level is Level.ELEMENT]
    small_loads = [each for each in body if isinstance(each.value, Load) and each.var.level is not Level.ELEMENT]

    work: dict[_Place, list[Assign]] = defaultdict(list)
    for statement in body:
        if statement.var.level is not Level.ELEMENT and not isinstance(statement.value, Load):
            work[rounds[statement.var], working_level(statement)].append(statement)

    results: dict[_Place, list[Store]] = defaultdict(list)
    full_size = [store for store in stores if store.var.level is Level.ELEMENT]
    if full_size:
        last = max([at for at, level in work if level is Level.ELEMENT] + [ready[each.var] for each in full_size])
        results[last, Level.ELEMENT] = full_size
    for at, level in {*work, *results}:
        if level is Level.ELEMENT:
            outputs: list[Assign | Store] = [*work[at, level], *results[at, level]]
            work[at, level] += needed(elements, (var for output in outputs for var in output.reads))

    # A small state is loaded in the round that first reads it, and is stored no earlier.
    loaded_in: dict[str, int] = {}
    for load in small_loads:
        assert isinstance(load.value, Load)
        readers = [at for (at, _), statements in work.items() if any(load.var in each.reads for each in statements)]
        loaded_in[load.value.slot] = ready[load.var] = min(readers, default=0)
        work[ready[load.var], load.var.level].append(load)
    for store in stores:
        if store.var.level is not Level.ELEMENT:
            results[max(ready[store.var], loaded_in.get(store.slot, 0)), store.var.level].append(store)

    order = {statement.var: index for index, statement in enumerate(body)}
    places = sorted({*work, *results}, key=lambda where: (where[0], list(Level).index(where[1])))
    return [
        make_loop(level, at, sorted(work[at, level], key=lambda each: order[each.var]), results[at, level], guards)
        for at, level in places
    ]


def make_loop(
    level: Level, at: int, statements: Sequence[Assign], stores: Sequence[Store], guards: dict[Var, Guard]
) -> Loop:
    """A loop that fetches what its statements read and do not assign."""
    body: list[Statement] = [
        Reduction(each.var, each.value.name, each.value.operand, each.guard) if isinstance(each.value, Reduce) else each
        for each in statements
    ]
    body += stores
    assigned = {statement.var for statement in statements}
    outside = dict.fromkeys(var for statement in body for var in statement.reads if var not in assigned)
    fetches = [Fetch(var, guards.get(var, ())) for var in outside if not is_flag(var)]
    return Loop(level, at, (*fetches, *body))


def is_flag(var: Var) -> bool:
    return var.level is Level.GROUP and var.type is Type.BOOL


def keeping(loops: Iterable[Loop], readers: Iterable[Loop]) -> tuple[Loop, ...]:
    """Has each of `loops` keep those of its values that one of `readers` fetches."""
    wanted = {fetch.var for reader in readers for fetch in reader.fetches}

    def with_keeps(loop: Loop) -> Iterator[Statement]:
        for statement in loop.body:
            yield statement
            if isinstance(statement, Assign) and statement.var in wanted:
                yield Keep(statement.var, statement.guard)

    return tuple(replace(loop, body=tuple(with_keeps(loop))) for loop in loops)
