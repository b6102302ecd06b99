"""Runs the C kernels on shards, a round at a time."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from optdsl.runtime.launch.c import CLauncher, Kernel
from optdsl.runtime.launch.work import Batch, Partials, Work
from optdsl.runtime.ops import level_shape


class CRoundsLauncher(CLauncher):
    def _kernels(self) -> list[Kernel]:
        self._kernel = PausingKernel(self.work)
        return [self._kernel]

    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        self.bind(batch)
        return self._kernel.run_rounds()


class PausingKernel(Kernel):
    """Every tensor is shared among the threads, so its buffers outlive each call."""

    def __init__(self, work: Work) -> None:
        super().__init__(work, list(range(len(work.shapes))), batched=False)
        self._work = work
        self._library.optdsl_totals_offset.restype = ctypes.c_int64
        self._partials: list[Partials] = []

    def share(self, count: int, threads: int) -> None:
        super().share(self.call.count, threads)
        self.run(0, 0)
        self._partials = []
        number = 0
        for each in self._work.variant.rounds:
            folds = enumerate(each.folds, number)
            self._partials.append(
                {fold.name: self._totals(at, fold.level) for at, fold in folds if self._work.holds(fold.guard)}
            )
            number += len(each.folds)

    def run_rounds(self) -> Iterator[Partials]:
        first = 0
        for each, partials in zip(self._work.variant.rounds, self._partials, strict=True):
            self.run(first, first + each.loops)
            first += each.loops
            yield partials

    def _totals(self, fold: int, level: str) -> list[Tensor]:
        """For each tensor, in the bucket's order, a view of where a fold leaves its totals."""
        dtype = torch.float64 if level == "tensor" else self._work.precision.work
        views = {}
        for row, member in enumerate(self._members.tolist()):
            start = self._library.optdsl_totals_offset(ctypes.byref(self.call), row, fold)
            count = 1 if level == "tensor" else math.prod(level_shape(self._work.shapes[member], level))
            views[member] = self._scratch[start : start + count * dtype.itemsize].view(dtype)
        return [views[member] for member in sorted(views)]
