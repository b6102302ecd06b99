"""What a schedule is made of: loops over the values of one level, and the buffers between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from optdsl.ir import Assign, Expr, Guard, Level, Load, Store, Var, variables


def _tests(guard: Guard) -> list[Var]:
    return [test.var for test in guard]


@dataclass(frozen=True)
class Fetch:
    """Brings in a group value from the host, or from its buffer a value that another loop kept or reduced."""

    var: Var
    guard: Guard = ()

    @property
    def reads(self) -> list[Var]:
        return _tests(self.guard)


@dataclass(frozen=True)
class Keep:
    """Writes a value to its buffer, for a later loop. Element values are computed again instead."""

    var: Var
    guard: Guard = ()

    @property
    def reads(self) -> list[Var]:
        return [*_tests(self.guard), self.var]


@dataclass(frozen=True)
class Reduction:
    """Makes partial results for `var`, by `sum`, `amax` or `amin`. The same operator combines them.

    The level of `var`, beside the loop's, tells what is reduced. Loops of later rounds may fetch the total.
    """

    var: Var
    operator: str
    operand: Expr
    guard: Guard = ()

    @property
    def reads(self) -> list[Var]:
        return [*_tests(self.guard), *variables(self.operand)]


Statement = Assign | Fetch | Keep | Reduction | Store


@dataclass(frozen=True)
class Loop:
    """One pass over the values of a level, which are independent of each other.

    Its guards are all static. Bool group values are never fetched: they are the kernel's compile-time flags.
    The loops of one round need no reduction of that round, so shards exchange partial results between rounds.
    """

    level: Level
    round: int
    body: tuple[Statement, ...]

    @property
    def fetches(self) -> list[Fetch]:
        return [statement for statement in self.body if isinstance(statement, Fetch)]

    @property
    def keeps(self) -> list[Keep]:
        return [statement for statement in self.body if isinstance(statement, Keep)]

    @property
    def reductions(self) -> list[Reduction]:
        return [statement for statement in self.body if isinstance(statement, Reduction)]

    @property
    def stores(self) -> list[Store]:
        return [statement for statement in self.body if isinstance(statement, Store)]

    @property
    def loads(self) -> dict[str, Guard]:
        """The slots that it reads."""
        assigns = (statement for statement in self.body if isinstance(statement, Assign))
        return {each.value.slot: each.guard for each in assigns if isinstance(each.value, Load)}

    @property
    def runs_when(self) -> tuple[Guard, ...]:
        """The loop has an effect if any of these holds."""
        guards = [each.guard for each in self.body if isinstance(each, Keep | Reduction | Store)]
        return ((),) if () in guards else tuple(dict.fromkeys(guards))


@dataclass(frozen=True)
class Phase:
    """Work that needs nothing from any other matrix of the batch, after the scalars that it needs.

    A kernel runs all of `loops` on a few whole matrices at a time, so their buffers never leave it. Only
    reductions to the tensor level do.
    """

    scalars: Loop
    loops: tuple[Loop, ...]


@dataclass(frozen=True)
class Schedule:
    """The loops of one variant, in order. The first is at the tensor level, and also advances `step`.

    A rule with row or column values has a second form, `phases`, for a batch of small matrices, where their
    buffers would be nearly as large as the tensor.
    """

    loops: tuple[Loop, ...]
    phases: tuple[Phase, ...] = ()

    @property
    def sweeps(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.level is Level.ELEMENT]

    def stages(self) -> Iterator[list[Loop]]:
        """The loops, cut after each sweep. Small work after the last sweep stays with it."""
        cuts = [index + 1 for index, loop in enumerate(self.loops) if loop.level is Level.ELEMENT][:-1]
        for start, end in zip([0, *cuts], [*cuts, len(self.loops)], strict=True):
            yield list(self.loops[start:end])
