"""Turns guarded single assignments back into what a person writes: reused names, and `if` blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from optdsl.backends.names import Namespace
from optdsl.ir import Assign, Guard, Select, Test, Var
from optdsl.schedule import Fetch, Statement

# Looking through more identifiers of one name would make the time grow faster than the spec.
_REUSED_NAMES = 6


@dataclass(frozen=True)
class If:
    test: Var
    then: list[Block]
    otherwise: list[Block]

    def arms(self) -> list[tuple[Test | None, list[Block]]]:
        """The `if`, each `elif` and the `else`, with their tests. The `else` has none, and an empty side has no arm."""
        if not self.then:
            return [(Test(self.test, False), self.otherwise)]
        first: tuple[Test | None, list[Block]] = (Test(self.test, True), self.then)
        match self.otherwise:
            case []:
                return [first]
            case [If() as inner]:
                return [first, *inner.arms()]
        return [first, (None, self.otherwise)]


Block = Statement | If


def branch(statements: Sequence[Statement], can_read: Callable[[Var], bool]) -> list[Statement]:
    """Keeps the tests that a back end can read, and turns each select on one into two guarded copies.

    Those two copies are the only statements that share a variable.
    """
    result: list[Statement] = []
    for statement in statements:
        guard = tuple(test for test in statement.guard if can_read(test.var))
        match statement:
            case Assign(value=Select(Var() as test, then, otherwise)) if can_read(test):
                for holds, side in ((True, then), (False, otherwise)):
                    if Test(test, not holds) not in guard:
                        when = tuple(dict.fromkeys((*guard, Test(test, holds))))
                        result.append(replace(statement, value=side, guard=when, comment=""))
            case _:
                result.append(replace(statement, guard=guard))
    return result


def exclusive(first: Guard, second: Guard) -> bool:
    return any(Test(test.var, not test.holds) in second for test in first)


class Liveness:
    """Where each variable is read."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._reads: dict[Var, list[tuple[int, Guard]]] = defaultdict(list)
        for index, statement in enumerate(statements):
            for var in statement.reads:
                self._reads[var].append((index, statement.guard))

    def is_read_after(self, var: Var, index: int, guard: Guard = ()) -> bool:
        """Whether a later statement may read `var` in a run in which `guard` holds."""
        return any(at > index and not exclusive(guard, when) for at, when in reversed(self._reads[var]))


def name_variables(
    statements: Sequence[Statement],
    namespace: Namespace,
    kind: Callable[[Var], Hashable] = lambda var: None,
) -> dict[Var, str]:
    """Gives the versions of a name one identifier, wherever the earlier ones are no longer read.

    Only variables of the same `kind` share one.
    """
    liveness = Liveness(statements)
    assigned: dict[Var, list[tuple[int, Guard]]] = defaultdict(list)
    for index, statement in enumerate(statements):
        if isinstance(statement, Assign | Fetch):
            assigned[statement.var].append((index, statement.guard))

    def overwrites(var: Var, holder: Var) -> bool:
        return any(
            liveness.is_read_after(holder, index, guard)
            and not all(exclusive(guard, held) for _, held in assigned[holder])
            for index, guard in assigned[var]
        )

    names: dict[Var, str] = {}
    holders: dict[Hashable, dict[str, list[Var]]] = defaultdict(dict)
    for var, places in assigned.items():
        options = holders[var.name, kind(var)]
        for held in options.values():
            held[:] = [holder for holder in held if liveness.is_read_after(holder, places[0][0])]
        free = (name for name, held in options.items() if not any(overwrites(var, holder) for holder in held))
        names[var] = next(free, None) or namespace.fresh(var.name)
        if names[var] in options or len(options) < _REUSED_NAMES:
            options.setdefault(names[var], []).append(var)
    return names


def is_idle(statement: Statement, names: dict[Var, str]) -> bool:
    """Whether a statement copies an identifier to itself."""
    return (
        isinstance(statement, Assign)
        and isinstance(statement.value, Var)
        and names.get(statement.value) == names[statement.var]
    )


def nest(statements: Sequence[Statement], depth: int = 0) -> list[Block]:
    """Gathers each run of statements whose guards test the same variable into one `if`."""
    blocks: list[Block] = []
    for test, run in groupby(statements, lambda each: each.guard[depth].var if depth < len(each.guard) else None):
        members = list(run)
        if test is None:
            blocks += members
        else:
            sides = ([each for each in members if each.guard[depth].holds is holds] for holds in (True, False))
            blocks.append(If(test, *(nest(side, depth + 1) for side in sides)))
    return blocks


def python_lines(
    blocks: Sequence[Block], spell_test: Callable[[Var], str], spell: Callable[[Statement], list[str]]
) -> Iterator[str]:
    """The lines of `blocks` in Python's syntax, which is Triton's too."""
    lines: dict[int, list[str]] = {}

    def without_silent(blocks: Sequence[Block]) -> Iterator[Block]:
        for block in blocks:
            if isinstance(block, If):
                then, otherwise = list(without_silent(block.then)), list(without_silent(block.otherwise))
                if then or otherwise:
                    yield If(block.test, then, otherwise)
            elif lines.setdefault(id(block), spell(block)):
                yield block

    def printed(blocks: Sequence[Block]) -> Iterator[str]:
        for block in blocks:
            if not isinstance(block, If):
                yield from lines[id(block)]
                continue
            for number, (test, body) in enumerate(block.arms()):
                keyword = "elif" if number else "if"
                yield f"{keyword} {'' if test.holds else 'not '}{spell_test(test.var)}:" if test else "else:"
                yield from indented(list(printed(body)))

    return printed(list(without_silent(blocks)))


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]
