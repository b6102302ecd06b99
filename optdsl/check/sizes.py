"""Sizes: values that the host can compute from a parameter's shape and from options that are never tensors.

Two sizes count as equal if they are in each of many seeded cases. These have distinct values, ties, ones, and the
neighbours of the spec's own numbers. So a comparison, unless it is contrived, holds in some cases and fails in others.
"""

import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any

from optdsl.check.values import COMPARISONS
from optdsl.diagnostics import limits
from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Field,
    Given,
    Op,
    OptionIs,
    OptionValue,
    Select,
    Var,
    children,
    map_children,
    op,
)

ROWS, COLUMNS, ONE = Given("shape", -2, is_static=True), Given("shape", -1, is_static=True), Const(1.0)

_COUNT = 1024
# Some of the cases, with a bit for each.
Cases = int
EVERY_CASE: Cases = (1 << _COUNT) - 1

_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict(COMPARISONS.values()),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "min": min,
    "max": max,
    "real": float,
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "div": lambda a, b: a / b if b else math.nan,
    "floor": lambda x: x // 1,
}


class _NotStatic(Exception):
    pass


def as_static(
    expr: Expr,
    fields: Mapping[str, Field],
    statements: Mapping[Var, Assign],
    from_end: Callable[[int], int],
    counters: Container[Var] = (),
) -> Expr | None:
    """The same value as a tree of the group level with no variables but `counters`, if there is one of a modest size.

    `from_end` gives an axis as -1 or -2 if it is one of those, so that each size has one spelling.
    """
    budget = iter(range(limits.SIZE_NODES))

    def expanded(node: Expr) -> Expr:
        if next(budget, None) is None or not node.level.is_scalar:
            raise _NotStatic
        match node:
            case Var() if node in counters:
                return node
            case Var() if node in statements:
                return expanded(statements[node].value)
            case Given("own_shape"):
                return node
            case Given(axis=axis) if node.is_size:
                return replace(node, axis=axis if axis is None else from_end(axis), is_static=True)
            case OptionValue(name) if not fields[name].may_hold_tensors:
                return node
            case Const() | OptionIs() | Given("ndim") | Select():
                return map_children(node, expanded)
            case Op(name) if name in _OPERATORS:
                return map_children(node, expanded)
        raise _NotStatic

    try:
        return expanded(expr)
    except _NotStatic:
        return None


class Sizes:
    """Evaluates static trees in every case."""

    def __init__(self, fields: Mapping[str, Field], numbers: Iterable[int]) -> None:
        self._fields, self._numbers = fields, numbers
        self._values: dict[Expr, list[Any]] = {}
        self._cases: dict[Expr, Cases] = {}
        self._equal: dict[tuple[Expr, Expr], Cases] = {}
        self._simplest: dict[Expr, Expr] = {}

    def where(self, test: Expr) -> Cases:
        if test not in self._cases:
            self._cases[test] = sum(bool(holds) << at for at, holds in enumerate(self.values(test)))
        return self._cases[test]

    def equal(self, first: Expr, second: Expr) -> Cases:
        if (cases := self._equal.get((first, second))) is None:
            cases = self._equal[first, second] = EVERY_CASE if first == second else self.where(op("eq", first, second))
        return cases

    def simplest(self, size: Expr) -> Expr:
        if (found := self._simplest.get(size)) is None:
            plain = (ROWS, COLUMNS, ONE, op("min", ROWS, COLUMNS), op("max", ROWS, COLUMNS), *children(size)[-2:])
            found = self._simplest[size] = next((x for x in plain if self.equal(x, size) == EVERY_CASE), size)
        return found

    def values(self, size: Expr) -> list[Any]:
        if size not in self._values:
            self._values[size] = self._evaluated(size, list(map(self.values, children(size))))
        return self._values[size]

    def _evaluated(self, size: Expr, operands: list[list[Any]]) -> list[Any]:
        match size:
            case Const(value):
                return [value] * _COUNT
            case Select():
                return [then if test else otherwise for test, then, otherwise in zip(*operands, strict=True)]
            case Op(name):
                return list(map(_OPERATORS[name], *operands))
            case OptionIs(name, value):
                field = self._fields[name]
                settings = [*field.choices, *[...] * (field.kind != "choice"), *[None] * field.optional]
                return [each == value for each in Random(name).choices(settings, k=_COUNT)]
            case OptionValue(name) if self._fields[name].kind == "bool":
                return Random(f"{name} value").choices([False, True], k=_COUNT)
        random = Random(repr(size))
        return [float(random.choice(pool) if pool else _any_size(random)) for pool in self._pools]

    @cached_property
    def _pools(self) -> list[list[int]]:
        """What each case draws from. The first half have none, and so tell all sizes apart."""
        random, near = Random(0), sorted({max(1, each + step) for each in (1, *self._numbers) for step in (-1, 0, 1)})
        pools = [[random.choice([1, _any_size(random)]), *random.choices(near, k=2)] for _ in range(_COUNT // 2)]
        return [*([] for _ in pools), *pools]


def _any_size(random: Random) -> int:
    return round(2 ** random.uniform(1, 24))
