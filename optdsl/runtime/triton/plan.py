"""The launches that take some tensors through one pipeline."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from optdsl.runtime.launch.work import Work
from optdsl.runtime.triton import reductions
from optdsl.runtime.triton.launch import Launch, building, options_for
from optdsl.runtime.triton.layout import ALIGNMENT, Form
from optdsl.runtime.triton.pipeline import Kernel, Level, Pipeline, holds
from optdsl.runtime.triton.table import Ints, Table
from optdsl.runtime.triton.tiling import LOOP_SHAPES, Shape, Tiling
from optdsl.runtime.triton.upload import Queue, Resident, upload

_DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
_COMBINING = Shape((1, 1, 1), 128, False, False)


@dataclass(frozen=True, eq=False)
class _Grid:
    """Programs that one compiled kernel can run. Each word of `pairs` is the two int32 of one of them."""

    size: int
    pairs: Ints
    form: Form
    options: dict[str, Any]


class _Call(NamedTuple):
    """What stays the same in a launch from step to step."""

    round: int
    kernel: Any
    grid: _Grid
    constants: tuple[Any, ...]  # The arguments that follow the form.


class Plan:
    """It keeps only tables on the device. Each step has its own scratch, which is free between steps."""

    def __init__(self, work: Work, pipeline: Pipeline, tilings: Mapping[int, Tiling], is_small: bool) -> None:
        self.is_small = is_small
        self._work, self._members = work, np.array(list(tilings))
        self._shapes = [tiling.shape for tiling in tilings.values()]
        self._flags = dict(zip(work.variant.flags, work.flags, strict=True))
        self._rounds = [list(self._in_use(kernels)) for kernels in pipeline.rounds]
        self.table = Table(work, tilings, self._rounds, pipeline.fields)
        # The columns of a row of addresses that point to arrays.
        self._arrays = [1, 2, *(at for at, each in enumerate(work.variant.states, 3) if each.level != "tensor")]
        self._aligned = b""
        self._calls: list[_Call] = []
        self._loaded: list[Any] = []
        self._table: Resident[Tensor] = Resident()
        self._programs: Resident[list[Tensor]] = Resident()

    def point_at(self, addresses: Ints) -> None:
        """`addresses` has a row for every tensor of the bucket. Their alignment decides which kernels run."""
        self._addresses = addresses[self._members]
        self._key = self._addresses.tobytes()
        aligned = np.bitwise_or.reduce(self._addresses[:, self._arrays], axis=1) % ALIGNMENT.value == 0
        if aligned.tobytes() != self._aligned:
            with building():
                # Shards may be empty.
                self._calls = [call for call in self._arrange(aligned) if call.grid.size]
            self._aligned, self._loaded = aligned.tobytes(), [None] * len(self._calls)

    def bind(self, numbers: Tensor, queue: Queue) -> list[Launch]:
        """What is new is compiled now, before any write."""
        device = self._work.device
        scratch = torch.empty(self.table.scratch_bytes, dtype=torch.uint8, device=device)
        start = scratch.data_ptr()
        table = self._table.get(
            queue, (self._key, start), lambda: upload(self.table.filled(self._addresses, start), device)
        )
        programs = self._programs.get(queue, self._aligned, self._upload_programs)
        launches = []
        for (at, kernel, grid, constants), pairs, loaded in zip(self._calls, programs, self._loaded, strict=True):
            arguments = (table, pairs, numbers, grid.form, *constants)
            launches.append(Launch(kernel, grid.size, arguments, grid.options, scratch, at, queue.stream, loaded))
        if None in self._loaded:
            with building():
                self._loaded = [launch.load() for launch in launches]
        return launches

    def _upload_programs(self) -> list[Tensor]:
        """Those of each call, in one copy. Each starts aligned, since Triton compiles for a pointer's alignment."""
        grids = list(dict.fromkeys(call.grid for call in self._calls))
        blocks = [np.pad(grid.pairs, (0, len(grid.pairs) % 2)).view(np.int32) for grid in grids]
        parts = upload(np.concatenate(blocks), self._work.device).split_with_sizes(list(map(len, blocks)))
        return [parts[grids.index(call.grid)] for call in self._calls]

    def totals_in(self, scratch: Tensor) -> Iterator[dict[int, Tensor]]:
        """For each reduction that is in use, in order, a view of each tensor's totals."""
        for reduction in (
            reduction for kernels in self._rounds for kernel in kernels for reduction in kernel.reductions
        ):
            spans = zip(self._members.tolist(), self.table.spans_of(reduction), strict=True)
            yield {member: scratch[start:end].view(torch.float64) for member, (start, end) in spans}

    def _in_use(self, kernels: tuple[Kernel, ...]) -> Iterator[Kernel]:
        for kernel in kernels:
            if any(holds(guard, self._flags) for guard in kernel.runs_when):
                yield replace(
                    kernel,
                    keeps=tuple(each for each in kernel.keeps if holds(each.guard, self._flags)),
                    reductions=tuple(each for each in kernel.reductions if holds(each.guard, self._flags)),
                )

    def _arrange(self, aligned: NDArray[np.bool_]) -> Iterator[_Call]:
        """Each launch in order."""
        levels = {kernel.level for kernels in self._rounds for kernel in kernels}
        grids = {level: list(self._sweep(aligned)) if level == "element" else [self._loop(level)] for level in levels}
        for at, (kernels, round_totals) in enumerate(zip(self._rounds, self.table.totals, strict=True)):
            for kernel in kernels:
                flags = tuple(bool(self._flags[name]) for name in kernel.flags)
                yield from (_Call(at, kernel.function, grid, flags) for grid in grids[kernel.level])
            for totals in round_totals:
                owners, numbers = _numbered(totals.programs)
                grid = self._grid(_COMBINING, totals.starts[owners], numbers)
                yield _Call(at, reductions.combine, grid, (totals.operator,))

    def _loop(self, level: Level) -> _Grid:
        shape, starts = LOOP_SHAPES[level], self.table.starts
        if level == "tensor":
            lanes = shape.sizes[-1]
            starts = np.pad(starts, (0, -len(starts) % lanes), mode="edge")
            return replace(self._grid(shape, starts, np.zeros_like(starts)), size=len(starts) // lanes)
        owners, numbers = _numbered(self.table.programs(level).prod(axis=1))
        return self._grid(shape, starts[owners], numbers)

    def _sweep(self, aligned: NDArray[np.bool_]) -> Iterator[_Grid]:
        """For each shape of tile, the programs that can move 128 bits at a time, and those that can't."""
        precision, counts = self._work.precision, self.table.programs("element").prod(axis=1)
        vector = ALIGNMENT.value // min(each.itemsize for each in (precision.param, precision.grad, precision.state))
        for shape in dict.fromkeys(self._shapes):
            owners, numbers = _numbered(np.where([each == shape for each in self._shapes], counts, 0))
            last_axis = 2 if shape.has_columns else 1 if shape.has_rows else 0
            whole_vectors = self.table.sizes[owners, last_axis] % vector == 0
            if not self._work.variant.has_axes:
                # One long row is ragged in its last strip only.
                whole_vectors |= numbers < counts[owners] - 1
            wide = aligned[owners] & whole_vectors
            for chosen, width in ((wide, vector), (~wide, 1)):
                if chosen.any():
                    yield self._grid(shape, self.table.starts[owners[chosen]], numbers[chosen], width)

    def _grid(self, shape: Shape, starts: Ints, numbers: Ints, vector: int = 1) -> _Grid:
        precision = self._work.precision
        dtypes = (_DTYPES[each] for each in (precision.work, precision.param, precision.grad, precision.state))
        form = Form._make((*dtypes, self._work.stochastic, *shape.sizes, shape.has_rows, shape.has_columns, vector))
        pairs = np.stack([starts, numbers], axis=1).astype(np.int32).view(np.int64).ravel()
        # Each thread needs a whole vector.
        threads = min(shape.threads, math.prod(shape.sizes) // vector) if vector > 1 else shape.threads
        return _Grid(len(pairs), pairs, form, options_for(threads))


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` programs of each `i`: every program's `i`, and its number among those."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
