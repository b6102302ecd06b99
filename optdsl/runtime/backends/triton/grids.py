"""Sorts the programs of a loop into grids. One compiled kernel runs all the programs of a grid, in one launch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from optdsl.runtime.backends.base import Ints, Work
from optdsl.runtime.backends.triton.launch import options_for
from optdsl.runtime.backends.triton.layout import ALIGNMENT, Config
from optdsl.runtime.backends.triton.pipeline import Kernel
from optdsl.runtime.backends.triton.scratch import Combining, Table
from optdsl.runtime.backends.triton.tiling import LOOP_SHAPES, Shape, Tilings
from optdsl.runtime.model.rounding import multiplier_of

_COMBINING = Shape((1, 1, 1), 128, False, False)


@dataclass(frozen=True, eq=False)
class Grid:
    """The programs of one launch, and what their kernel is compiled for. Each word of `pairs` is one program's."""

    size: int
    pairs: Ints
    config: Config
    options: dict[str, Any]


class _Maps(NamedTuple):
    """The fields of `Config` that follow from how a tensor lies in memory."""

    axes: tuple[int, int, int]
    counter: Any
    ragged: bool


@dataclass(frozen=True)
class Grids:
    """The grids for the tensors of one table."""

    work: Work
    table: Table
    tilings: Mapping[int, Tilings]
    extras: int  # The field of the first slot's extra.

    def of_kernel(self, kernel: Kernel, aligned: NDArray[np.bool_]) -> list[Grid]:
        if kernel.level == "element":
            return list(self._of_sweep(kernel, aligned))
        shape, starts = LOOP_SHAPES[kernel.level], self.table.starts
        if kernel.level == "tensor":
            lanes = shape.sizes[-1]
            starts = np.pad(starts, (0, -len(starts) % lanes), mode="edge")
            return [replace(self._grid(shape, starts, np.zeros_like(starts)), size=len(starts) // lanes)]
        owners, numbers = _numbered(self.table.programs(kernel).prod(axis=1))
        return [self._grid(shape, starts[owners], numbers)]

    def of_combining(self, combining: Combining) -> Grid:
        owners, numbers = _numbered(combining.programs)
        return self._grid(_COMBINING, combining.starts[owners], numbers)

    def _of_sweep(self, kernel: Kernel, aligned: NDArray[np.bool_]) -> Iterator[Grid]:
        """A sweep's grids. Each kind of tensor gets one for programs that move 128 bits at once, and one for others."""
        counts = self.table.programs(kernel).prod(axis=1)
        full_size = (slot.format.dtype for slot in self.work.slots.all if slot.level == "element")
        # At most 8 elements, since 16 codes for each thread would spill registers.
        vector = ALIGNMENT.value // max(2, min(dtype.itemsize for dtype in full_size))
        kinds: dict[tuple[Shape, _Maps], int] = {}
        each_kind = (
            ((each.plain if kernel.is_plain else each.reducing).shape, _maps_of(self.work, lane))
            for lane, each in self.tilings.items()
        )
        kind_numbers = np.array([kinds.setdefault(kind, len(kinds)) for kind in each_kind])
        for number, (shape, maps) in enumerate(kinds):
            owners, numbers = _numbered(np.where(kind_numbers == number, counts, 0))
            wide = aligned[owners] & (maps.axes[0] == 0) & self._hold_vectors(kernel, shape, owners, numbers, vector)
            for chosen, width in ((wide, vector), (~wide, 1)):
                if chosen.any():
                    starts = self.table.starts[owners[chosen]]
                    yield self._grid(shape, starts, numbers[chosen], width, plain=kernel.is_plain, **maps._asdict())

    def _hold_vectors(
        self, kernel: Kernel, shape: Shape, owners: Ints, numbers: Ints, vector: int
    ) -> NDArray[np.bool_]:
        """Whether each program's strip is made of whole vectors."""
        sizes, programs = self.table.sizes[owners], self.table.programs(kernel)[owners]
        whole: NDArray[np.bool_]
        if any(shape.sides):
            whole = np.zeros(len(owners), np.bool_)
        elif shape.folded:
            # Only the strip with the last element can end inside a vector.
            folds = np.array([each.plain.fold for each in self.tilings.values()])[owners]
            numel, (_, down, across) = sizes.prod(axis=1), programs.T
            last = (down - 1) * across + (numel - 1) % (folds * sizes[:, 2]) // shape.sizes[2]
            whole = (numel % vector == 0) | (numbers != last)
        else:
            whole = sizes[:, 2 if shape.has_columns else 1 if shape.has_rows else 0] % vector == 0
            if not (self.work.part.has_axes or shape.has_rows):
                # One long row is ragged in its last strip only.
                whole |= numbers < programs[:, 2] - 1
        return whole

    def _grid(self, shape: Shape, starts: Ints, numbers: Ints, vector: int = 1, **more: Any) -> Grid:
        """The grid of the programs with these entries and numbers. `more` holds further fields of its config."""
        slots = self.work.slots
        dtypes = tuple(_dtype(slot.format.dtype) for slot in slots.all[1:])
        multipliers = tuple(multiplier_of(slot.number) for slot in slots.all[1:])
        tile = *shape.sizes, shape.has_rows, shape.has_columns
        formats = tuple(str(slot.format.kernel_name) for slot in slots.all[1:])
        stochastic = self.work.rounds_floats_stochastically
        more |= {"stochastic_codes": self.work.rounds_codes_stochastically, "multipliers": multipliers}
        more |= {"folded": shape.folded, "sides": shape.sides}
        config = Config(_dtype(slots.work), dtypes, stochastic, *tile, vector, formats, self.extras, **more)
        pairs = np.stack([starts, numbers], axis=1).astype(np.int32).view(np.int64).ravel()
        threads = shape.threads
        if vector > 1:
            # Each thread needs a whole vector. A float64 takes two registers, so more than four of them may spill.
            size = math.prod(shape.sizes)
            threads = min(max(threads, size // 4 if slots.work == torch.float64 else 0), size // vector)
        # Registers run short with two tensors for each slot, or with an address for each 16-bit value.
        is_crowded = bool(slots.extras) or (config.vector == 1 and slots.param.format.dtype.itemsize == 2)
        return Grid(len(pairs), pairs, config, options_for(threads, is_crowded))


def _dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _maps_of(work: Work, lane: int) -> _Maps:
    """Describes a tensor's walk. It counts in 32 bits if it can, which a GPU divides several times as fast."""
    walk = work.walks[lane]
    counts = len(walk.param), len(walk.grad), len(walk.row_major)
    counter = tl.int64 if any(counts) and math.prod(walk.sizes) >= 2**32 else tl.uint32
    return _Maps(counts, counter, walk.sizes[2] % work.slots.block != 0)


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` programs of each `i`: every program's `i`, and its number among those."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
