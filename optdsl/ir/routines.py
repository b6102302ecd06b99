"""Matrix routines: the functions that multiply matrices or loop, and so are not inlined.

A routine maps one matrix, and some group values, to a matrix of the same shape. Unlike the update it keeps its
blocks, and its names may be assigned again. No kernel looks inside one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from optdsl.diagnostics.source import Span


class Sort(Enum):
    MATRIX = "a matrix"  # Or a row, a column or a total of one. These broadcast.
    NUMBER = "a number"
    TRUTH = "a condition"


@dataclass(frozen=True)
class Number:
    value: float
    sort = Sort.NUMBER


@dataclass(frozen=True)
class Local:
    name: str
    sort: Sort
    span: Span = field(compare=False, repr=False)


@dataclass(frozen=True)
class Size:
    """The length of axis -1 or -2."""

    operand: Term
    axis: int
    sort = Sort.NUMBER


@dataclass(frozen=True)
class Total:
    """A reduction along one axis of a matrix, or along both. They are kept, with size 1."""

    name: str
    operand: Term
    axis: int | None
    sort = Sort.MATRIX


@dataclass(frozen=True)
class Apply:
    """One of `OPERATORS`, or one of these:

    - `select(test, then, otherwise)`, whose test the host can read;
    - `transpose(x)`, `matmul(x, y)` and `bfloat16(x)`;
    - `add_product(beta, base, alpha, x, y)`, which is `beta * base + alpha * (x @ y)`, rounded once.
    """

    name: str
    operands: tuple[Term, ...]
    sort: Sort
    span: Span = field(compare=False, repr=False)


Term = Number | Local | Size | Total | Apply


@dataclass(frozen=True)
class Let:
    name: str
    value: Term
    comment: str = ""


@dataclass(frozen=True)
class When:
    test: Term
    then: Steps
    otherwise: Steps
    span: Span = field(compare=False, repr=False)
    comment: str = ""


@dataclass(frozen=True)
class Repeat:
    count: Number | Local
    body: Steps
    span: Span = field(compare=False, repr=False)
    comment: str = ""


Step = Let | When | Repeat
Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Routine:
    """Its first parameter is the matrix. No other routine of a program has its name."""

    name: str
    parameters: tuple[Local, ...]
    body: Steps
    result: Term
    comment: str = ""

    @property
    def counts(self) -> set[str]:
        """The parameters that say how often a loop runs."""
        loops = (step for step in steps_in(self.body) if isinstance(step, Repeat))
        return {loop.count.name for loop in loops if isinstance(loop.count, Local)}


def steps_in(steps: Steps) -> Iterator[Step]:
    """Every step, those of inner blocks too, in the order written."""
    for step in steps:
        yield step
        if not isinstance(step, Let):
            yield from steps_in(step.body if isinstance(step, Repeat) else step.then + step.otherwise)
