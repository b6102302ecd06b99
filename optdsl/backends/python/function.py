"""The frame of an update function made of torch operations: its arguments, names, branches and result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from optdsl.backends import flow
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.description import group_type
from optdsl.backends.python.infix import ATOM, COMPARISON, Infix, Spelling
from optdsl.backends.python.module import RESERVED
from optdsl.backends.text import python_comment
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import Assign, Broadcast, Expr, Given, Level, Load, Store, Var
from optdsl.schedule import Statement


def which_size(given: Given) -> str:
    """How `ops.size_of` is asked for it."""
    return f'"{given.name}"' if given.axis is None else str(given.axis)


def filled(statement: Assign) -> Assign:
    """The statement with a value of its array's own level. A side of a select may have a coarser one."""
    if statement.value.level is statement.var.level or statement.var.level.is_scalar:
        return statement
    return replace(statement, value=Broadcast(statement.value, statement.var.level))


@dataclass(frozen=True)
class Function:
    signature: list[str]
    doc: str
    body: list[str]


class UpdatePrinter:
    """Prints `update_<variant>(group, step, param, grad, *states)`, which returns the new param and states.

    A subclass says which conditions it can read, and how it spells arrays.
    """

    suffix = ""
    doc = ""
    array_type = "Tensor"
    scalar_type = "float"

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.namespace = Namespace(RESERVED)
        self.infix = Infix(self.leaf, self.is_number)

    def can_read(self, test: Var) -> bool:
        """Whether a condition is a Python truth value, so that the code can branch on it."""
        return self.is_number(test)

    def is_number(self, expr: Expr) -> bool:
        raise NotImplementedError

    def assignment(self, index: int, statement: Assign) -> list[str]:
        raise NotImplementedError

    def continued(self) -> dict[int, Var]:
        """The variable whose identifier the statement at each index should go on using."""
        return {}

    def result(self, store: Store) -> str:
        return self.names[store.var]

    def size(self, given: Given) -> str:
        return f"ops.size_of(like.shape, {which_size(given)})"

    def leaf(self, expr: Expr) -> Spelling:
        match expr:
            case Var():
                return self.names[expr], ATOM
            case Given(name):
                return "step" if name == "step" else self.size(expr), ATOM
            case Broadcast(operand):
                return self.infix(operand, ATOM), ATOM
        raise AssertionError(f"not a scalar: {expr}")

    def print(self) -> Function:
        self._prepare()
        body = self._body_lines()
        results = [self._result_or_none(store) for store in self.statements if isinstance(store, Store)]
        body.append(f"return ({', '.join(results)}{',' if len(results) == 1 else ''})")
        if "like" in names_read(body):
            body.insert(0, f"like = {self.names[self.arguments['param']]}  # For its shape, dtype and device.")
        return Function(wrap([self._signature()]), self.doc, wrap(body, indent=4))

    def _body_lines(self) -> list[str]:
        tests = {var: self.infix(value, COMPARISON) for var, value in flow.inline_tests(self.statements).items()}
        lines = {id(each): self._lines(index, each) for index, each in enumerate(self.statements)}
        blocks = flow.nest([each for each in self.statements if not (isinstance(each, Assign) and each.var in tests)])
        return list(flow.python_lines(blocks, (self.names | tests).__getitem__, lambda each: lines[id(each)]))

    def _prepare(self) -> None:
        unit, body = self.unit, self.unit.variant.body
        loads = {each.value.slot: each.var for each in body if isinstance(each.value, Load)}
        self.arguments = {slot: loads.get(slot, Var(slot, -1, level)) for slot, level in unit.slots.items()}
        steps = {each.var for each in body if each.value == Given("step") and each.var.name == "step"}
        provided = {*loads.values(), *steps}
        work = [each for each in body if each.var.level is not Level.GROUP and each.var not in provided]
        stores = sorted(unit.variant.stores, key=lambda store: list(unit.slots).index(store.slot))
        arguments = [Assign(var, Load(slot, var.level)) for slot, var in self.arguments.items()]
        self.statements = flow.branch([*arguments, *work, *stores], self.can_read)
        self._name(steps)

    def _name(self, steps: set[Var]) -> None:
        given = dict.fromkeys(steps, "step") | {var: f"group.{field}" for var, field in self.unit.group_values.items()}
        self.names = flow.name_variables(self.statements, self.namespace, given=given, overwritten=self.continued())

    def _lines(self, index: int, statement: Statement) -> list[str]:
        if not isinstance(statement, Assign) or isinstance(statement.value, Load):
            return []
        statement = filled(statement)
        lines = self.assignment(index, statement)
        return [] if flow.is_idle(statement, self.names) else [*python_comment(statement.comment), *lines]

    def _result_or_none(self, store: Store) -> str:
        result = self.result(store)
        if not store.guard or result == self.names[self.arguments[store.slot]]:
            return result
        tests = (f"{'' if test.holds else 'not '}{self.names[test.var]}" for test in store.guard)
        return f"{result} if {' and '.join(tests)} else None"

    def _signature(self) -> str:
        optional = {state.name for state in self.unit.variant.states if state.guard}
        types = {
            slot: f"{self.scalar_type if level.is_scalar else self.array_type}{' | None' if slot in optional else ''}"
            for slot, level in self.unit.slots.items()
        }
        arguments = [f"group: {group_type(self.unit)}", f"step: {self.scalar_type}"]
        arguments += [f"{self.names[var]}: {types[slot]}" for slot, var in self.arguments.items()]
        results = ", ".join(kind for slot, kind in types.items() if slot != "grad")
        return f"def update_{self.unit.name}{self.suffix}({', '.join(arguments)}) -> tuple[{results}]:"
