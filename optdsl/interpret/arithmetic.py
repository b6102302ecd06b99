"""The operators and reductions, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _lerp(start: Array, end: Array, weight: Array) -> Any:
    """Measures from the nearer end, so that both ends are exact."""
    return np.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _entry(table: Array, row: Array, column: Array) -> Any:
    return np.nan if np.isnan(row) or not table.size else table[int(np.clip(row, 0, len(table) - 1)), int(column)]


OPERATORS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sign": lambda x: 1.0 * (x > 0) - 1.0 * (x < 0),
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "atan2": np.arctan2,
    "lerp": _lerp,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "real": lambda x: x.astype(np.float64),
    "entry": _entry,
}


def _sum(x: Array, axis: int | None) -> Any:
    return np.sum(x, axis, keepdims=axis is not None)


def _mean(x: Array, axis: int | None) -> Any:
    return _sum(x, axis) / (x.size if axis is None else x.shape[axis])


REDUCTIONS: dict[str, Callable[[Array, int | None], Any]] = {
    "sum": _sum,
    "mean": _mean,
    "rms": lambda x, axis: np.sqrt(_mean(x * x, axis)),
    "norm": lambda x, axis: np.sqrt(_sum(x * x, axis)),
    "amax": lambda x, axis: np.max(x, axis, keepdims=axis is not None, initial=-np.inf),
    "amin": lambda x, axis: np.min(x, axis, keepdims=axis is not None, initial=np.inf),
}


def in_float32_range(x: Array) -> Array:
    """Makes infinite what is too large for float32, and zero what is too small. The rest keeps all its digits."""
    if x.dtype != np.float64:
        return x
    narrow = x.astype(np.float32)
    is_lost = np.isinf(narrow) | ((narrow == 0) & (x != 0))
    return np.where(is_lost, narrow, x) if is_lost.any() else x
