"""Runs the statements of one block for one parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np

from optdsl import ir
from optdsl.interpret import routines
from optdsl.interpret.arithmetic import OPERATORS, REDUCTIONS, Array
from optdsl.interpret.indexed import indexed

Shape = tuple[int, ...]


def settings_of(program: ir.Program, options: Mapping[str, Any]) -> dict[str, Any]:
    # The gradient is negated on the way in, so IR that has been through the passes must not do it again.
    settings: dict[str, Any] = {"maximize": False}
    for option in program.options:
        value: Any = options.get(option.name, option.default)
        names = (field.name for field in option.fields)
        settings.update(zip(names, value if option.is_tuple else (value,), strict=True))
    settings |= {field.name: options[field.name] for field in program.given if field.name in options}
    for state in program.shared:
        if state.name in options:
            settings[state.name] = options[state.name]
        else:
            settings[state.name] = Machine(settings, {}, {}, (), ()).result(state.first)
    return settings


def _shape_at(level: ir.Level, shape: Shape) -> Shape:
    """The shape of a value, with its reduced axes kept."""
    if level.is_scalar:
        return ()
    axes = range(-len(shape), 0)
    return tuple(shape[axis] if axis < -2 or level.has_axis(axis) else 1 for axis in axes)


class Machine:
    """Where a condition is one number, it skips the side not taken, which may have no meaning."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        givens: Mapping[str, float],
        slots: Mapping[str, Any],
        states: Sequence[ir.State],
        shape: Shape,
        exact: bool = False,
    ) -> None:
        *batch, rows, columns = (1, 1, *shape)
        sizes = {"numel": math.prod(shape), "batch": math.prod(batch), "rows": rows, "columns": columns}
        self._settings = settings
        self._givens = {**sizes, **givens}
        self._slots = slots
        self._states = {state.name: state for state in states}
        self._shape = shape
        self._exact = exact
        self._values: dict[ir.Var, Array] = {}

    def result(self, formula: ir.Formula) -> float | bool:
        with np.errstate(all="ignore"):
            self.run(formula.body)
            result = self.value(formula.result)
        return bool(result) if formula.result.type is ir.Type.BOOL else float(result)

    def run(self, body: Sequence[ir.Assign]) -> None:
        for statement in body:
            if self.holds(statement.guard):
                self._values[statement.var] = self.value(statement.value)

    def holds(self, guard: ir.Guard) -> bool:
        return all(self._values[test.var] == test.holds for test in guard if test.var.level.is_scalar)

    def value(self, expr: ir.Expr) -> Array:
        """An array of exactly the shape that the expression's level has."""
        return np.broadcast_to(self._compute(expr), _shape_at(expr.level, self._shape))

    def is_untouched(self, store: ir.Store, values: Mapping[ir.Var, ir.Expr]) -> bool:
        """Whether the conditions have left the slot with what it held."""
        value: ir.Expr = store.var
        while isinstance(value, ir.Var) or (isinstance(value, ir.Select) and value.test.level.is_scalar):
            value = (
                values[value]
                if isinstance(value, ir.Var)
                else value.then
                if self.value(value.test)
                else value.otherwise
            )
        return isinstance(value, ir.Load) and value.slot == store.slot

    def stored(self, slot: str, value: Array | None) -> Array:
        """A copy in the shape that a slot is stored in. With no value, the slot is left as it was."""
        state = self._states.get(slot)
        if value is None:
            value = self.value(ir.Load(slot, state.level if state else ir.Level.ELEMENT))
        return np.array(np.squeeze(value, _reduced_axis(state)) if state and state.squeezed else value)

    def _compute(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Const():
                return expr.value
            case ir.Var():
                return self._values[expr]
            case ir.OptionValue():
                return self._option(expr)
            case ir.OptionIs():
                setting = self._settings[expr.name]
                return setting is None if expr.value is None else setting == expr.value
            case ir.Given():
                return float(self._givens[expr.name] if expr.axis is None else self._shape[expr.axis])
            case ir.Load():
                return self._load(expr)
            case ir.Shared():
                return float(self._settings[expr.name])
            case ir.Indexed():
                return indexed(expr, self._shape, int(self._givens["stream"]), int(self._givens["step"]))
            case ir.IsNew():
                return expr.state not in self._slots
            case ir.Op("and" | "or", (left, right)) if left.level.is_scalar:
                decider = self.value(left)
                return decider if decider == (expr.name == "or") else self.value(right)
            case ir.Op():
                return OPERATORS[expr.name](*map(self.value, expr.operands))
            case ir.Select() if expr.test.level.is_scalar:
                return self.value(expr.then if self.value(expr.test) else expr.otherwise)
            case ir.Select():
                return np.where(self.value(expr.test), self.value(expr.then), self.value(expr.otherwise))
            case ir.Broadcast():
                return self.value(expr.operand)
            case ir.Reduce():
                return REDUCTIONS[expr.name](self.value(expr.operand), expr.axis)
            case ir.Call():
                return routines.apply(expr.routine, list(map(self.value, expr.operands)), self._exact)
        assert_never(expr)

    def _option(self, option: ir.OptionValue) -> float | bool:
        setting = self._settings[option.name]
        if setting is None:
            raise ValueError(f"the option '{option.name}' is None, but the update computes with it")
        return bool(setting) if option.type is ir.Type.BOOL else float(setting)

    def _load(self, load: ir.Load) -> Array:
        state = self._states.get(load.slot)
        if state and load.slot not in self._slots:
            return self.value(state.first)
        value = np.asarray(self._slots[load.slot], np.float64)
        kept = np.expand_dims(value, _reduced_axis(state)) if state and state.squeezed else value
        if kept.shape != _shape_at(load.level, self._shape):
            raise ValueError(f"the state '{load.slot}' has the shape {value.shape}, which does not fit")
        return kept


def _reduced_axis(state: ir.State) -> int:
    return -1 if state.level is ir.Level.ROW else -2
