"""Prints the general form of the single-tensor back end, which works out of place.

Autograd can pass through it, and any float option may be a tensor that can't be read.
"""

from dataclasses import replace

from optdsl.backends.flow import copied
from optdsl.backends.python.function import UpdatePrinter
from optdsl.backends.python.host import may_be_tensors
from optdsl.backends.python.infix import ATOM, Spelling
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Broadcast, Const, Expr, Level, Program, Reduce, Select, Test, Type, Var, variables


class GeneralPrinter(UpdatePrinter):
    scalar_type = "Tensor"

    def __init__(self, program: Program, unit: Unit) -> None:
        super().__init__(unit)
        self._tensors = may_be_tensors(program, unit.variant.body)
        self._guards = {statement.var: statement.guard for statement in unit.variant.body}
        # The sides that a variable's gradient can't leave without being stopped.
        self._inside: dict[Var, set[Test]] = {}
        for each in unit.variant.body:
            sources = (var for var in variables(each.value) if var.type is Type.REAL and _passes_gradients_on(each))
            tests = {test for test in each.guard if each.var.level.covers(test.var.level)}
            self._inside[each.var] = tests.intersection(*(self._inside.get(var, ()) for var in sources))
        self._current: Var | None = None

    def is_number(self, expr: Expr) -> bool:
        is_group_value = isinstance(expr, Var) and expr.level is Level.GROUP
        return isinstance(expr, Const) or (is_group_value and expr not in self._tensors)

    def assignment(self, index: int, statement: Assign) -> list[str]:
        value = statement.value
        if isinstance(value, Select) and not value.level.is_scalar and value.test.level.is_scalar:
            # The test may turn out to be a Python truth value, which picks one side as it is.
            then, otherwise = (_at_level(side, value.level) for side in (value.then, value.otherwise))
            value = replace(value, then=then, otherwise=otherwise)
        self._current = None if _passes_gradients_on(statement) else statement.var
        return [f"{self.names[statement.var]} = {self.infix(value)}"]

    def leaf(self, expr: Expr) -> Spelling:
        match expr:
            case Reduce(name, operand, None):
                return f"{self.infix(operand, ATOM)}.{name}().double()", ATOM
            case Reduce(name, operand, axis):
                return f"{self.infix(operand, ATOM)}.{name}({axis}, keepdim=True)", ATOM
            case Broadcast(operand, level) if not level.is_scalar:
                return f'ops.spread({self.infix(operand)}, like, "{level}")', ATOM
            case Var() if self._current is not None and expr.type is Type.REAL:
                return self._gated(expr, self._current), ATOM
        return super().leaf(expr)

    def _gated(self, var: Var, target: Var) -> str:
        """Stops gradients from a side that was not taken, where they may be NaN, as they leave that side.

        Under autograd a static condition is a Python truth value, so its other side is not in the graph.
        """
        text = self.names[var]
        for test in self._guards[target]:
            if test not in self._inside.get(var, ()) and test.var.level is not Level.GROUP:
                text = f"ops.only_where({self._taken(test, target.level)}, {text})"
        return text

    def _taken(self, test: Test, level: Level) -> str:
        taken = self.names[test.var] if test.holds else f"ops.negation({self.names[test.var]})"
        return taken if level.covers(test.var.level) else f'ops.anywhere({taken}, "{level}")'


def _passes_gradients_on(statement: Assign) -> bool:
    """A select or a copy makes no NaN of a gradient, so the statements that read it stop gradients in its place."""
    return isinstance(statement.value, Select | Var) or copied(statement) is not None


def _at_level(expr: Expr, level: Level) -> Expr:
    return expr if expr.level is level else Broadcast(expr, level)
