"""The part of a tensor that this rank holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.rule import Reduction


@dataclass(frozen=True)
class Peers:
    """The ranks along one axis of a mesh, and the kind of device on which they communicate."""

    group: Any
    device_type: str


@dataclass(frozen=True)
class Shard:
    """A box within the whole tensor. It may be empty."""

    whole: tuple[int, ...]
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    # For each mesh axis that splits the tensor: the axis that it splits, and the ranks that hold the parts.
    cuts: tuple[tuple[int, Peers], ...]

    def as_pairs(self) -> Shard:
        """The same shard of a complex tensor that is seen as pairs of reals."""
        return replace(self, whole=(*self.whole, 2), shape=(*self.shape, 2), offsets=(*self.offsets, 0))

    def peers_for(self, reduction: Reduction) -> tuple[Peers, ...]:
        """Who holds the rest of a reduction's terms. Along an axis that it doesn't reduce, others hold other values."""
        roles = {len(self.whole) - 1: "columns", len(self.whole) - 2: "rows"}
        return tuple(peers for axis, peers in self.cuts if roles.get(axis, "batch") in reduction.reduces)

    @property
    def splits_matrices(self) -> bool:
        return any(axis >= len(self.whole) - 2 for axis, _ in self.cuts)

    @property
    def first_index(self) -> int:
        """The row-major index of its first element in the whole tensor."""
        return sum(offset * math.prod(self.whole[axis + 1 :]) for axis, offset in enumerate(self.offsets))

    @property
    def is_one_run(self) -> bool:
        """Whether its elements follow each other in the whole tensor's row-major order."""
        first = next((axis for axis, size in enumerate(self.shape) if size > 1), len(self.shape))
        return 0 in self.shape or self.shape[first + 1 :] == self.whole[first + 1 :]

    def indices(self, device: torch.device) -> Tensor:
        """The row-major index of each of its elements in the whole tensor."""
        dtype = torch.int32 if math.prod(self.whole) < 2**31 else torch.int64
        index = torch.zeros((), dtype=dtype, device=device)
        for whole, size, offset in zip(self.whole, self.shape, self.offsets, strict=True):
            index = index[..., None] * whole + torch.arange(offset, offset + size, dtype=dtype, device=device)
        return index

    def cut_from(self, whole: Tensor) -> Tensor:
        for axis, (size, offset) in enumerate(zip(self.shape, self.offsets, strict=True)):
            whole = whole.narrow(axis, offset, size)
        return whole
