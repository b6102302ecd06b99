"""Lays out the table of some tensors, and the scratch memory that its entries point into."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends import table
from optdsl.runtime.backends.base import Ints, Work
from optdsl.runtime.backends.triton import layout, reductions
from optdsl.runtime.backends.triton.pipeline import Buffer, Kernel
from optdsl.runtime.backends.triton.tiling import LOOP_SHAPES, Tilings
from optdsl.runtime.model.rule import Level

# Whether a level varies with the matrix, the row and the column.
_AXES = {
    "tensor": (False, False, False),
    "matrix": (True, False, False),
    "row": (True, True, False),
    "column": (True, False, True),
    "element": (True, True, True),
}
_ALIGNMENT, _FIELDS = layout.ALIGNMENT.value, table.FIELDS


class Combining(NamedTuple):
    """The reductions of one round that share an operator: where their entries start, and the programs for each."""

    operator: str
    starts: Ints
    programs: Ints


class Table:
    """The entries that kernels read, and the layout of the scratch: one round's partials, then totals and buffers."""

    def __init__(
        self, work: Work, tilings: Mapping[int, Tilings], rounds: Sequence[Sequence[Kernel]], fields: int
    ) -> None:
        """`tilings` names the tensors by their lanes. `rounds` holds only what is in use."""
        self._work = work
        self._entries, self._axes = table.entries_of(work, list(tilings), fields)
        self._entries[:, table.SPARE] = list(map(_strips, tilings.values()))
        self.sizes = self._entries[:, : table.WHOLE_BATCH]
        self._sweeps = np.array([(each.reducing.programs, each.plain.programs) for each in tilings.values()], np.int64)
        self._itemsize = work.slots.work.itemsize
        self.starts = np.arange(0, self._entries.size, self._entries.shape[1], dtype=np.int64)
        self._buffers = slice(table.STEP + len(work.slots.all), _FIELDS + fields)
        self._reduction_entries = np.empty((0, 4), np.int64)

        self.scratch_bytes = max(map(self._place_partials, rounds))
        self.combinings = [self._place_totals(kernels) for kernels in rounds]
        for kept in (kept for kernels in rounds for kernel in kernels for kept in kernel.keeps):
            itemsize = 8 if kept.level == "tensor" else self._itemsize
            self._entries[:, _FIELDS + kept.field] = self._allocate(self._count(kept.level) * itemsize)
        maps = self._entries[:, table.PARAM_AXES : table.SPARE]
        maps[:] = 2 * maps + self._entries.size + self._reduction_entries.size

    def programs(self, kernel: Kernel) -> Ints:
        """For each tensor, the programs of a loop along each of the three axes."""
        if kernel.level == "element":
            return self._sweeps[:, int(kernel.is_plain)]
        return np.where(_AXES[kernel.level], -(-self.sizes // np.array(LOOP_SHAPES[kernel.level].sizes)), 1)

    def filled(self, present: Ints, words: Ints, scratch: int) -> Ints:
        """The table for one step, given the `words` of the tensors that are `present` and the scratch's address."""
        entries, reduction_entries = self._entries.copy(), self._reduction_entries.copy()
        table.write_words(entries, present, words, self._work)
        entries[:, self._buffers] += scratch
        reduction_entries[:, : reductions.PARTS.value] += scratch
        return np.concatenate([entries, reduction_entries, self._axes], axis=None)

    def totals_in(self, scratch: Tensor, reduction: Buffer, present: Ints) -> Sequence[Tensor]:
        starts, counts = self._entries[present, _FIELDS + reduction.field], self._count(reduction.level)[present]
        return table.views_in(scratch, starts, counts, torch.float64)

    def _count(self, level: Level) -> Ints:
        counts: Ints = np.where(_AXES[level], self.sizes, 1).prod(axis=1)
        return counts

    def _parts(self, kernel: Kernel, reduction: Buffer) -> Ints:
        parts: Ints = np.where(_AXES[reduction.level], 1, self.programs(kernel)).prod(axis=1)
        return parts

    def _allocate(self, sizes: Ints) -> Ints:
        offsets, self.scratch_bytes = _packed(sizes, self.scratch_bytes)
        return offsets

    def _place_partials(self, kernels: Sequence[Kernel]) -> int:
        end = 0
        for kernel in kernels:
            for reduction in kernel.reductions:
                parts = self._parts(kernel, reduction)
                sizes = np.where(parts == 1, 0, parts) * self._count(reduction.level) * self._itemsize
                self._entries[:, _FIELDS + reduction.field + 1], end = _packed(sizes, end)
        return end

    def _place_totals(self, kernels: Sequence[Kernel]) -> list[Combining]:
        by_operator: dict[str, list[tuple[Kernel, Buffer]]] = {}
        for kernel in kernels:
            for reduction in kernel.reductions:
                by_operator.setdefault(reduction.operator, []).append((kernel, reduction))
        return [self._pack_totals(*each) for each in by_operator.items()]

    def _pack_totals(self, operator: str, alike: Sequence[tuple[Kernel, Buffer]]) -> Combining:
        first_word = self._entries.size + self._reduction_entries.size
        blocks = []
        for kernel, reduction in alike:
            field, width = _FIELDS + reduction.field, self._count(reduction.level)
            totals = self._entries[:, field] = self._allocate(8 * width)
            parts = self._parts(kernel, reduction)
            # A total of one part is written in place, which the kernel tells from the two addresses being equal.
            self._entries[parts == 1, field + 1] = totals[parts == 1]
            blocks.append(np.stack([self._entries[:, field + 1], totals, parts, width], 1)[parts != 1])
        entries = np.concatenate(blocks)
        self._reduction_entries = np.concatenate([self._reduction_entries, entries])
        is_deep = entries[:, reductions.PARTS.value] > reductions.FEW_PARTS.value
        lanes = np.where(is_deep, reductions.DEEP_WIDTH.value, reductions.SHALLOW_WIDTH.value)
        starts = first_word + np.arange(0, entries.size, entries.shape[1], dtype=np.int64)
        programs = -(-entries[:, reductions.WIDTH.value] // lanes)
        return Combining(operator, starts, programs)


def _strips(tilings: Tilings) -> int:
    numbers = tilings.reducing.tiles, tilings.plain.tiles, tilings.plain.fold
    return sum(number << at * layout.STRIP_BITS.value for at, number in enumerate(numbers))


def _packed(sizes: Ints, start: int) -> tuple[Ints, int]:
    """The aligned offsets of blocks that follow each other from `start`, and where they end."""
    padded = -(-sizes // _ALIGNMENT) * _ALIGNMENT
    ends = start + np.cumsum(padded)
    return ends - padded, int(ends[-1])
