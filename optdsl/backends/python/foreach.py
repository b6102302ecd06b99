"""Prints the foreach back end, as one `torch._foreach_*` call on each line."""

from itertools import count

from optdsl.backends.python.calls import (
    Array,
    AsReal,
    Function,
    Method,
    Node,
    Scalar,
    Spread,
    overwritten,
    reads_after_first_call,
)
from optdsl.backends.python.function import which_size
from optdsl.backends.python.in_place import InPlacePrinter, fits_any_dtype
from optdsl.backends.unit import Unit
from optdsl.ir import Assign, Const, Expr, Given, Reduce, Var, walk


class ForeachPrinter(InPlacePrinter):
    """In the eager form, all parameters of a chunk have the same step and scalar state."""

    array_type = "list[Tensor]"

    def __init__(self, unit: Unit, capturable: bool) -> None:
        super().__init__(unit, capturable)
        self._per_parameter: set[Var] = set()
        for statement in () if capturable else unit.variant.body:
            if any(map(self._differs_by_parameter, walk(statement.value))):
                self._per_parameter.add(statement.var)
        self._scratch_names: list[str] = []
        self._pending: list[str] = []
        self._scratch_used = count()

    def _differs_by_parameter(self, node: Expr) -> bool:
        if isinstance(node, Given):
            return node.is_size
        return isinstance(node, Reduce) or (isinstance(node, Var) and node in self._per_parameter)

    def is_number(self, expr: Expr) -> bool:
        if self.capturable or not expr.level.is_scalar:
            return isinstance(expr, Const)
        return not any(map(self._differs_by_parameter, walk(expr)))

    def size(self, given: Given) -> str:
        return f"each.sizes(like, {which_size(given)}{', on_device=True' if self.capturable else ''})"

    def continued(self) -> dict[int, Var]:
        """A call in place returns nothing, so another name for its result would need a line of its own."""
        found = {}
        for index, node in self.nodes.items():
            statement, var = self.statements[index], overwritten(node)
            if (
                var
                and isinstance(node, Method)
                and isinstance(statement, Assign)
                and not isinstance(statement.value, Reduce)
            ):
                found[index] = var
        return found

    def array(self, statement: Assign, node: Node) -> list[str]:
        target = self.names[statement.var]
        self._pending, self._scratch_used = [], count()
        # An earlier call may not take the target's name while a later one still reads its old value.
        is_read = any(self.names[var] == target for var in reads_after_first_call(node))
        result = self._compute(node, None if is_read else target)
        return self._pending if result == target else [*self._pending, f"{target} = {result}"]

    def reduction(self, statement: Assign, name: str, operand: Node, axis: int | None) -> list[str]:
        self._pending, self._scratch_used = [], count()
        values = self._compute(operand)
        if name == "sum_of_squares":
            totals = f"each.sum_of_squares({values}{'' if axis is None else f', axis={axis}'})"
        else:
            totals = (
                f"each.apply({self.reducer(name)}, {values}{'' if axis is None else f', dim={axis}, keepdim=True'})"
            )
        if axis is None:
            totals = f"each.stack({totals})" if self.capturable else f'each.stack({totals}, "cpu")'
        return [*self._pending, f"{self.names[statement.var]} = {totals}"]

    def reducer(self, name: str) -> str:
        return f"torch.{name}"

    def copy(self, array: Array) -> str:
        return f"each.apply(torch.clone, {self.names[array.var]})"

    def _compute(self, node: Node, into: str | None = None) -> str:
        """Adds the lines that compute `node`, and returns the name of the list that holds it."""
        match node:
            case Array(var):
                return self.names[var]
            case Method(name, receiver, arguments, keyword, in_place):
                first = self._compute(receiver, into if in_place else None)
                texts = [first, *(self._operand(argument, first) for argument in arguments)]
                if name == "square":
                    name, texts = "mul", [first, first]
                if keyword:
                    texts.append(f"{keyword[0]}={self._operand(keyword[1], first)}")
                if in_place:
                    self._pending.append(f"torch._foreach_{name}_({', '.join(texts)})")
                    return first
                call = f"torch._foreach_{name}({', '.join(texts)})"
            case Function(name, arguments):
                call = f"each.apply(torch.{name}, {', '.join(map(self._as_tensors, arguments))})"
            case Spread(operand, level):
                call = f'each.apply(ops.spread, {self._as_tensors(operand)}, like, level="{level}")'
            case AsReal(operand):
                call = f"each.apply(torch.Tensor.to, {self._compute(operand)}, dtype=like[0].dtype)"
        name = into or self._scratch()
        self._pending.append(f"{name} = {call}")
        return name

    def _scratch(self) -> str:
        number = next(self._scratch_used)
        if number == len(self._scratch_names):
            self._scratch_names.append(self.namespace.fresh("scratch"))
        return self._scratch_names[number]

    def _operand(self, node: Node | Scalar, beside: str) -> str:
        if not isinstance(node, Scalar):
            return self._compute(node)
        if fits_any_dtype(node.expr):
            return self.infix(node.expr)
        return f"each.{'operands' if self.capturable else 'numbers'}({self.infix(node.expr)}, {beside})"

    def _as_tensors(self, node: Node | Scalar) -> str:
        return f"each.tensors({self.infix(node.expr)}, like)" if isinstance(node, Scalar) else self._compute(node)
