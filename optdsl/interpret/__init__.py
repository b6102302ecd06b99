"""The meaning of a spec: its IR, run in float64 with NumPy. Every back end is tested against this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import ArrayLike

from optdsl import ir
from optdsl.interpret import routines
from optdsl.interpret.arithmetic import OPERATORS, REDUCTIONS, Array

__all__ = ["Array", "Shape", "evaluate", "step"]

Shape = tuple[int, ...]


def step(
    program: ir.Program,
    param: ArrayLike,
    grad: ArrayLike,
    state: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    machine_eps: float = 2**-52,
    exact: bool = False,
) -> tuple[Array, dict[str, Any]]:
    """One update of one parameter. It returns the new parameter and state, and changes no argument.

    `state` is `{}` before the first update. `options` is like a parameter group, in which a missing key takes
    its default. Requirements are not checked, as they are not in a real step. With `exact`, a matrix routine
    that asks for bfloat16 stays in float64, which shows what the lower precision costs.
    """
    param, grad = np.array(param, np.float64), np.array(grad, np.float64)
    if grad.shape != param.shape:
        raise ValueError(f"the gradient has the shape {grad.shape}, but the parameter has {param.shape}")
    variant = program.variant_for(param.ndim)
    if variant is None:
        raise ValueError(f"{program.name} does not take a parameter of rank {param.ndim}")
    count = int(state.get("step", 0)) + 1
    slots = {**state, "param": param, "grad": -grad if options.get("maximize") else grad}
    givens = {"step": count, "machine_eps": machine_eps, "ndim": param.ndim}
    machine = _Machine(_settings(program, options), givens, slots, variant.states, param.shape, exact)
    with np.errstate(all="ignore"):
        machine.run(variant.body)
        stored = {
            store.slot: machine.stored(store.slot, machine.value(store.var) if param.size else None)
            for store in variant.stores
            if machine.holds(store.guard)
        }
    return stored.pop("param"), {**state, **stored, "step": count}


def evaluate(
    program: ir.Program,
    formula: ir.Formula,
    options: Mapping[str, Any],
    *,
    state: Mapping[str, Any] | None = None,
    rank: int = 0,
) -> float | bool:
    """The value of a requirement for a rank, or of a report for a parameter's state."""
    slots = state or {}
    machine = _Machine(_settings(program, options), {"step": slots.get("step", 0), "ndim": rank}, slots, (), ())
    with np.errstate(all="ignore"):
        machine.run(formula.body)
        result = machine.value(formula.result)
    return bool(result) if formula.result.type is ir.Type.BOOL else float(result)


def _settings(program: ir.Program, options: Mapping[str, Any]) -> dict[str, Any]:
    # The gradient is negated on the way in, so IR that has been through the passes must not do it again.
    settings: dict[str, Any] = {"maximize": False}
    for option in program.options:
        value: Any = options.get(option.name, option.default)
        names = (field.name for field in option.fields)
        settings.update(zip(names, value if option.is_tuple else (value,), strict=True))
    return settings


def _shape_at(level: ir.Level, shape: Shape) -> Shape:
    """The shape of a value, with its reduced axes kept."""
    if level.is_scalar:
        return ()
    axes = range(-len(shape), 0)
    return tuple(shape[axis] if axis < -2 or level.has_axis(axis) else 1 for axis in axes)


class _Machine:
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

    def run(self, body: Sequence[ir.Assign]) -> None:
        for statement in body:
            if self.holds(statement.guard):
                self._values[statement.var] = self.value(statement.value)

    def holds(self, guard: ir.Guard) -> bool:
        return all(self._values[test.var] == test.holds for test in guard if test.var.level.is_scalar)

    def value(self, expr: ir.Expr) -> Array:
        """An array of exactly the shape that the expression's level has."""
        return np.broadcast_to(self._compute(expr), _shape_at(expr.level, self._shape))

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
