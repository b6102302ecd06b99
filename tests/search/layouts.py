"""Tensors in random layouts, with guard values around each."""

import torch

GUARD = 77.0


class Layouts:
    def __init__(self, rng):
        self._rng, self._guarded = rng, []

    def embed(self, values, plain=False):
        """A copy of `values` somewhere in a larger allocation."""
        order, gaps = list(range(values.ndim)), [0] * values.ndim
        if not plain and self._rng.random() < 0.5:
            self._rng.shuffle(order)
            gaps = [self._rng.choice([0, 0, 0, 1]) for _ in order]
        strides, reach = [0] * values.ndim, 1
        for axis in reversed(order):
            strides[axis], reach = reach, reach * (values.shape[axis] + gaps[axis])
        offset = self._rng.randint(1, 17)
        base = values.new_full((offset + reach + 16,), GUARD)
        is_guard = torch.ones_like(base, dtype=torch.bool)
        is_guard.as_strided(values.shape, strides, offset).fill_(False)
        self._guarded.append((base, is_guard))
        return base.as_strided(values.shape, strides, offset).copy_(values)

    def guards_stand(self):
        return all((base[is_guard] == GUARD).all() for base, is_guard in self._guarded)
