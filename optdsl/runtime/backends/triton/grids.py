"""Sorts the programs of a loop into grids. One compiled kernel runs all the programs of a grid, in one launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from optdsl.runtime.backends.base import Ints
from optdsl.runtime.backends.triton.launch import options_for
from optdsl.runtime.backends.triton.layout import ALIGNMENT, Config
from optdsl.runtime.backends.triton.pipeline import Kernel
from optdsl.runtime.backends.triton.scratch import Table
from optdsl.runtime.backends.triton.tiling import LOOP_SHAPES, Shape
from optdsl.runtime.model.rounding import multiplier_of


@dataclass(frozen=True, eq=False)
class Grid:
    """The programs of one launch, and what their kernel is compiled for. Each word of `pairs` is one program's."""

    size: int
    pairs: Ints
    config: Config
    options: dict[str, Any]


def grids_of(table: Table, kernel: Kernel, aligned: NDArray[np.bool_]) -> list[Grid]:
    if kernel.level == "element":
        return list(_of_sweep(table, kernel, aligned))
    shape = LOOP_SHAPES[kernel.level]
    if kernel.level == "tensor":
        lanes = shape.sizes[-1]
        starts = np.pad(table.starts, (0, -len(table.starts) % lanes), mode="edge")
        return [replace(_grid(table, shape, starts, np.zeros_like(starts)), size=len(starts) // lanes)]
    return [_grid(table, shape, *_numbered(table.starts, table.programs(kernel).prod(axis=1)))]


def combining_grid(table: Table, starts: Ints, programs: Ints) -> Grid:
    return _grid(table, Shape((1, 1, 1), 128, False, False), *_numbered(starts, programs))


def _of_sweep(table: Table, kernel: Kernel, aligned: NDArray[np.bool_]) -> Iterator[Grid]:
    """A sweep's grids. Each kind of tensor gets one for programs that move 128 bits at once, and one for others."""
    slots, counts = table.work.slots, table.programs(kernel).prod(axis=1)
    narrowest = min(slot.format.dtype.itemsize for slot in slots.all if slot.level == "element")
    # At most 8 elements, since 16 codes for each thread would spill registers.
    vector = ALIGNMENT.value // max(2, narrowest)
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for at, (lane, tilings) in enumerate(table.tilings.items()):
        shape, walk = (tilings.plain if kernel.is_plain else tilings.reducing).shape, table.work.walks[lane]
        axes = len(walk.param), len(walk.grad), len(walk.row_major)
        # A GPU divides 32-bit integers several times as fast.
        counter = tl.int64 if (any(axes) or table.work.in_rows) and math.prod(walk.sizes) >= 2**32 else tl.uint32
        ragged = walk.sizes[2] % slots.block != 0 and walk.sizes[:2] != (1, 1)
        kinds.setdefault((shape, axes, counter, ragged), []).append(at)
    for (shape, axes, counter, ragged), alike in kinds.items():
        owners, numbers = _numbered(np.array(alike), counts[alike])
        is_plain = axes[0] == 0 and not table.work.in_rows
        wide = aligned[owners] & is_plain & _hold_vectors(table, kernel, shape, owners, numbers, vector)
        more = {"axes": axes, "counter": counter, "ragged": ragged, "plain": kernel.is_plain}
        for chosen, width in ((wide, vector), (~wide, 1)):
            if chosen.any():
                yield _grid(table, shape, table.starts[owners[chosen]], numbers[chosen], width, **more)


def _hold_vectors(table: Table, kernel: Kernel, shape: Shape, owners: Ints, numbers: Ints, vector: int) -> Any:
    """Whether each program's strip is made of whole vectors."""
    if any(shape.sides):
        return False
    sizes, (_, down, across) = table.sizes[owners], table.programs(kernel)[owners].T
    if shape.folded:
        # Only the strip with the last element can end inside a vector.
        folds = np.array([each.plain.fold for each in table.tilings.values()])[owners]
        numel = sizes.prod(axis=1)
        last = (down - 1) * across + (numel - 1) % (folds * sizes[:, 2]) // shape.sizes[2]
        return (numel % vector == 0) | (numbers != last)
    whole = sizes[:, 2 if shape.has_columns else 1 if shape.has_rows else 0] % vector == 0
    # One long row is ragged in its last strip only.
    return whole if table.work.part.has_axes or shape.has_rows else whole | (numbers < across - 1)


def _grid(table: Table, shape: Shape, starts: Ints, numbers: Ints, vector: int = 1, **more: Any) -> Grid:
    """The grid of the programs with these entries and numbers. `more` holds further fields of its config."""
    work, slots = table.work, table.work.slots
    dtypes = tuple(_dtype(slot.format.dtype) for slot in slots.all[1:])
    formats = tuple(str(slot.format.kernel_name) for slot in slots.all[1:])
    multipliers = tuple(multiplier_of(slot.number) for slot in slots.all[1:])
    matrices, rows, columns = shape.sizes
    config = Config(
        work=_dtype(slots.work),
        dtypes=dtypes,
        stochastic=work.rounds_stochastically(by_cast=True),
        matrices=matrices,
        rows=rows,
        columns=columns,
        has_rows=shape.has_rows,
        has_columns=shape.has_columns,
        vector=vector,
        formats=formats,
        extras=table.fields + len(work.part.shape_axes),
        stochastic_codes=work.rounds_stochastically(by_cast=False),
        multipliers=multipliers,
        folded=shape.folded,
        per_thread=any(shape.sides),
        sides=shape.sides,
        in_rows=work.in_rows,
        **more,
    )
    pairs = np.stack([starts, numbers], axis=1).astype(np.int32).view(np.int64).ravel()
    threads = shape.threads
    if vector > 1:
        # Each thread needs a whole vector. A float64 takes two registers, so more than four of them may spill.
        size = math.prod(shape.sizes)
        threads = min(max(threads, size // 4 if slots.work == torch.float64 else 0), size // vector)
    return Grid(len(pairs), pairs, config, options_for(threads))


def _dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _numbered(owners: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` programs of each `owners[i]`: every program's owner, and its number among that one's."""
    return np.repeat(owners, counts), np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
