"""The launches that take some tensors through one pipeline, with no wait for the device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from optdsl.runtime.backends import table
from optdsl.runtime.backends.base import FIRST_ADDRESS, Batch, Ints, Partials, Run, Work
from optdsl.runtime.backends.triton import reductions
from optdsl.runtime.backends.triton.launch import Launch, building, on_device, options_for
from optdsl.runtime.backends.triton.layout import ALIGNMENT, Config
from optdsl.runtime.backends.triton.pipeline import Kernel, Pipeline
from optdsl.runtime.backends.triton.scratch import Table
from optdsl.runtime.backends.triton.tiling import LOOP_SHAPES, Shape, Tiling
from optdsl.runtime.backends.triton.upload import Queue, Resident, upload
from optdsl.runtime.model.rule import Level, holds
from optdsl.runtime.model.settings import REAL_DTYPES
from optdsl.runtime.model.view import BLOCK

_DTYPES = {dtype: getattr(tl, str(dtype).removeprefix("torch.")) for dtype in (*REAL_DTYPES, torch.uint8)}
_COMBINING = Shape((1, 1, 1), 128, False, False)


@dataclass(frozen=True, eq=False)
class _Grid:
    """Programs that one compiled kernel can run. Each word of `pairs` is the two int32 of one of them."""

    size: int
    pairs: Ints
    config: Config
    options: dict[str, Any]


class _Call(NamedTuple):
    """What stays the same in a launch from step to step."""

    round: int
    kernel: Any
    grid: _Grid
    constants: tuple[Any, ...]  # The arguments that follow the config.


class Launcher:
    """It keeps only tables on the device. Each step has its own scratch, which is free between steps."""

    def __init__(self, work: Work, pipeline: Pipeline, tilings: Mapping[int, Tiling], in_phases: bool) -> None:
        self._work, self._lanes, self._in_phases = work, np.array(list(tilings)), in_phases
        # Tensors of one kind share their compiled sweeps.
        kinds: dict[tuple[Shape, tuple[Any, ...]], int] = {}
        each_kind = ((tiling.shape, _maps_of(work, lane)) for lane, tiling in tilings.items())
        self._kind_numbers = np.array([kinds.setdefault(kind, len(kinds)) for kind in each_kind])
        self._kinds = list(kinds)
        self._rounds = [list(self._in_use(kernels)) for kernels in pipeline.rounds]
        self._table = Table(work, tilings, self._rounds, pipeline.fields)
        self._arrays = [at for at, each in enumerate(work.slots.all, FIRST_ADDRESS) if each.level != "tensor"]
        self._arrays += [FIRST_ADDRESS + len(work.slots.all)] * len(work.slots.remainders)
        self._extras = pipeline.fields + len(work.part.shape_axes)
        self._aligned = np.ones(len(tilings), np.bool_)
        self._calls: list[_Call] = []
        self._loaded: list[Any] = []
        self._uploaded_table: Resident[Tensor] = Resident()
        self._uploaded_programs: Resident[list[Tensor]] = Resident()

    def bind(self, batch: Batch, numbers: Tensor, queue: Queue) -> Run | None:
        """None if none of its tensors has a gradient. What is new is compiled now, before any write."""
        places, device = table.places_of(self._lanes, self._work, batch), self._work.device
        if not len(present := (places >= 0).nonzero()[0]):
            return None
        words = batch.words[places[present]]
        # Alignment decides which kernels run. A tensor without a gradient keeps its last.
        aligned = self._aligned.copy()
        aligned[present] = np.bitwise_or.reduce(words[:, self._arrays], axis=1) % ALIGNMENT.value == 0
        if not self._calls or aligned.tobytes() != self._aligned.tobytes():
            with building():
                # Shards may be empty.
                self._calls = [call for call in self._arrange(aligned) if call.grid.size]
            self._aligned, self._loaded = aligned, [None] * len(self._calls)
        scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        key = present.tobytes(), words.tobytes(), scratch.data_ptr()
        filled = partial(self._table.filled, present, words, scratch.data_ptr())
        entries = self._uploaded_table.get(queue, key, lambda: upload(filled(), device))
        programs = self._uploaded_programs.get(queue, aligned.tobytes(), self._upload_programs)
        launches = []
        for (at, kernel, grid, constants), pairs, loaded in zip(self._calls, programs, self._loaded, strict=True):
            arguments = (entries, pairs, numbers, grid.config, *constants)
            launches.append(Launch(kernel, grid.size, arguments, grid.options, scratch, at, queue.stream, loaded))
        if None in self._loaded:
            with building():
                self._loaded = [launch.load() for launch in launches]
        return self._run(launches, present, places[present])

    def _run(self, launches: list[Launch], present: Ints, places: Ints) -> Run:
        work, end = self._work, 0
        reduced = (each for kernels in self._rounds for kernel in kernels for each in kernel.reductions)
        for one in work.part.rounds if work.pauses else [None]:
            # The rounds of the pipeline for small matrices are the schedule's phases.
            start, end = end, end + (len(self._rounds) if one is None else one.phases if self._in_phases else 1)
            with on_device(work.device):
                for launch in launches:
                    if start <= launch.round < end:
                        launch.run()
            yield [
                Partials(number, places, self._table.totals_in(launches[0].scratch, next(reduced), present))
                for number, _ in (one.in_use(work.flags, self._in_phases) if one else ())
            ]

    def _upload_programs(self) -> list[Tensor]:
        """Those of each call, in one copy. Each starts aligned, since Triton compiles for a pointer's alignment."""
        grids = list(dict.fromkeys(call.grid for call in self._calls))
        blocks = [np.pad(grid.pairs, (0, len(grid.pairs) % 2)).view(np.int32) for grid in grids]
        parts = upload(np.concatenate(blocks), self._work.device).split_with_sizes(list(map(len, blocks)))
        return [parts[grids.index(call.grid)] for call in self._calls]

    def _in_use(self, kernels: tuple[Kernel, ...]) -> Iterator[Kernel]:
        for kernel in kernels:
            if any(holds(guard, self._work.flags) for guard in kernel.runs_when):
                keeps = tuple(each for each in kernel.keeps if holds(each.guard, self._work.flags))
                reduced = tuple(each for each in kernel.reductions if holds(each.guard, self._work.flags))
                yield replace(kernel, keeps=keeps, reductions=reduced)

    def _arrange(self, aligned: NDArray[np.bool_]) -> Iterator[_Call]:
        """Each launch in order."""
        levels = {kernel.level for kernels in self._rounds for kernel in kernels}
        grids = {level: list(self._sweep(aligned)) if level == "element" else [self._loop(level)] for level in levels}
        for at, (kernels, combinings) in enumerate(zip(self._rounds, self._table.combinings, strict=True)):
            for kernel in kernels:
                flags = tuple(bool(self._work.flags[name]) for name in kernel.flags)
                yield from (_Call(at, kernel.function, grid, flags) for grid in grids[kernel.level])
            for each in combinings:
                owners, numbers = _numbered(each.programs)
                grid = self._grid(_COMBINING, each.starts[owners], numbers)
                yield _Call(at, reductions.combine, grid, (each.operator,))

    def _loop(self, level: Level) -> _Grid:
        shape, starts = LOOP_SHAPES[level], self._table.starts
        if level == "tensor":
            lanes = shape.sizes[-1]
            starts = np.pad(starts, (0, -len(starts) % lanes), mode="edge")
            return replace(self._grid(shape, starts, np.zeros_like(starts)), size=len(starts) // lanes)
        owners, numbers = _numbered(self._table.programs(level).prod(axis=1))
        return self._grid(shape, starts[owners], numbers)

    def _sweep(self, aligned: NDArray[np.bool_]) -> Iterator[_Grid]:
        """For each kind of tensor, the programs that can move 128 bits at a time, and those that can't."""
        counts = self._table.programs("element").prod(axis=1)
        full_size = (slot.format.dtype for slot in self._work.slots.all if slot.level == "element")
        # 16 codes for each thread would spill.
        vector = ALIGNMENT.value // max(2, min(dtype.itemsize for dtype in full_size))
        for number, (shape, maps) in enumerate(self._kinds):
            owners, numbers = _numbered(np.where(self._kind_numbers == number, counts, 0))
            last_axis = 2 if shape.has_columns else 1 if shape.has_rows else 0
            whole_vectors = self._table.sizes[owners, last_axis] % vector == 0
            if not (self._work.part.has_axes or shape.has_rows):
                # One long row is ragged in its last strip only.
                whole_vectors |= numbers < counts[owners] - 1
            wide = aligned[owners] & whole_vectors & (maps[0][0] == 0)
            for chosen, width in ((wide, vector), (~wide, 1)):
                if chosen.any():
                    yield self._grid(shape, self._table.starts[owners[chosen]], numbers[chosen], width, maps)

    def _grid(self, shape: Shape, starts: Ints, numbers: Ints, vector: int = 1, maps: tuple[Any, ...] = ()) -> _Grid:
        slots = self._work.slots
        dtypes = tuple(_DTYPES[slot.format.dtype] for slot in slots.all[1:])
        tile = *shape.sizes, shape.has_rows, shape.has_columns
        stochastic, formats = self._work.rounds_floats_stochastically, (bool(slots.remainders), self._extras)
        config = Config(_DTYPES[slots.work], dtypes, stochastic, *tile, vector, *formats, *maps)
        pairs = np.stack([starts, numbers], axis=1).astype(np.int32).view(np.int64).ravel()
        threads = shape.threads
        if vector > 1:
            # Each thread needs a whole vector. A float64 takes two registers, so more than four of them may spill.
            size = math.prod(shape.sizes)
            threads = min(max(threads, size // 4 if slots.work == torch.float64 else 0), size // vector)
        return _Grid(len(pairs), pairs, config, options_for(threads))


def _maps_of(work: Work, lane: int) -> tuple[Any, ...]:
    """The last three of `Config`. A GPU divides 32-bit integers several times as fast."""
    walk = work.walks[lane]
    counts = len(walk.param), len(walk.grad), len(walk.row_major)
    counter = tl.int64 if any(counts) and math.prod(walk.sizes) >= 2**32 else tl.uint32
    return counts, counter, work.slots.has_blocks and walk.sizes[2] % BLOCK != 0


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` programs of each `i`: every program's `i`, and its number among those."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
