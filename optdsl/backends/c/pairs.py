"""Prints a loop that takes two elements a turn where every slot is bfloat16. See `Pair` in numbers.h."""

from __future__ import annotations

from functools import cached_property

from optdsl.backends import flow
from optdsl.backends.c.sweeps import SweepPrinter
from optdsl.backends.unit import Unit
from optdsl.ir import Level
from optdsl.schedule import Keep, Loop, Reduction


def can_pair(unit: Unit, loop: Loop) -> bool:
    """Its only arrays are full-size slots, so an element past the end of a tile leaves no trace."""
    return (
        loop.level is Level.ELEMENT
        and all(level is Level.ELEMENT or level.is_scalar for level in unit.slots.values())
        and all(fetch.var.level.is_scalar for fetch in loop.fetches)
        and not any(isinstance(statement, Keep | Reduction) for statement in loop.body)
    )


class PairPrinter(SweepPrinter):
    @cached_property
    def _firsts(self) -> list[str]:
        """The variables in which a stored value waits for its neighbour."""
        return []

    def _over_tile(self, body: list[str]) -> list[str]:
        turn = [
            *(f"uint32_t {first} = 0;" for first in self._firsts),
            "#pragma GCC unroll 2",
            "for (int half = 0; half <= PAIRED; half++) {",
            *flow.indented([*["const int i = (turn << PAIRED) + half;"] * self._reads_index, *body]),
            "}",
        ]
        turns = "for (int turn = 0; turn < (tile.size + PAIRED) >> PAIRED; turn++) {"
        return [
            "#pragma omp simd" + " linear(keyed : GOLDEN << PAIRED)" * self._rounds,
            turns,
            *flow.indented(turn),
            "}",
        ]

    def _load(self, stored: str, pointer: str) -> str:
        return f"LOAD_HALF({stored}, {pointer})"

    def _store(self, stored: str, pointer: str, value: str, noise: str) -> str:
        self._firsts.append(self.namespace.fresh(f"first_{value}"))
        return f"STORE_HALF({stored}, {pointer}, {self._firsts[-1]}, {value}, {noise});"
