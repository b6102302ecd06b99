"""The meaning of the operations on whole matrices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from optdsl.interpret.arithmetic import REDUCTIONS, Array
from optdsl.ir import Matrix


class Value(NamedTuple):
    """`precision` is that of a matrix: "work", or a narrower one. A number or a truth value has none."""

    data: Any
    precision: str | None = None


class Chooser(Protocol):
    def __call__(self, name: str, matrix: Array) -> Sequence[Array]:
        """One of the right results of a decomposition, or of "order", for one finite matrix."""


class Manner(NamedTuple):
    """What the language leaves open. With `exact`, nothing is rounded to a narrower precision.

    With `overflows`, the arrays of a parameter that is stepped in float32 overflow and underflow as that does.
    """

    exact: bool = False
    choose: Chooser | None = None
    overflows: bool = False


def rounded(data: Any, operands: Sequence[Value], manner: Manner) -> Value:
    precisions = {each.precision for each in operands} - {None}
    precision = precisions.pop() if len(precisions) == 1 else "work"
    if np.asarray(data).dtype == np.bool_:
        return Value(data)
    return Value(data if manner.exact else _ROUNDINGS[precision](data), precision)


def apply(node: Matrix, operands: Sequence[Value], batch: tuple[int, ...], manner: Manner) -> Value:
    arrays = [each.data for each in operands]
    match node.name:
        case "at_level":
            return operands[0]
        case "item":
            return Value(*arrays[0][node.number])
        case "eigh" | "qr" | "svd":
            return Value([Value(each, "work") for each in _factors(node.name, arrays[0], manner)])
        case "order":
            return Value(_factors(node.name, np.nan_to_num(arrays[0]), manner)[0].astype(int))
        case "bfloat16" | "float16":
            return rounded(arrays[0], [Value(None, node.name)], manner)
        case "expand" | "eye":
            sides = int(arrays[-2 if node.name == "expand" else 0]), int(arrays[-1])
            data = np.broadcast_to(arrays[0] if node.name == "expand" else np.eye(sides[0]), (*batch, *sides))
        case "take":
            data = np.take_along_axis(arrays[0], arrays[1] if node.number == -1 else _swapped(arrays[1]), node.number)
        case name if name in REDUCTIONS:
            data = _total(name, arrays[0], node.number or (-2, -1))
        case name:
            data = _OPERATIONS[name](*arrays)
    return rounded(data, operands, manner)


def decompose(name: str, x: Array) -> Sequence[Array]:
    """Each vector's largest entry is positive. `qr` gives only q, with the signs that leave r's diagonal positive."""
    if name == "order":
        return [np.argsort(-x, kind="stable")]
    if name == "qr":
        q, r = np.linalg.qr(x)
        return [q * np.where(np.diag(r) < 0, -1, 1)]
    if name == "eigh":
        values, vectors = np.linalg.eigh(x)
        return values[None, ::-1], (vectors * _signs(vectors))[:, ::-1]
    u, values, vh = np.linalg.svd(x, full_matrices=False)
    return u * _signs(u), values[None], vh.T * _signs(u)


def _signs(vectors: Array) -> Array:
    peaks = np.take_along_axis(vectors, abs(vectors).argmax(0, keepdims=True), 0) if vectors.size else 1
    return np.where(np.less(peaks, 0), -1, 1)


def _factors(name: str, batch: Array, manner: Manner) -> list[Array]:
    """Those of a matrix that is not finite are NaN."""

    def of(x: Array) -> Sequence[Array]:
        if np.isfinite(x).all():
            return (manner.choose or decompose)(name, x)
        return [np.full(each.shape, np.nan) for each in decompose(name, np.zeros(x.shape))]

    results = zip(*(of(batch[index]) for index in np.ndindex(batch.shape[:-2])), strict=True)
    return [np.reshape(each, (*batch.shape[:-2], *each[0].shape)) for each in results]


def _total(name: str, x: Array, axis: Any) -> Any:
    """A norm is taken of values that are scaled by a power of two, so that its squares stay in range."""
    peak = np.abs(x).max(axis, keepdims=True, initial=0.0)
    scale = np.ldexp(0.5, np.frexp(peak)[1]) if name in ("norm", "rms") else 1.0
    total = x / scale
    for each in np.atleast_1d(axis):
        total = REDUCTIONS[name](total, int(each))
    return total * scale


def _solved(triangle: Array, known: Array) -> Array:
    """The solution for each matrix. It is NaN where an operand is not finite, or the diagonal has a zero."""
    is_finite = np.isfinite(np.concatenate([triangle, known], -1)).all((-2, -1))
    is_sound = (is_finite & triangle.diagonal(0, -2, -1).all(-1))[..., None, None]
    result, size = np.zeros(known.shape), triangle.shape[-1]
    for row in (slice(at, at + 1) for at in reversed(range(size))):
        result[..., row, :] = (known[..., row, :] - triangle[..., row, :] @ result) / triangle[..., row, row]
    return np.where(is_sound, result, np.nan)


def _swapped(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _to_bfloat16(x: Array) -> Array:
    """To the nearest, and on a tie the even one, by way of float32 as torch does."""
    single = np.asarray(x, np.float32)
    bits = single.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(single), np.nan, rounded).astype(np.float64)


_ROUNDINGS: dict[str | None, Callable[[Array], Array]] = {
    "work": np.asarray,
    "bfloat16": _to_bfloat16,
    "float16": lambda x: np.asarray(x, np.float32).astype(np.float16).astype(np.float64),
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "transpose": _swapped,
    "upper": np.triu,
    "solve_upper": lambda x, b: _solved(np.triu(x), b),
    # With its equations and its unknowns in reverse order, a lower triangle is an upper one.
    "solve_lower": lambda x, b: np.flip(_solved(np.flip(np.tril(x), (-2, -1)), np.flip(b, -2)), -2),
    "product": np.matmul,
    "add_product": lambda beta, base, alpha, left, right: beta * base + alpha * (left @ right),
    "first_columns": lambda x, count: x[..., : max(0, int(count))],
}
