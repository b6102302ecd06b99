"""What the single-tensor and foreach printers share: they update arrays in place wherever they may."""

from functools import cached_property, partial

from optdsl.backends.python.calls import Array, Calls, Node, overwritten
from optdsl.backends.python.function import UpdatePrinter
from optdsl.backends.python.ownership import Ownership
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Const, Expr, Level, Op, Reduce, Store, Var

_FLOAT32_MAX = 3.4028234e38


def fits_any_dtype(expr: Expr) -> bool:
    return isinstance(expr, Const) and abs(expr.value) <= _FLOAT32_MAX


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

    def assignment(self, index: int, statement: Assign) -> list[str]:
        calls = Calls(partial(self._ownership.may_overwrite, index, statement), self.is_number)
        value = statement.value
        if isinstance(value, Reduce):
            self._ownership.record(statement.var, None)
            if value.name == "sum" and isinstance(value.operand, Op) and value.operand.name == "square":
                return self.reduction(statement, "sum_of_squares", calls.array(value.operand.operands[0]), value.axis)
            return self.reduction(statement, value.name, calls.array(value.operand), value.axis)
        if statement.var.level.is_scalar:
            return [f"{self.names[statement.var]} = {self.infix(value)}"]
        node = calls.array(value, is_last=True)
        self._ownership.record(statement.var, overwritten(node))
        return self.array(statement, node)

    def result(self, store: Store) -> str:
        # The runtime stores the results one by one, so none may still lie in the memory of another.
        if store.var.level.is_scalar or self._ownership.slots_under(store.var) <= {store.slot, "grad"}:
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
