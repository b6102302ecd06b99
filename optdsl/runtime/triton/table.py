"""Lays out the table of some tensors, and the scratch memory that its entries point into."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from optdsl.runtime.launch.work import Work
from optdsl.runtime.triton import layout
from optdsl.runtime.triton.pipeline import Kernel, Level, Reduced
from optdsl.runtime.triton.tiling import LOOP_SHAPES, Tiling

Ints = NDArray[np.int64]

# Whether a level varies with the matrix, the row and the column.
_AXES = {
    "tensor": (False, False, False),
    "matrix": (True, False, False),
    "row": (True, True, False),
    "column": (True, False, True),
    "element": (True, True, True),
}
_ALIGNMENT, _FIELDS = layout.ALIGNMENT.value, layout.FIELDS.value


@dataclass(frozen=True)
class Totals:
    """The reductions of one round that share an operator. Their totals lie together, in these bytes of scratch."""

    operator: str
    in_scratch: slice
    # Where each reduction's entry starts in the table, and how many programs combine it.
    starts: Ints
    programs: Ints


class Table:
    """Scratch holds one round's partials, which the next round's replace, and then the totals and buffers."""

    def __init__(
        self, work: Work, tilings: Mapping[int, Tiling], rounds: Sequence[Sequence[Kernel]], fields: int
    ) -> None:
        """`tilings` names the tensors by their position in `work`. `rounds` holds only what is in use."""
        self.sizes = np.array([work.as_matrices(work.shapes[index]) for index in tilings], np.int64)
        self._spans = np.array([tiling.span for tiling in tilings.values()], np.int64)
        self._itemsize = work.precision.work.itemsize
        self._entries = np.stack([_entry(work, *each, fields) for each in tilings.items()])
        self.starts = np.arange(0, self._entries.size, self._entries.shape[1], dtype=np.int64)
        self._buffers = slice(_FIELDS + 2 + len(work.variant.states), _FIELDS + fields)
        self._reduction_entries = np.empty((0, 4), np.int64)

        self.scratch_bytes = max(map(self._place_partials, rounds))
        self.totals = [self._place_totals(kernels) for kernels in rounds]
        for kept in (kept for kernels in rounds for kernel in kernels for kept in kernel.keeps):
            itemsize = 8 if kept.level == "tensor" else self._itemsize
            self._entries[:, _FIELDS + kept.field] = self._allocate(self._count(kept.level) * itemsize)

    def programs(self, level: Level) -> Ints:
        """For each tensor, the programs of a loop along each of the three axes."""
        spans = self._spans if level == "element" else np.array(LOOP_SHAPES[level].sizes)
        return np.where(_AXES[level], -(-self.sizes // spans), 1)

    def filled(self, addresses: Ints, scratch: int) -> Ints:
        """The words for one step. Each row of `addresses` has a tensor's `step`, and then its slots."""
        entries, reduction_entries = self._entries.copy(), self._reduction_entries.copy()
        entries[:, layout.STEP.value : self._buffers.start] = addresses
        entries[:, self._buffers] += scratch
        reduction_entries[:, : layout.PARTS.value] += scratch
        return np.concatenate([entries, reduction_entries], axis=None)

    def spans_of(self, reduction: Reduced) -> list[tuple[int, int]]:
        """For each tensor, the bytes of scratch at which a reduction's totals start and end."""
        starts = self._entries[:, _FIELDS + reduction.field]
        return list(zip(starts.tolist(), (starts + 8 * self._count(reduction.level)).tolist(), strict=True))

    def _count(self, level: Level) -> Ints:
        counts: Ints = np.where(_AXES[level], self.sizes, 1).prod(axis=1)
        return counts

    def _parts(self, kernel: Kernel, reduction: Reduced) -> Ints:
        parts: Ints = np.where(_AXES[reduction.level], 1, self.programs(kernel.level)).prod(axis=1)
        return parts

    def _allocate(self, sizes: Ints) -> Ints:
        offsets, self.scratch_bytes = _packed(sizes, self.scratch_bytes)
        return offsets

    def _place_partials(self, kernels: Sequence[Kernel]) -> int:
        end = 0
        for kernel in kernels:
            for reduction in kernel.reductions:
                sizes = self._parts(kernel, reduction) * self._count(reduction.level) * self._itemsize
                self._entries[:, _FIELDS + reduction.field + 1], end = _packed(sizes, end)
        return end

    def _place_totals(self, kernels: Sequence[Kernel]) -> list[Totals]:
        by_operator: dict[str, list[tuple[Kernel, Reduced]]] = {}
        for kernel in kernels:
            for reduction in kernel.reductions:
                by_operator.setdefault(reduction.operator, []).append((kernel, reduction))
        return [self._pack_totals(*each) for each in by_operator.items()]

    def _pack_totals(self, operator: str, reductions: Sequence[tuple[Kernel, Reduced]]) -> Totals:
        first_byte, first_word = self.scratch_bytes, self._entries.size + self._reduction_entries.size
        blocks = []
        for kernel, reduction in reductions:
            field, width = _FIELDS + reduction.field, self._count(reduction.level)
            totals = self._entries[:, field] = self._allocate(8 * width)
            blocks.append(np.stack([self._entries[:, field + 1], totals, self._parts(kernel, reduction), width], 1))
        entries = np.concatenate(blocks)
        self._reduction_entries = np.concatenate([self._reduction_entries, entries])
        is_deep = entries[:, layout.PARTS.value] > layout.FEW_PARTS.value
        lanes = np.where(is_deep, layout.DEEP_WIDTH.value, layout.SHALLOW_WIDTH.value)
        starts = first_word + np.arange(0, entries.size, entries.shape[1], dtype=np.int64)
        programs = -(-entries[:, layout.WIDTH.value] // lanes)
        return Totals(operator, slice(first_byte, self.scratch_bytes), starts, programs)


def _entry(work: Work, index: int, tiling: Tiling, fields: int) -> Ints:
    """In the order of `layout`, with 0 for each address."""
    shape = work.whole(index)
    *batch, rows, columns = (1, 1, *shape)
    whole = (math.prod(batch), rows, columns, work.first_index(index))
    header = (*work.as_matrices(work.shapes[index]), *whole, tiling.tiles, work.streams[index], 0)
    return np.array([*header, *[0] * fields, *(shape[axis] for axis in work.variant.shape_axes)], np.int64)


def _packed(sizes: Ints, start: int) -> tuple[Ints, int]:
    """The aligned offsets of blocks that follow each other from `start`, and where they end."""
    padded = -(-sizes // _ALIGNMENT) * _ALIGNMENT
    ends = start + np.cumsum(padded)
    return ends - padded, int(ends[-1])
