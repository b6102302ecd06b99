"""Measures how far conditions are from holding, from options, sizes and the step alone. No array is made."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optdsl import ir
from optdsl.common.views import Seen, size_of
from optdsl.interpret.arithmetic import OPERATORS
from optdsl.ir.conditions import Claim

Definitions = Mapping[ir.Var, ir.Expr]

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def definitions_in(body: Sequence[ir.Assign]) -> list[Definitions]:
    """What each variable stands for. If there are loops: in their first rounds, and in their last."""
    plain = {each.var: each.value for each in ir.with_loops(body)}
    loops = [each for each in plain.values() if isinstance(each, ir.Loop)]
    first: dict[ir.Var, ir.Expr] = {each.counter: each.start for each in loops}
    last: dict[ir.Var, ir.Expr] = {each.counter: ir.op("sub", each.stop, ir.Const(1.0)) for each in loops}
    return [plain | first, plain | last] if loops else [plain]


class Clues:
    """What some conditions have read, and the numbers in them, which are the values worth trying."""

    def __init__(self) -> None:
        self.fields: set[str] = set()
        self.numbers: set[float] = set()
        self.reads_sizes = self.reads_step = False
        # The formulas of the views that matter to them, and whether the shape doesn't fit the last of those.
        self.formulas: list[ir.Expr] = []
        self.is_misfit = False


class _Unknown(Exception):
    """Only running the rule can tell this value."""


class Gauge:
    """A gap is 0 if a condition holds, or if it rests on what only a run can tell. It shrinks as a comparison nears."""

    def __init__(
        self, settings: Mapping[str, Any], seen: Seen, step: int, definitions: Definitions, clues: Clues
    ) -> None:
        self._settings, self._seen, self._step = settings, seen, step
        self._definitions, self._clues = definitions, clues
        self._values: dict[ir.Var, Any] = {}
        self._gaps: dict[tuple[ir.Var, bool], float] = {}

    def gap(self, claims: Iterable[Claim]) -> float:
        return sum(self._gap(test, holds) for test, holds in claims)

    def _gap(self, test: ir.Expr, holds: bool) -> float:
        match test:
            case ir.Var() if test in self._definitions:
                if (test, holds) not in self._gaps:
                    self._gaps[test, holds] = self._gap(self._definitions[test], holds)
                return self._gaps[test, holds]
            case ir.Op("not", (operand,)):
                return self._gap(operand, not holds)
            case ir.Op("and" | "or" as word, operands):
                gaps = [self._gap(each, holds) for each in operands]
                return sum(gaps) if holds == (word == "and") else min(gaps)
            case ir.Select(choice, then, otherwise):
                return min(self.gap([(choice, side), (x, holds)]) for side, x in ((True, then), (False, otherwise)))
        try:
            if not (isinstance(test, ir.Op) and test.name in COMPARISONS):
                return float(self._value(test) != holds)
            a, b = map(self._value, test.operands)
        except _Unknown:
            return 0.0
        self._clues.numbers |= {float(a), float(b)}
        if OPERATORS[test.name](a, b) == holds:
            return 0.0
        return float(0.5 + 0.5 * abs(a - b) / (abs(a) + abs(b) + 1)) if np.isfinite(a - b) else 1.0

    def _value(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Const(value):
                self._clues.numbers.add(float(value))
                return np.asarray(value)[()]
            case ir.Var() if expr in self._definitions:
                if expr not in self._values:
                    self._values[expr] = self._value(self._definitions[expr])
                return self._values[expr]
            case ir.Op(name, operands) if name != "entry":
                return OPERATORS[name](*map(self._value, operands))
            case ir.Select(test, then, otherwise):
                return self._value(then if self._value(test) else otherwise)
            case ir.OptionIs(name, value) if name in self._settings:
                self._clues.fields.add(name)
                return np.bool_(self._settings[name] == value)
            case ir.OptionValue(name) if name in self._settings:
                self._clues.fields.add(name)
                self._clues.numbers.add(number := np.nan if self._settings[name] is None else self._settings[name])
                return np.bool_(number) if expr.type is ir.Type.BOOL else np.float64(number)
            case ir.Given() if expr.is_size:
                self._clues.reads_sizes = True
                shape = self._seen.shapes[0 if expr.is_before_views else -1]
                return np.float64(size_of(shape, expr.name if expr.axis is None else expr.axis))
            case ir.Given("ndim"):
                return np.float64(len(self._seen.shape))
            case ir.Given("step") | ir.IsNew():
                self._clues.reads_step = True
                return np.bool_(self._step == 1) if isinstance(expr, ir.IsNew) else np.float64(self._step)
        raise _Unknown
