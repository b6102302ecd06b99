"""Runs the statements of one block for one parameter."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, assert_never

import numpy as np

from optdsl import ir
from optdsl.common.views import Seen, by_neuron, neuron_shape, see, size_of
from optdsl.interpret import matrices
from optdsl.interpret.arithmetic import OPERATORS, REDUCTIONS, Array, in_float32_range
from optdsl.interpret.indexed import indexed, normal
from optdsl.interpret.matrices import Manner, Value

Shape = tuple[int, ...]
# The slot that tells which elements a sparse gradient holds. No spec can spell it.
NAMED = "<named>"


def settings_of(program: ir.Program, options: Mapping[str, Any]) -> dict[str, Any]:
    # The gradient is negated on the way in, so IR that has been through the passes must not do it again.
    settings: dict[str, Any] = {} if "maximize" in program.own_keys else {"maximize": False}
    for option in program.options:
        settings |= option.settings(options.get(option.name, option.default))
    # A `default` fills in an option that is left at None, unless it goes by a parameter's name.
    for default in (each for each in program.defaults if each.option not in options and not each.words):
        machine, value = Machine(settings, {}, {}, (), ()), default.value
        if settings[default.option] is None and machine.result(default.applies):
            settings[default.option] = value if isinstance(value, str) else machine.result(value)
    settings |= {field.name: options[field.name] for field in program.given if field.name in options}
    for state in program.shared:
        if state.name in options:
            settings[state.name] = options[state.name]
        else:
            settings[state.name] = Machine(settings, {}, {}, (), ()).result(state.first)
    return settings


def seen_as(
    program: ir.Program,
    settings: Mapping[str, Any],
    shape: Shape,
    note: Callable[[ir.Formula, Seen, float | bool], None] | None = None,
) -> Seen:
    """`note` is given each test and size that the views come to, the shapes so far, and its value."""

    def evaluate(formula: ir.Formula, seen: Seen) -> float | bool:
        result = Machine(settings, {}, {}, (), seen).result(formula)
        if note:
            note(formula, seen, result)
        return result

    try:
        return see(program.views, shape, evaluate)
    except ValueError as misfit:
        raise ValueError(f"the parameter {misfit}") from None


@lru_cache
def _shape_at(level: ir.Level, seen: Seen) -> Shape:
    """The shape of a value, with its reduced axes kept."""
    if level.is_scalar:
        return ()
    if level is ir.Level.NEURON:
        return neuron_shape(seen.shapes[0])
    axes = range(-len(shape := seen.shape), 0)
    return tuple(shape[axis] if axis < -2 or level.has_axis(axis) else 1 for axis in axes)


class Machine:
    """Where a condition is one number, it skips the side not taken, which may have no meaning.

    Slots have the parameter's own shape, and values that of its views. With `in_pairs`, both have the own shape
    and a last axis for the parts of complex numbers, which only elementwise work can take.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        givens: Mapping[str, float],
        slots: Mapping[str, Any],
        states: Sequence[ir.State],
        shape: Shape | Seen,
        manner: Manner | None = None,
        in_pairs: bool = False,
    ) -> None:
        self._sized = shape if isinstance(shape, Seen) else Seen((shape,))
        self._seen = Seen(((*self._sized.shapes[0], 2),)) if in_pairs else self._sized
        self._settings = settings
        self._givens = {"ndim": len(self._sized.shape), **givens}
        self._slots = slots
        self._states = {state.name: state for state in states}
        self._shape = self._seen.shape
        self.is_empty = 0 in self._shape
        self._manner = manner or Manner()
        self._overflows = self._manner.overflows and givens.get("machine_eps", 0) > np.finfo(np.float64).eps
        self._values: dict[ir.Var, Value] = {}

    def result(self, formula: ir.Formula) -> float | bool:
        with np.errstate(all="ignore"):
            self.run(formula.body)
            result = self.value(formula.result)
        return bool(result) if formula.result.type is ir.Type.BOOL else float(result)

    def run(self, body: Sequence[ir.Assign]) -> None:
        for statement in body:
            if self.holds(statement.guard) and (not self.is_empty or self._matters_when_empty(statement)):
                self._execute(statement)

    def _execute(self, statement: ir.Assign) -> None:
        self._values[statement.var] = self._typed(statement.value)

    def _has_values(self, expr: ir.Expr) -> bool:
        return all(var in self._values for var in ir.variables(expr))

    def _matters_when_empty(self, statement: ir.Assign) -> bool:
        """A parameter without elements has no update, but its states have first values."""
        is_known = self._has_values(statement.value)
        return is_known and not any(each.level is ir.Level.SHAPED for each in ir.walk(statement.value))

    def holds(self, guard: ir.Guard) -> bool:
        return all(self._holds(test) for test in guard if test.var.level.is_scalar)

    def _holds(self, test: ir.Test) -> bool:
        return test.var in self._values and self._values[test.var].data == test.holds

    def value(self, expr: ir.Expr) -> Array:
        """An array of exactly the shape that the expression's level has."""
        if expr.level is ir.Level.SHAPED:
            return np.asarray(self._typed(expr).data)
        if expr.type is ir.Type.TABLE:
            return np.asarray(self._compute(expr))
        value, shape = np.asarray(self._compute(expr)), _shape_at(expr.level, self._seen)
        if self._overflows and isinstance(expr, ir.Op | ir.Reduce) and not expr.level.is_scalar:
            value = in_float32_range(value)
        # Broadcasting is most of the time that a small array takes.
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def _operand(self, expr: ir.Expr, level: ir.Level) -> Array:
        """A value that broadcasts to `level`."""
        return self._aligned(self.value(expr), expr.level, level)

    def _aligned(self, value: Array, own: ir.Level, level: ir.Level) -> Array:
        """Neurons lie along the parameter's own axes, and not those of a view."""
        if own is ir.Level.NEURON and level is ir.Level.ELEMENT:
            value = self._seen.of(np.broadcast_to(value, self._seen.shapes[0]))
        return value

    def _per_neuron(self, reduction: ir.Reduce) -> Array:
        value = self.value(reduction.operand)
        own = self._seen.undo(value) if reduction.operand.level is ir.Level.ELEMENT else value
        return np.reshape(REDUCTIONS[reduction.name](by_neuron(own.shape).of(own), -1), neuron_shape(own.shape))

    def _typed(self, expr: ir.Expr) -> Value:
        match expr:
            case _ if expr.level is not ir.Level.SHAPED:
                return Value(self.value(expr), None if expr.level.is_scalar or expr.type is ir.Type.BOOL else "work")
            case ir.Var():
                return self._values[expr]
            case ir.Load():
                return Value(self._load(expr), "work")
            case ir.Loop():
                return self._repeat(expr)
            case ir.Matrix():
                return self._in_range(self._apply(expr))
            case ir.Select() if expr.test.level.is_scalar:
                return self._typed(expr.then if self.value(expr.test) else expr.otherwise)
        operands = list(map(self._typed, ir.children(expr)))
        function = OPERATORS[expr.name] if isinstance(expr, ir.Op) else np.where
        return self._in_range(matrices.rounded(function(*(each.data for each in operands)), operands, self._manner))

    def _in_range(self, value: Value) -> Value:
        is_limited = self._overflows and isinstance(value.data, np.ndarray)
        return value._replace(data=in_float32_range(value.data)) if is_limited else value

    def _apply(self, node: ir.Matrix) -> Value:
        if ir.is_random_matrix(node):
            step, *sides = (int(self.value(each)) for each in node.operands)
            return Value(
                normal(node.number or 0, (*self._shape[:-2], *sides), int(self._givens["stream"]), step), "work"
            )
        return matrices.apply(node, list(map(self._typed, node.operands)), self._shape[:-2], self._manner)

    def _repeat(self, loop: ir.Loop) -> Value:
        values = [self._values[each.first] for each in loop.carried]
        for count in range(int(self.value(loop.start)), int(self.value(loop.stop))):
            values = self._round(loop, count, values)
        return Value(values)

    def _round(self, loop: ir.Loop, count: int, values: list[Value]) -> list[Value]:
        self._values |= zip((each.var for each in loop.carried), values, strict=True)
        self._values[loop.counter] = Value(np.float64(count))
        self.run(loop.body)
        return [self._values[each.next] for each in loop.carried]

    def is_untouched(self, store: ir.Store, values: Mapping[ir.Var, ir.Expr]) -> bool:
        """Whether the conditions have left the slot with what it held."""
        pending: list[ir.Expr] = [store.var]
        followed: set[ir.Var] = set()
        while pending:
            match pending.pop():
                case ir.Var() as var:
                    pending += [values[var]] * (var not in followed)
                    followed.add(var)
                case ir.Select(test, then, otherwise) if test.level.is_scalar:
                    pending.append(then if self.value(test) else otherwise)
                case ir.Select(_, then, otherwise):
                    pending += [then, otherwise]
                case value if not (isinstance(value, ir.Load) and value.slot == store.slot):
                    return False
        return True

    def stored(self, slot: str, value: Array | None) -> Array:
        """A copy in the shape that a slot is stored in. With no value, the slot is left as it was."""
        state = self._states.get(slot)
        if value is None:
            value = self.value(ir.Load(slot, state.level if state else ir.Level.ELEMENT))
        if state is None or state.level is ir.Level.ELEMENT:
            value = self._seen.undo(value)
        return np.array(np.squeeze(value, self._squeezed_axes(state)) if state and state.squeezed else value)

    def _compute(self, expr: ir.Expr) -> Any:
        match expr:
            case ir.Const():
                return expr.value
            case ir.Rows():
                return expr.values
            case ir.Var():
                return self._values[expr].data
            case ir.OptionValue():
                return self._option(expr)
            case ir.OptionIs():
                setting = self._settings[expr.name]
                return setting is None if expr.value is None else setting == expr.value
            case ir.Given() if expr.is_size:
                shape = self._sized.shapes[0 if expr.is_before_views else -1]
                return size_of(shape, expr.name if expr.axis is None else expr.axis)
            case ir.Given():
                return float(self._givens[expr.name])
            case ir.Load():
                return self._load(expr)
            case ir.Shared():
                return float(self._settings[expr.name])
            case ir.Indexed("named"):
                return self._seen.of(np.broadcast_to(self._slots.get(NAMED, 1.0), self._seen.shapes[0]).astype(float))
            case ir.Indexed():
                stream, step = int(self._givens["stream"]), int(self._givens["step"])
                return self._seen.of(indexed(expr, self._seen.shapes[0], stream, step))
            case ir.IsNew():
                return expr.state not in self._slots
            case ir.Op("and" | "or", (left, right)) if left.level.is_scalar:
                decider = self.value(left)
                return decider if decider == (expr.name == "or") else self.value(right)
            case ir.Op():
                return OPERATORS[expr.name](*(self._operand(each, expr.level) for each in expr.operands))
            case ir.Select() if expr.test.level.is_scalar:
                return self._operand(expr.then if self.value(expr.test) else expr.otherwise, expr.level)
            case ir.Select():
                return np.where(*(self._operand(each, expr.level) for each in ir.children(expr)))
            case ir.Broadcast():
                return self._operand(expr.operand, expr.level)
            case ir.Reduce(axis=ir.PER_NEURON):
                return self._per_neuron(expr)
            case ir.Reduce():
                return REDUCTIONS[expr.name](self.value(expr.operand), expr.axis)
            case ir.Matrix() | ir.Loop():
                return (self._apply(expr) if isinstance(expr, ir.Matrix) else self._repeat(expr)).data
        assert_never(expr)

    def _option(self, option: ir.OptionValue) -> Any:
        setting = self._settings[option.name]
        if setting is None:
            raise ValueError(f"the option '{option.name}' is None, but the update computes with it")
        if option.type is ir.Type.TABLE:
            return np.empty((0, 0)) if isinstance(setting, str) else setting
        return bool(setting) if option.type is ir.Type.BOOL else float(setting)

    def _load(self, load: ir.Load) -> Array:
        state = self._states.get(load.slot)
        sides = [int(self.value(each)) for each in state.sides] if state and state.sides else None
        shape = (*self._shape[:-2], *sides) if sides else _shape_at(load.level, self._seen)
        if state and load.slot not in self._slots:
            is_computed = isinstance(state.first, ir.Const) or state.first in self._values
            return np.broadcast_to(self._operand(state.first, load.level) if is_computed else 0.0, shape)
        value = np.asarray(self._slots[load.slot], np.float64)
        kept = np.expand_dims(value, self._squeezed_axes(state)) if state and state.squeezed else value
        if kept.shape != (self._seen.shapes[0] if load.level is ir.Level.ELEMENT else shape):
            raise ValueError(f"the state '{load.slot}' has the shape {value.shape}, which does not fit")
        return self._seen.of(kept) if load.level is ir.Level.ELEMENT else kept

    def _squeezed_axes(self, state: ir.State) -> tuple[int, ...]:
        if state.level is ir.Level.NEURON:
            return tuple(range(1, len(self._seen.shapes[0])))
        return (-1 if state.level is ir.Level.ROW else -2,)
