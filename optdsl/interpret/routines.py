"""The meaning of a matrix routine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, assert_never

import numpy as np

from optdsl.interpret.arithmetic import OPERATORS, REDUCTIONS, Array
from optdsl.ir.routines import Apply, Let, Local, Number, Repeat, Routine, Size, Steps, Term, Total, When

_OPERATORS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "transpose": np.transpose,
    "matmul": np.matmul,
    "add_product": lambda beta, base, alpha, left, right: beta * base + alpha * (left @ right),
    "bfloat16": lambda x: x,
}


class _Value(NamedTuple):
    """A number has no precision of its own, so its `is_bfloat16` is None."""

    data: Any
    is_bfloat16: bool | None = None


def apply(routine: Routine, operands: Sequence[Array], exact: bool) -> Array:
    """Takes each matrix of the first operand through the routine. With `exact`, nothing is rounded to bfloat16."""
    batch, *scalars = operands
    names = [parameter.name for parameter in routine.parameters]
    results = np.empty(batch.shape)
    for index in np.ndindex(batch.shape[:-2]):
        arguments = (_Value(batch[index], False), *map(_Value, scalars))
        frame = _Frame(dict(zip(names, arguments, strict=True)), exact)
        frame.run(routine.body)
        results[index] = frame.value(routine.result).data
    return results


def _total(term: Total, x: Array) -> Array:
    """A norm is taken of values that are scaled by a power of two, so that its squares stay in range."""
    peak = np.abs(x).max(term.axis, keepdims=True, initial=0.0)
    scale = np.ldexp(0.5, np.frexp(peak)[1]) if term.name in ("norm", "rms") else 1.0
    return np.atleast_2d(REDUCTIONS[term.name](x / scale, term.axis) * scale)


def _to_bfloat16(x: Array) -> Array:
    """To the nearest, and on a tie the even one, by way of float32 as torch does."""
    single = np.asarray(x, np.float32)
    bits = single.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(single), np.nan, rounded).astype(np.float64)


class _Frame:
    def __init__(self, values: dict[str, _Value], exact: bool) -> None:
        self._values, self._exact = values, exact

    def run(self, steps: Steps) -> None:
        for step in steps:
            match step:
                case Let():
                    self._values[step.name] = self.value(step.value)
                case When():
                    self.run(step.then if self.value(step.test).data else step.otherwise)
                case Repeat():
                    for _ in range(int(self.value(step.count).data)):
                        self.run(step.body)

    def value(self, term: Term) -> _Value:
        match term:
            case Number():
                return _Value(np.float64(term.value))
            case Local():
                return self._values[term.name]
            case Size():
                return _Value(np.float64(self.value(term.operand).data.shape[term.axis]))
            case Total():
                operand = self.value(term.operand)
                return self._rounded(_total(term, operand.data), operand.is_bfloat16)
            case Apply("select", (test, then, otherwise)):
                return self.value(then if self.value(test).data else otherwise)
            case Apply():
                operands = list(map(self.value, term.operands))
                precisions = [each.is_bfloat16 for each in operands if each.is_bfloat16 is not None]
                is_bfloat16 = term.name == "bfloat16" or (all(precisions) if precisions else None)
                return self._rounded(_OPERATORS[term.name](*(each.data for each in operands)), is_bfloat16)
        assert_never(term)

    def _rounded(self, data: Any, is_bfloat16: bool | None) -> _Value:
        return _Value(_to_bfloat16(data) if is_bfloat16 and not self._exact else data, is_bfloat16)
