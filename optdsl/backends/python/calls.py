"""Turns a tree of operators on arrays into calls of torch, fused and in place where that is safe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from optdsl.ir import Broadcast, Const, Expr, Level, Op, Select, Var, op, variables

# Operators that are methods of a tensor, with an in-place form and a foreach form.
_METHODS = {
    **{name: name for name in ("neg", "abs", "sign", "square", "sqrt", "rsqrt", "exp", "log", "tanh", "floor")},
    **{name: name for name in ("sin", "cos", "add", "sub", "mul", "div", "pow", "lerp")},
    "min": "clamp_max",
    "max": "clamp_min",
}
_COMMUTATIVE = {"add", "mul", "min", "max"}
# The rest are functions of torch, under the operator's own name unless it is given here.
_FUNCTIONS = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}


@dataclass(frozen=True)
class Scalar:
    expr: Expr


@dataclass(frozen=True)
class Array:
    var: Var
    may_overwrite: bool


@dataclass(frozen=True)
class Method:
    name: str
    receiver: Node
    arguments: tuple[Node | Scalar, ...]
    keyword: tuple[str, Scalar] | None
    in_place: bool


@dataclass(frozen=True)
class Function:
    """A function of torch, whose scalar arguments must first become tensors."""

    name: str
    arguments: tuple[Node | Scalar, ...]


@dataclass(frozen=True)
class Spread:
    """A new array of `level`, in the working dtype unless it holds truth values."""

    operand: Node | Scalar
    level: Level


@dataclass(frozen=True)
class AsReal:
    operand: Node


Node = Array | Method | Function | Spread | AsReal


def overwritten(node: Node) -> Var | None:
    """The variable whose memory holds the result, if it is not new."""
    while isinstance(node, Method) and node.in_place:
        node = node.receiver
    return node.var if isinstance(node, Array) else None


def reads(node: Node | Scalar) -> list[Var]:
    """Every variable that the calls read."""
    match node:
        case Scalar(expr):
            return variables(expr)
        case Array(var):
            return [var]
        case Method(receiver=receiver):
            return [*reads(receiver), *_argument_reads(node)]
        case Function(_, arguments):
            return [var for each in arguments for var in reads(each)]
        case Spread(operand) | AsReal(operand):
            return reads(operand)


def reads_after_first_call(node: Node) -> list[Var]:
    """The variables that the calls in place read, once the array that they update exists."""
    if isinstance(node, Method) and node.in_place:
        return [*reads_after_first_call(node.receiver), *_argument_reads(node)]
    return []


def _argument_reads(method: Method) -> list[Var]:
    arguments = [*method.arguments, *([method.keyword[1]] if method.keyword else [])]
    return [var for each in arguments for var in reads(each)]


class Calls:
    """`may_overwrite(var, is_last)` tells whether a call may use up a variable; `is_last` if none follows it.

    `is_number` tells that a scalar is a Python number, which is all that `alpha=` and `value=` take.
    """

    def __init__(self, may_overwrite: Callable[[Var, bool], bool], is_number: Callable[[Expr], bool]) -> None:
        self._may_overwrite, self._is_number = may_overwrite, is_number

    def array(self, expr: Expr, is_last: bool = False) -> Node:
        match expr:
            case Var():
                return Array(expr, self._may_overwrite(expr, is_last))
            case Broadcast(operand, level):
                return Spread(self._argument(operand), level)
            case Select(test, then, otherwise):
                return Function("where", tuple(map(self._argument, (test, then, otherwise))))
            case Op("real", (operand,)):
                return AsReal(self.array(operand))
            case Op("div", (Const(1.0), divisor)):
                return self._method("reciprocal", divisor, (), expr.level, is_last)
            case Op("sub", (left, right)) if left.level.is_scalar:
                return self.array(op("add", op("neg", right), left), is_last)
            case Op(name, operands):
                return self._operator(name, operands, expr.level, is_last)
        raise AssertionError(f"not a tree of operators: {expr}")

    def _argument(self, expr: Expr) -> Node | Scalar:
        return Scalar(expr) if expr.level.is_scalar else self.array(expr)

    def _operator(self, name: str, operands: tuple[Expr, ...], level: Level, is_last: bool) -> Node:
        if name in _COMMUTATIVE:
            operands = tuple(sorted(operands, key=lambda each: self._rank_as_receiver(each, level, name, is_last)))
        arrays_needed = operands[:2] if name == "lerp" else operands[:1]
        if name not in _METHODS or any(operand.level.is_scalar for operand in arrays_needed):
            return Function(_FUNCTIONS.get(name, name), tuple(map(self._argument, operands)))
        if name in ("add", "sub") and (fused := self._fused(operands[1])):
            method, factor, arguments = fused
            if name == "sub":
                factor = Const(-1.0) if factor is None else op("neg", factor)
            keyword = None if factor is None else ("alpha" if method == "add" else "value", Scalar(factor))
            return self._method(method, operands[0], arguments, level, is_last, keyword)
        return self._method(_METHODS[name], operands[0], operands[1:], level, is_last)

    def _rank_as_receiver(self, expr: Expr, level: Level, name: str, is_last: bool) -> int:
        """Lower is better. The sort is stable, so the author's order stands where there is no gain."""
        if expr.level is not level:
            return 3 + expr.level.is_scalar
        if isinstance(expr, Var):
            # A sum takes a product on its right in the same call, so a variable may as well come first.
            return 0 if self._may_overwrite(expr, is_last) else 1 if name == "add" else 2
        return 1

    def _method(
        self,
        name: str,
        receiver: Expr,
        arguments: tuple[Expr, ...],
        level: Level,
        is_last: bool,
        keyword: tuple[str, Scalar] | None = None,
    ) -> Method:
        node = self.array(receiver, is_last and isinstance(receiver, Var))
        in_place = receiver.level is level and (node.may_overwrite if isinstance(node, Array) else True)
        return Method(name, node, tuple(map(self._argument, arguments)), keyword, in_place)

    def _fused(self, term: Expr) -> tuple[str, Expr | None, tuple[Expr, ...]] | None:
        """A term of a sum as the method that adds it in one pass, a factor, and that method's arrays."""
        factor, rest = self._without_factor(term)
        match rest:
            case Op("square", (Var() as operand,)):
                return "addcmul", factor, (operand, operand)
            case Op("mul" | "div" as name, (left, right)) if not (left.level.is_scalar or right.level.is_scalar):
                if factor is None:
                    factor, left = self._without_factor(left)
                return f"addc{name}", factor, (left, right)
        return None if factor is None else ("add", factor, (rest,))

    def _without_factor(self, expr: Expr) -> tuple[Expr | None, Expr]:
        if isinstance(expr, Op) and expr.name == "mul":
            for factor, rest in (expr.operands, expr.operands[::-1]):
                if factor.level.is_scalar and self._is_number(factor):
                    return factor, rest
        return None, expr
