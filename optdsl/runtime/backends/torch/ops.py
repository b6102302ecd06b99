"""The language's operators, for generated code.

Each takes Python numbers, tensors or both. Arithmetic is IEEE and never raises, and no tensor is read on the
host. A number that meets no tensor gives a number.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.common.views import size_of as size_of
from optdsl.runtime.model.memory import widest_float
from optdsl.runtime.model.view import REDUCED_AXES, level_shape

Value = Any  # A number, a truth value or a tensor.

_FLOAT32_MAX = torch.finfo(torch.float32).max


def _lifted(
    on_numbers: Callable[..., Any], ieee: Callable[..., Any], on_tensors: Callable[..., Tensor]
) -> Callable[..., Value]:
    """An operator on numbers and tensors. `ieee` takes over where the quicker `on_numbers` raises."""

    def apply(*operands: Value) -> Value:
        for operand in operands:
            # The first test is several times as quick as the second.
            if type(operand) is not float and isinstance(operand, Tensor):
                return on_tensors(*_tensors(operands))
        try:
            return on_numbers(*operands)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(ieee(*map(np.float64, operands)))

    return apply


def _tensors(operands: tuple[Value, ...]) -> list[Tensor]:
    """The operands as tensors. A number beside an array takes that array's precision, as a device may lack float64."""
    given = [each for each in operands if isinstance(each, Tensor)]
    dtypes = [each.dtype for each in given if each.ndim and each.is_floating_point()]
    dtype = reduce(torch.promote_types, dtypes, torch.float32) if dtypes else widest_float(given[0].device)
    return [each if isinstance(each, Tensor) else _constant(each, dtype, given[0].device) for each in operands]


def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    # A fill, where torch.tensor would be a copy from the host, which a CUDA graph can't capture.
    if isinstance(value, bool):
        return torch.full((), value, dtype=torch.bool, device=device)
    overflows = dtype == torch.float32 and abs(value) > _FLOAT32_MAX
    return torch.full((), value * math.inf if overflows else value, dtype=dtype, device=device)


def _lerp(start: float, end: float, weight: float) -> float:
    return start + weight * (end - start) if abs(weight) < 0.5 else end - (end - start) * (1 - weight)


def _lerp_tensors(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    dtypes = {each.dtype for each in (start, end, weight) if each.ndim}
    dtype = reduce(torch.promote_types, dtypes) if dtypes else widest_float(start.device)
    return torch.lerp(start.to(dtype), end.to(dtype), weight.to(dtype))


div = _lifted(operator.truediv, np.divide, torch.div)
power = _lifted(math.pow, np.power, torch.pow)
square = _lifted(lambda x: x * x, np.square, torch.square)
sqrt = _lifted(math.sqrt, np.sqrt, torch.sqrt)
rsqrt = _lifted(lambda x: 1 / math.sqrt(x), lambda x: 1 / np.sqrt(x), torch.rsqrt)
exp = _lifted(math.exp, np.exp, torch.exp)
log = _lifted(math.log, np.log, torch.log)
tanh = _lifted(math.tanh, np.tanh, torch.tanh)
sin = _lifted(math.sin, np.sin, torch.sin)
cos = _lifted(math.cos, np.cos, torch.cos)
atan2 = _lifted(math.atan2, np.arctan2, torch.atan2)
floor = _lifted(lambda x: x if x == 0 else float(math.floor(x)), np.floor, torch.floor)
sign = _lifted(lambda x: float((x > 0) - (x < 0)), np.sign, torch.sign)
minimum = _lifted(lambda a, b: a if a < b or a != a else b, np.minimum, torch.minimum)
maximum = _lifted(lambda a, b: a if a > b or a != a else b, np.maximum, torch.maximum)
lerp = _lifted(_lerp, _lerp, _lerp_tensors)
real = _lifted(float, float, lambda test: test.to(widest_float(test.device)))
negation = _lifted(operator.not_, operator.not_, torch.logical_not)


def where(test: Value, then: Value, otherwise: Value) -> Value:
    if isinstance(test, Tensor):
        return torch.where(*_tensors((test, then, otherwise)))
    return then if test else otherwise


def entry(table: tuple[tuple[Value, ...], ...] | str, row: float, column: float) -> Value:
    """A table's number in the nearest row that it has. A preset has no numbers."""
    if isinstance(table, str) or math.isnan(row):
        return math.nan
    return table[int(min(max(row, 0), len(table) - 1))][int(column)]


def or_nan(option: Value) -> Value:
    """An optional option as a number. A step that would use its None has been refused, so this never shows."""
    return math.nan if option is None else option


def only_where(test: Value, value: Value) -> Value:
    """`value`, with no gradient flowing back to it from where `test` fails, so that none of it is NaN."""
    if isinstance(test, Tensor) and isinstance(value, Tensor) and value.requires_grad:
        return torch.where(test, value, value.detach())
    return value


def anywhere(test: Tensor, level: str) -> Tensor:
    """Whether a test holds anywhere within each value of a level that it is finer than."""
    return test.any() if level == "tensor" else test.any(REDUCED_AXES[level], keepdim=True)


def fit(value: Value, like: Tensor) -> Value:
    """A scalar as an operand of `like`. Some of torch's operators raise for a number that overflows."""
    if type(value) is not float and isinstance(value, Tensor):
        return value.to(like.dtype)
    if abs(value) > _FLOAT32_MAX and like.dtype == torch.float32:
        return math.copysign(math.inf, value)
    return value


def tensor(value: Value, like: Tensor) -> Tensor:
    """A scalar as a tensor that goes with `like`."""
    if isinstance(value, Tensor):
        return value if value.dtype == torch.bool else value.to(like.dtype)
    return _constant(value, like.dtype, like.device)


def spread(value: Value, like: Tensor, level: str) -> Tensor:
    """A new tensor of `level` that repeats `value`."""
    return tensor(value, like).expand(level_shape(like.shape, level)).clone()


def _extreme(reduce: Callable[..., Tensor], of_none: float) -> Callable[..., Tensor]:
    def apply(value: Tensor, **axis: Any) -> Tensor:
        return reduce(value, **axis) if value.numel() else value.sum(**axis).fill_(of_none)

    return apply


# Unlike torch's, these reductions take an empty shard too.
amax = _extreme(torch.amax, -math.inf)
amin = _extreme(torch.amin, math.inf)

# torch.norm adds its terms one after another, so it drifts on long runs, and is slow across rows. torch.sum
# does neither, but needs the squares in memory. Norms of short contiguous runs, summed, have neither fault.
_SHORT_RUN = 4096


def sum_of_squares(value: Tensor, axis: int | None = None) -> Tensor:
    if axis is not None:
        if axis == -1 and 16 < value.shape[-1] <= _SHORT_RUN and value.stride(-1) == 1:
            norms: Tensor = torch.linalg.vector_norm(value, dim=-1, keepdim=True)
            return norms.square_()
        return value.mul(value).sum(axis, keepdim=True)
    if value.numel() <= _SHORT_RUN or not value.is_contiguous():
        return value.mul(value).sum()
    flat = value.view(-1)
    whole = flat.numel() // _SHORT_RUN * _SHORT_RUN
    total: Tensor = torch.linalg.vector_norm(flat[:whole].view(-1, _SHORT_RUN), dim=-1).square_().sum()
    return total if whole == flat.numel() else total + flat[whole:].square().sum()
