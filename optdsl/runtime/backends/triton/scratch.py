"""Lays out the table of some tensors, and the scratch memory that its entries point into."""

from collections.abc import Mapping, Sequence
from itertools import chain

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

# For each operator among a round's reductions: where their entries start, and the programs that combine each.
Combining = dict[str, tuple[Ints, Ints]]


class Table:
    """The entries that kernels read, and the layout of the scratch: buffers and totals, then one round's partials."""

    def __init__(
        self, work: Work, tilings: Mapping[int, Tilings], rounds: Sequence[Sequence[Kernel]], fields: int
    ) -> None:
        """`tilings` names the tensors by their lanes. `rounds` holds only what is in use."""
        self.work, self.tilings, self.fields = work, tilings, fields
        self._entries, self._axes = table.entries_of(work, list(tilings), fields)
        self._entries[:, table.SPARE] = list(map(_strips, tilings.values()))
        self.sizes = self._entries[:, : table.WHOLE_BATCH]
        self._sweeps = np.array([(each.reducing.programs, each.plain.programs) for each in tilings.values()], np.int64)
        self.starts = np.arange(0, self._entries.size, self._entries.shape[1], dtype=np.int64)
        self._buffers = slice(table.STEP + len(work.slots.all), _FIELDS + fields)
        self._reduction_entries = np.empty((0, 4), np.int64)

        self.scratch_bytes = 0
        for buffer in (each for kernel in chain(*rounds) for each in (*kernel.keeps, *kernel.reductions)):
            itemsize = 8 if buffer.operator or buffer.level == "tensor" else work.slots.work.itemsize
            sizes = self._count(buffer.level) * itemsize
            self._entries[:, _FIELDS + buffer.field], _ = self._allocate(sizes, self.scratch_bytes)
        partials_start = self.scratch_bytes
        self.combinings = [self._place_partials(kernels, partials_start) for kernels in rounds]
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
        table.write_words(entries, present, words, self.work)
        entries[:, self._buffers] += scratch
        reduction_entries[:, : reductions.PARTS.value] += scratch
        return np.concatenate([entries, reduction_entries, self._axes], axis=None)

    def totals_in(self, scratch: Tensor, reduction: Buffer, present: Ints) -> Sequence[Tensor]:
        starts, counts = self._entries[present, _FIELDS + reduction.field], self._count(reduction.level)[present]
        return table.views_in(scratch, starts, counts, torch.float64)

    def _count(self, level: Level) -> Ints:
        counts: Ints = np.where(_AXES[level], self.sizes, 1).prod(axis=1)
        return counts

    def _allocate(self, sizes: Ints, start: int) -> tuple[Ints, int]:
        """Gives the aligned offsets of blocks that follow each other from `start`, and where they end."""
        padded = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        ends = start + np.cumsum(padded)
        self.scratch_bytes = max(self.scratch_bytes, int(ends[-1]))
        return ends - padded, int(ends[-1])

    def _place_partials(self, kernels: Sequence[Kernel], start: int) -> Combining:
        """Lays out one round's partials from `start`, and adds the entries of the reductions that need combining."""
        blocks: dict[str, list[Ints]] = {}
        for kernel in kernels:
            for reduction in kernel.reductions:
                totals, width = self._entries[:, _FIELDS + reduction.field], self._count(reduction.level)
                parts = np.where(_AXES[reduction.level], 1, self.programs(kernel)).prod(axis=1)
                sizes = np.where(parts == 1, 0, parts) * width * self.work.slots.work.itemsize
                partials, start = self._allocate(sizes, start)
                # A total of one part is written in place, which the kernel tells from the two addresses being equal.
                self._entries[:, _FIELDS + reduction.field + 1] = np.where(parts == 1, totals, partials)
                entries = np.stack([partials, totals, parts, width], axis=1)
                blocks.setdefault(reduction.operator, []).append(entries[parts != 1])
        return {operator: self._add_reductions(np.concatenate(each)) for operator, each in blocks.items()}

    def _add_reductions(self, entries: Ints) -> tuple[Ints, Ints]:
        first_word = self._entries.size + self._reduction_entries.size
        self._reduction_entries = np.concatenate([self._reduction_entries, entries])
        is_deep = entries[:, reductions.PARTS.value] > reductions.FEW_PARTS.value
        lanes = np.where(is_deep, reductions.DEEP_WIDTH.value, reductions.SHALLOW_WIDTH.value)
        starts = first_word + np.arange(0, entries.size, entries.shape[1], dtype=np.int64)
        return starts, -(-entries[:, reductions.WIDTH.value] // lanes)


def _strips(tilings: Tilings) -> int:
    numbers = {
        layout.REDUCING_TILES.value: tilings.reducing.tiles,
        layout.PLAIN_TILES.value: tilings.plain.tiles,
        layout.FOLD.value: tilings.plain.fold,
    }
    return sum(number << at * layout.STRIP_BITS.value for at, number in numbers.items())
