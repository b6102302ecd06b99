"""Turns guarded single assignments back into what a person writes: reused names, and `if` blocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from optdsl.backends.names import Namespace
from optdsl.ir import Assign, Broadcast, Expr, Guard, Level, Load, Matrix, Select, Test, Type, Var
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
    """Where each variable is read. A read of one of `copies` counts as a read of the variable that it stands for."""

    def __init__(self, statements: Sequence[Statement], copies: Mapping[Var, Var] | None = None) -> None:
        copies = copies or {}
        self._reads: dict[Var, list[tuple[int, Guard]]] = defaultdict(list)
        for index, statement in enumerate(statements):
            # A test is read whether or not it holds.
            tests = [(test.var, statement.guard[:depth]) for depth, test in enumerate(statement.guard)]
            for var, guard in (*tests, *((var, statement.guard) for var in statement.reads)):
                self._reads[copies.get(var, var)].append((index, guard))

    def is_read_after(self, var: Var, index: int, guard: Guard = ()) -> bool:
        """Whether a later statement may read `var` in a run in which `guard` holds."""
        return any(at > index and not exclusive(guard, when) for at, when in reversed(self._reads[var]))


def copied(statement: Statement) -> Var | None:
    """The variable whose value a statement passes on unchanged, if it does nothing else."""
    if not isinstance(statement, Assign):
        return None
    var = statement.var
    needs_no_spreading = var.level is Level.SHAPED or (var.level.is_scalar and var.type is Type.REAL)
    match statement.value:
        case Var() as source if source.level is var.level:
            return source
        case (Var() as source) | Broadcast(Var() as source) | Matrix("at_level", (Var() as source,)):
            return source if needs_no_spreading and source.level is not Level.NEURON else None
    return None


def is_idle(statement: Statement, names: Mapping[Var, str]) -> bool:
    """Whether a statement copies an identifier to itself."""
    if not isinstance(statement, Assign):
        return False
    source = statement.value if isinstance(statement.value, Var) else copied(statement)
    return source is not None and names.get(source) == names[statement.var]


def name_variables(
    statements: Sequence[Statement],
    namespace: Namespace,
    kind: Callable[[Var], Hashable] = lambda var: None,
    *,
    given: Mapping[Var, str] | None = None,
    overwritten: Mapping[int, Var] | None = None,
    carried: Mapping[Var, Var] | None = None,
) -> dict[Var, str]:
    """Chooses identifiers that make most copies idle. A printer must leave those out, and keep the rest in order.

    A plain copy has the identifier of its source. The versions of a name have one identifier, wherever the earlier ones
    are no longer read. A value that is made only to become another is made under that one's identifier.

    - Only variables of the same `kind` are assigned to one identifier.
    - `given` has the identifiers of variables that the statements only read.
    - `overwritten` has the variable that the statement at an index updates in place, and should share a name with.
    - `carried` maps each variable that a loop's round ends with to the one that the round began with.
    """
    names, carried = dict(given or {}), carried or {}
    values = _Values(statements, names, {*carried, *carried.values()})
    homes = _Homes(values, kind, overwritten or {}, carried)
    identifiers: dict[_Home, str] = {}
    for var, home in homes.of.items():
        names[var] = identifiers[home] = identifiers.get(home) or namespace.fresh(home.name)
    return names | {var: names[source] for var, source in values.copies.items()}


class _Values:
    """The variables that need an identifier of their own, which a plain copy doesn't, and when each is needed."""

    def __init__(self, statements: Sequence[Statement], given: Mapping[Var, str], in_loops: set[Var]) -> None:
        self.statements = statements
        self.copies: dict[Var, Var] = {}
        self.assigned: dict[Var, list[tuple[int, Guard]]] = defaultdict(list)
        self.wanted: dict[Var, str] = {}  # The name that suits each best.
        self.loaded: set[Var] = set()
        self.readers = Counter(var for statement in statements for var in set(statement.reads))
        writers = Counter(each.var for each in statements if isinstance(each, Assign))
        slots: set[str] = set()
        for index, statement in enumerate(statements):
            if not isinstance(statement, Assign | Fetch):
                continue
            var, source = statement.var, copied(statement)
            if source is not None and writers[var] == 1 and var not in in_loops:
                source = self.copies.get(source, source)
                if source in given or (source in self.assigned and self._stands_for(source, statement, slots)):
                    self.copies[var] = source
                    self.readers[source] += self.readers[var] - 1
                    continue
            self.assigned[var].append((index, statement.guard))
            self.wanted[var] = var.name
            if isinstance(statement, Fetch) or isinstance(statement.value, Load):
                self.loaded.add(var)
                slots |= set() if _is_scratch(var.name) else {var.name}
        self.liveness = Liveness(statements, self.copies)

    def _stands_for(self, source: Var, copy: Assign | Fetch, slots: set[str]) -> bool:
        """Whether `source` can serve for its copy. It takes the copy's name if it was made only to be copied."""
        if self.readers[source] == 1 and self.wanted[source] not in slots and self.is_made_under(source, copy.guard):
            self.wanted[source] = copy.var.name
        # A copy stays if only its name says what a scratch slot holds.
        return _is_scratch(copy.var.name) or not _is_scratch(self.wanted[source])

    def is_made_under(self, var: Var, guard: Guard) -> bool:
        return all(set(guard) <= set(when) for _, when in self.assigned[var])

    def overwrites(self, var: Var, other: Var) -> bool:
        """Whether, with one identifier for both, an assignment to `var` could destroy a value that is still needed."""
        return any(
            any(at < index and not exclusive(guard, held) for at, held in self.assigned[other])
            and self.liveness.is_read_after(other, index, guard)
            for index, guard in self.assigned[var]
        )

    def clash(self, first: Var, second: Var) -> bool:
        return self.overwrites(first, second) or self.overwrites(second, first)


def _is_scratch(name: str) -> bool:
    return name.startswith("<")


@dataclass(eq=False)
class _Home:
    """An identifier that has no spelling yet, and the variables that take turns in it."""

    name: str
    kind: Hashable
    members: set[Var] = field(default_factory=set)


class _Homes:
    """Gives each value a home among those of its name, and then moves values to the homes that they are passed to."""

    def __init__(
        self,
        values: _Values,
        kind: Callable[[Var], Hashable],
        overwritten: Mapping[int, Var],
        carried: Mapping[Var, Var],
    ) -> None:
        self._values = values
        self.of: dict[Var, _Home] = {}
        # The pairs of values that are better off in one home, in both directions.
        self._links: dict[Var, list[Var]] = defaultdict(list)
        passes: list[tuple[Var, Assign, bool]] = []
        for index, statement in enumerate(values.statements):
            source = overwritten.get(index) or copied(statement)
            source = source and values.copies.get(source, source)
            if (
                source
                and source in values.assigned
                and isinstance(statement, Assign)
                and statement.var in values.assigned
            ):
                self._link(source, statement.var)
                passes.append((source, statement, index in overwritten))
        for last, first in carried.items():
            self._link(last, first)
        self._settle(kind, carried)
        for source, statement, is_used_up in reversed(passes):
            if is_used_up or values.readers[source] == 1 or values.wanted[source] == values.wanted[statement.var]:
                self._move(source, self.of[statement.var], statement.guard)

    def _link(self, first: Var, second: Var) -> None:
        self._links[first].append(second)
        self._links[second].append(first)

    def _settle(self, kind: Callable[[Var], Hashable], carried: Mapping[Var, Var]) -> None:
        values = self._values
        holders: dict[Hashable, dict[_Home, list[Var]]] = defaultdict(dict)
        for var, places in values.assigned.items():
            key = values.wanted[carried.get(var, var)], kind(var)
            options = holders[key]
            for held in options.values():
                held[:] = [holder for holder in held if values.liveness.is_read_after(holder, places[0][0])]
            if var in carried:
                home = self.of[carried[var]]
            else:
                linked = {self.of.get(other) for other in self._links[var]}
                ranked = sorted(options, key=lambda home: home not in linked)
                free = (home for home in ranked if not any(values.clash(var, holder) for holder in options[home]))
                home = next(free, None) or _Home(*key)
            self.of[var] = home
            home.members.add(var)
            if home in options or len(options) < _REUSED_NAMES:
                options.setdefault(home, []).append(var)

    def _move(self, source: Var, to: _Home, guard: Guard) -> None:
        """Moves `source` with all that it is linked to in its home, so that no idle copy comes back to life."""
        values, home = self._values, self.of[source]
        if home is to or home.kind != to.kind:
            return
        moving, pending = {source}, [source]
        while pending:
            var = pending.pop()
            if var in values.loaded or not values.is_made_under(var, guard):
                return
            pending += (found := {other for other in self._links[var] if self.of[other] is home} - moving)
            moving |= found
        if not any(values.clash(var, member) for var in moving for member in to.members):
            home.members -= moving
            to.members |= moving
            self.of |= dict.fromkeys(moving, to)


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


def inline_tests(statements: Sequence[Statement]) -> dict[Var, Expr]:
    """The unnamed conditions that only the `if` right after them reads, with their values. They need no variable."""
    readers = Counter(var for statement in statements for var in statement.reads)
    writers = Counter(each.var for each in statements if isinstance(each, Assign))
    found = {}
    for index, statement in enumerate(statements):
        if isinstance(statement, Assign) and statement.var.name == "condition" and not statement.comment:
            var, around = statement.var, statement.guard
            sides = {(*around, Test(var, holds)) for holds in (True, False)}
            after = statements[index + 1 : index + 1 + readers[var]]
            inside = sum(each.guard[: len(around) + 1] in sides for each in after)
            if inside == readers[var] > 0 and writers[var] == 1 and not copied(statement):
                found[var] = statement.value
    return found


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
