"""Has the interpreter follow an optimizer's decompositions, once it has checked them.

Where values are equal or close, many bases and orders are right, and rounding decides between them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from optdsl.interpret import Array
from optdsl.interpret.matrices import decompose
from optdsl.runtime import decompositions

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}


class _Choice(NamedTuple):
    matrix: Array
    factors: list[Array]
    tolerance: float


class Choices:
    def __init__(self) -> None:
        self._made: dict[tuple[str, tuple[int, ...]], list[_Choice]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        real = decompositions.decompose

        def noting(name: str, x: torch.Tensor) -> Sequence[torch.Tensor]:
            factors = real(name, x)
            for matrix, *own in zip(
                *(each.detach().flatten(0, 1).double().cpu().numpy() for each in (x, *factors)), strict=True
            ):
                choice = _Choice(matrix.copy(), [each.copy() for each in own], _TOLERANCE.get(x.dtype, 1e-2))
                self._made.setdefault((name, matrix.shape), []).append(choice)
            return factors

        with mock.patch.object(decompositions, "decompose", noting):
            yield

    def __call__(self, name: str, matrix: Array) -> Sequence[Array]:
        """The optimizer's result for the nearest matrix if that is a right one for this, or else the interpreter's."""
        made = self._made.get((name, matrix.shape), [])
        nearest = min(made, key=lambda each: abs(each.matrix - matrix).max(initial=0.0), default=None)
        is_right = nearest is not None and _error(name, matrix, nearest.factors) <= nearest.tolerance
        return nearest.factors if nearest and is_right else decompose(name, matrix)


def _error(name: str, x: Array, factors: Sequence[Array]) -> float:
    """How far the factors are from their definition. Errors in values count against the largest."""
    scale = max(np.linalg.norm(x), np.finfo(np.float32).tiny)
    if name == "order":
        order = factors[0][0].astype(int)
        return float(np.diff(x[0, order]).max(initial=0.0) / scale) if sorted(order) == list(range(x.size)) else np.inf
    if name == "qr":
        [q], r = factors, np.triu(factors[0].T @ x)
        np.fill_diagonal(r, abs(np.diag(r)))
        bases, values, rebuilt = [q], np.zeros((1, 1)), q @ r
    elif name == "eigh":
        (values, vectors), x = factors, np.tril(x) + np.tril(x, -1).T
        bases, rebuilt = [vectors], (vectors * values) @ vectors.T
    else:
        u, values, v = factors
        bases, rebuilt = [u, v], (u * values) @ v.T
    skews = (abs(each.T @ each - np.eye(each.shape[1])).max(initial=0.0) for each in bases)
    return float(max(*skews, abs(rebuilt - x).max(initial=0.0) / scale, np.diff(values).max(initial=0.0) / scale))
