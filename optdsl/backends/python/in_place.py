"""What the single-tensor and foreach printers share: they update arrays in place wherever they may."""

from functools import cached_property, partial

from optdsl.backends.python.calls import Array, Calls, Node, overwritten
from optdsl.backends.python.function import UpdatePrinter, filled
from optdsl.backends.python.ownership import Ownership
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Const, Expr, Level, Load, Op, Reduce, Store, Var

_FLOAT32_MAX = 3.4028234e38


def fits_any_dtype(expr: Expr) -> bool:
    return isinstance(expr, Const) and abs(expr.value) <= _FLOAT32_MAX


def _reduction_of(value: Reduce) -> tuple[str, Expr]:
    """The function that computes a reduction, and its operand."""
    if value.name == "sum" and isinstance(value.operand, Op) and value.operand.name == "square":
        return "sum_of_squares", value.operand.operands[0]
    return value.name, value.operand


class InPlacePrinter(UpdatePrinter):
    """The eager form holds scalars on the host. The capturable form reads no tensor there.

    The runtime gives the capturable form only flags that are plain truth values.
    """

    def __init__(self, unit: Unit, capturable: bool) -> None:
        super().__init__(unit)
        self.capturable = capturable
        if capturable:
            self.suffix, self.scalar_type = "_capturable", "Tensor"
            self.doc = "Reads no tensor on the host, so a CUDA graph can capture it."

    @cached_property
    def _ownership(self) -> Ownership:
        return Ownership(self.statements, self.arguments)

    def can_read(self, test: Var) -> bool:
        return test.level is Level.GROUP or self.is_number(test)

    @cached_property
    def nodes(self) -> dict[int, Node]:
        """The calls that give the array of the statement at each index, or the array that it reduces."""
        nodes = {}
        for index, statement in enumerate(self.statements):
            if not isinstance(statement, Assign) or isinstance(statement.value, Load):
                continue
            calls = Calls(partial(self._ownership.may_overwrite, index, statement), self.is_number)
            value = filled(statement).value
            if isinstance(value, Reduce):
                self._ownership.record(statement.var, None)
                nodes[index] = calls.array(_reduction_of(value)[1])
            elif not statement.var.level.is_scalar:
                nodes[index] = calls.array(value, is_last=True)
                self._ownership.record(statement.var, overwritten(nodes[index]))
        return nodes

    def assignment(self, index: int, statement: Assign) -> list[str]:
        value, node = statement.value, self.nodes.get(index)
        if node is None:
            return [f"{self.names[statement.var]} = {self.infix(value)}"]
        if isinstance(value, Reduce):
            return self.reduction(statement, _reduction_of(value)[0], node, value.axis)
        return self.array(statement, node)

    def result(self, store: Store) -> str:
        # The runtime stores the results one by one, so none may still lie in the memory of another that it writes.
        safe = {store.slot, *self.unit.slots.keys() - self.unit.writes}
        if store.var.level.is_scalar or self._ownership.slots_under(store.var) <= safe:
            return self.names[store.var]
        return self.copy(Array(store.var, may_overwrite=False))

    def is_updated_in_place(self, statement: Assign, node: Node) -> bool:
        """Whether the statement's name already refers to its result."""
        var = overwritten(node)
        return var is not None and self.names[var] == self.names[statement.var]

    def array(self, statement: Assign, node: Node) -> list[str]:
        raise NotImplementedError

    def reduction(self, statement: Assign, name: str, operand: Node, axis: int | None) -> list[str]:
        raise NotImplementedError

    def copy(self, array: Array) -> str:
        raise NotImplementedError
