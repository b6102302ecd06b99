"""Runs the C kernels on shards, a round at a time."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from optdsl.runtime.launch.c import CLauncher, Kernel
from optdsl.runtime.launch.work import Batch, Partials, Work, merged
from optdsl.runtime.ops import level_shape


class CRoundsLauncher(CLauncher):
    @cached_property
    def kernels(self) -> Sequence[PausingKernel]:
        return [PausingKernel(self.work, built, members, form.batched) for form, built, members in self._libraries()]

    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        self.bind(batch)
        return merged(kernel.run_rounds() for kernel in self.kernels)


class PausingKernel(Kernel):
    """Every tensor is shared among the threads, so its buffers outlive each call."""

    def __init__(self, work: Work, built: ctypes.CDLL, members: list[int], batched: bool) -> None:
        super().__init__(work, built, members)
        self._work, library, rounds = work, self._library, work.variant.rounds
        library.optdsl_totals_offset.restype = library.optdsl_passes_before.restype = ctypes.c_int64
        if batched:
            bounds = list(map(library.optdsl_passes_before, accumulate((each.phases for each in rounds), initial=0)))
        else:
            bounds = list(accumulate((each.loops for each in rounds), initial=0))
        self._passes = list(pairwise(bounds))
        self._reductions = [each.reductions_of(batched) for each in rounds]
        self._partials: list[Partials] = []

    def share(self, count: int, threads: int) -> None:
        super().share(self.call.count, threads)
        self.run(0, 0)
        numbers = {
            reduction: number
            for number, reduction in enumerate(reduction for reductions in self._reductions for reduction in reductions)
        }
        self._partials = [
            {
                reduction.name: self._totals(numbers[reduction], reduction.level)
                for reduction in reductions
                if self._work.holds(reduction.guard)
            }
            for reductions in self._reductions
        ]

    def run_rounds(self) -> Iterator[Partials]:
        for passes, partials in zip(self._passes, self._partials, strict=True):
            self.run(*passes)
            yield partials

    def _totals(self, reduction: int, level: str) -> dict[int, Tensor]:
        """For each tensor, a view of where a reduction leaves its totals."""
        dtype = torch.float64 if level == "tensor" else self._work.precision.work
        views = {}
        for row, member in enumerate(self._members.tolist()):
            start = self._library.optdsl_totals_offset(ctypes.byref(self.call), row, reduction)
            count = 1 if level == "tensor" else math.prod(level_shape(self._work.shapes[member], level))
            views[member] = self._scratch[start : start + count * dtype.itemsize].view(dtype)
        return views
