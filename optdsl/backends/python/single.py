"""Prints the single-tensor back end, as chains of tensor methods."""

from optdsl.backends.python.calls import Array, AsReal, Function, Method, Node, Scalar, Spread
from optdsl.backends.python.in_place import InPlacePrinter, fits_any_dtype
from optdsl.ir import Assign, Const, Expr

# These take a scalar of any size. The others check that it fits the tensor's dtype.
_UNCHECKED = {"add", "sub", "mul", "div"}


class SinglePrinter(InPlacePrinter):
    def is_number(self, expr: Expr) -> bool:
        return isinstance(expr, Const) or (expr.level.is_scalar and not self.capturable)

    def array(self, statement: Assign, node: Node) -> list[str]:
        target = "" if self.is_updated_in_place(statement, node) else f"{self.names[statement.var]} = "
        return [target + self._spell(node)]

    def reduction(self, statement: Assign, name: str, operand: Node, axis: int | None) -> list[str]:
        if name == "sum_of_squares":
            total = f"ops.sum_of_squares({self._spell(operand)}{'' if axis is None else f', axis={axis}'})"
        else:
            total = f"{self._spell(operand)}.{name}({'' if axis is None else f'{axis}, keepdim=True'})"
        if axis is None:
            total += ".double()" if self.capturable else ".item()"
        return [f"{self.names[statement.var]} = {total}"]

    def copy(self, array: Array) -> str:
        return f"{self._spell(array)}.clone()"

    def _spell(self, node: Node | Scalar) -> str:
        match node:
            case Scalar(expr):
                return self.infix(expr)
            case Array(var):
                return self.names[var]
            case Method(name, receiver, arguments, keyword, in_place):
                spell = self._spell if name in _UNCHECKED else self._fitted
                texts = list(map(spell, arguments))
                texts += [f"{keyword[0]}={self._fitted(keyword[1])}"] if keyword else []
                return f"{self._spell(receiver)}.{name}{'_' if in_place else ''}({', '.join(texts)})"
            case Function(name, arguments):
                return f"torch.{name}({', '.join(map(self._as_tensor, arguments))})"
            case Spread(operand, level):
                return f'ops.spread({self._spell(operand)}, like, "{level}")'
            case AsReal(operand):
                return f"{self._spell(operand)}.to(like.dtype)"

    def _fitted(self, node: Node | Scalar) -> str:
        if isinstance(node, Scalar) and not fits_any_dtype(node.expr):
            return f"ops.fit({self._spell(node)}, like)"
        return self._spell(node)

    def _as_tensor(self, node: Node | Scalar) -> str:
        return f"ops.tensor({self._spell(node)}, like)" if isinstance(node, Scalar) else self._spell(node)
