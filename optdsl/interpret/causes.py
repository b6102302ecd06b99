"""Follows each element that is not finite back to the operation that first made it so."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optdsl import ir
from optdsl.interpret.arithmetic import Array
from optdsl.interpret.machine import Machine
from optdsl.interpret.matrices import Value
from optdsl.ir.printer import format_expr


class CauseFinder(Machine):
    """A machine that keeps a *cause* for each element: the number of the operation or the input that spoilt it.

    It is 0 for a finite element, and for an infinity that the spec or an option asks for. The side of a choice that
    is not taken passes none on. `terms` are those of the totals, and `may_be_infinite` the states that start so.
    """

    def __init__(self, *arguments: Any, terms: Sequence[ir.Store], may_be_infinite: Collection[str]) -> None:
        super().__init__(*arguments)
        self._terms, self._may_be_infinite = terms, may_be_infinite
        self._causes: dict[ir.Var, Any] = {}  # A loop and a decomposition have a list, for their several results.
        self._origins: dict[Hashable, int] = {}
        self._rounds: dict[ir.Var, int] = {}  # Of the loops that are running, by their counters.
        self.foreign: set[int] = set()  # The causes that are totals, which another parameter has spoilt.
        self.examples: dict[int, str] = {}  # Each cause's operation on one element's numbers, as in sqrt(-0.1).

    def cause(self, expr: ir.Expr) -> Any:
        """An array that broadcasts to the shape of the value."""
        if isinstance(expr, ir.Var):
            return self._causes.get(expr, 0)
        if isinstance(expr, ir.Const) or expr.type is not ir.Type.REAL:
            return 0
        return self._cause_of(expr, self._typed(expr).data)

    def _execute(self, statement: ir.Assign) -> None:
        var, expr = statement.var, statement.value
        if isinstance(expr, ir.Loop):
            self._causes |= {each.var: self.cause(each.first) for each in expr.carried}
        super()._execute(statement)
        if isinstance(expr, ir.Loop):
            self._causes[var] = [self._causes[each.var] for each in expr.carried]
        else:
            self._causes[var] = self._cause_of(expr, self._values[var].data)

    def _round(self, loop: ir.Loop, count: int, values: list[Value]) -> list[Value]:
        self._rounds[loop.counter] = count
        values = super()._round(loop, count, values)
        self._end_round(loop)
        self._causes |= {each.var: self.cause(each.next) for each in loop.carried}
        del self._rounds[loop.counter]
        return values

    def _end_round(self, loop: ir.Loop) -> None:
        """Called while the values of a round are still at hand."""

    def _cause_of(self, expr: ir.Expr, data: Any) -> Any:
        if isinstance(data, list):
            return [self._cause_of(expr, each.data) for each in data]
        if expr.type is not ir.Type.REAL or not (is_bad := ~np.isfinite(data)).any():
            return 0
        match expr:
            case ir.Var():
                return self.cause(expr)
            case ir.Matrix("item", (results,), int(number)):
                return self.cause(results)[number]
            case ir.Select(test, then, otherwise) if test.level.is_scalar:
                return self._passed_on(then if self.value(test) else otherwise, expr)
            case ir.Select(test, then, otherwise):
                sides = self._passed_on(then, expr), self._passed_on(otherwise, expr)
                return np.where(self._operand(test, expr.level), *sides)
        inherited, infinity_given = self._inherited(expr)
        is_new = is_bad & (inherited == 0) & ~(np.isinf(data) & infinity_given)
        if isinstance(expr, ir.Op) and is_new.any():
            operands = (np.broadcast_to(self._operand(each, expr.level), is_new.shape) for each in expr.operands)
            numbers = tuple(ir.Const(float(f"{each[is_new][0]:.3g}")) for each in operands)
            self.examples[self._origin(expr)] = format_expr(replace(expr, operands=numbers))
        return np.where(is_new, self._origin(expr), np.where(is_bad, inherited, 0))

    def _passed_on(self, operand: ir.Expr, to: ir.Expr) -> Array:
        return self._aligned(np.asarray(self.cause(operand)), operand.level, to.level)

    def _inherited(self, expr: ir.Expr) -> tuple[Any, Any]:
        """The cause that the operands pass on to each element, and whether one of them is infinite there."""
        match expr:
            case ir.Const() | ir.OptionValue():
                return 0, True
            case ir.Load(slot) if state := self._states.get(slot):
                first = self.value(state.first) if self._has_values(state.first) else 0.0
                spoilt = np.max(self.cause(state.first))
                return spoilt * (slot not in self._slots), not spoilt and np.isinf(first).any()
            case ir.Shared(name):
                own = (x.var for x in self._terms if x.slot == name and x.var in self._values and self.holds(x.guard))
                cause = max((np.max(self.cause(var)) for var in own), default=0)
                if not cause and any(x.slot == name for x in self._terms):
                    self.foreign.add(self._origin(expr))
                return cause, name in self._may_be_infinite
        of_nan, of_infinity, infinity_given = np.asarray(0), np.asarray(0), np.asarray(False)
        for operand in ir.children(expr):
            value, cause = self._operand(operand, expr.level), self._passed_on(operand, expr)
            found = np.where(np.isnan(value), cause, 0), cause, np.isinf(value)
            if not isinstance(expr, ir.Op | ir.Broadcast):  # Any element of an operand may reach any of the result.
                found = tuple(np.max(each, initial=0) for each in found)
            of_nan, of_infinity = np.where(of_nan, of_nan, found[0]), np.where(of_infinity, of_infinity, found[1])
            infinity_given = infinity_given | (found[2] != 0)
        # A NaN always spreads, and an infinity beside it may have been harmless.
        return np.where(of_nan, of_nan, of_infinity), infinity_given

    def _origin(self, expr: ir.Expr) -> int:
        """The same for each evaluation of one operation. A loop's body holds copies of what the author wrote."""
        key = (expr, *self._rounds.values()) if self._rounds else id(expr)
        return self._origins.setdefault(key, len(self._origins) + 1)
