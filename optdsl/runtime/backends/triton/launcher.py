"""The launches that take some tensors through one pipeline, with no wait for the device."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optdsl.common.waiting import announced_if_slow
from optdsl.runtime.backends import table
from optdsl.runtime.backends.base import FIRST_ADDRESS, Batch, Ints, Partials, Run, Work
from optdsl.runtime.backends.triton import reductions
from optdsl.runtime.backends.triton.grids import Grid, combining_grid, grids_of
from optdsl.runtime.backends.triton.launch import Launch, Resident, building, on_device, upload
from optdsl.runtime.backends.triton.layout import ALIGNMENT
from optdsl.runtime.backends.triton.pipeline import Kernel, Pipeline
from optdsl.runtime.backends.triton.scratch import Table
from optdsl.runtime.backends.triton.tiling import Tilings
from optdsl.runtime.model.rule import Level, holds


class _Call(NamedTuple):
    """What stays the same in a launch from step to step."""

    round: int
    kernel: Any
    grid: Grid
    constants: tuple[Any, ...]  # The config, and the arguments that follow it.


class _Share(NamedTuple):
    """A launcher's part of a batch."""

    key: tuple[bytes, bytes]  # The lanes and the words of the whole batch, from which the rest follows.
    present: Ints  # Which of the launcher's tensors have a gradient.
    places: Ints  # Where they are in the batch.
    words: Ints


class Launcher:
    """Runs one pipeline on some tensors. Only its tables stay on the device: each step allocates its own scratch."""

    def __init__(self, work: Work, pipeline: Pipeline, tilings: Mapping[int, Tilings], in_phases: bool) -> None:
        self._work, self._lanes, self._in_phases = work, np.array(list(tilings)), in_phases
        self._rounds = [list(self._in_use(kernels)) for kernels in pipeline.rounds]
        self._table = Table(work, tilings, self._rounds, pipeline.addresses)
        arrays = [at for at, each in enumerate(work.slots.all, FIRST_ADDRESS) if each.level != "tensor"]
        self._arrays = np.array(arrays + [FIRST_ADDRESS + len(work.slots.all)] * len(work.slots.of_weights))
        self._aligned = np.ones(len(tilings), np.bool_)
        self._share: _Share | None = None
        self._calls: list[_Call] = []
        self._loaded: list[Any] = []
        self._uploaded_table, self._uploaded_programs = Resident[Tensor](), Resident[list[Tensor]]()

    def bind(self, batch: Batch, numbers: Tensor, stream: int | None) -> Run | None:
        """Prepares this step's launches, and compiles new ones before any write. Without a gradient there are none."""
        share, device = self._share_of(batch), self._work.device
        if not share.present.size:
            return None
        scratch = torch.empty(self._table.scratch_bytes, dtype=torch.uint8, device=device)
        address = scratch.data_ptr()
        key = share.present.tobytes(), share.words.tobytes(), address
        entries = self._uploaded_table.get(
            stream, key, lambda: upload(self._table.filled(share.present, share.words, address), device)
        )
        programs = self._uploaded_programs.get(stream, self._aligned.tobytes(), self._upload_programs)
        launches = [
            Launch(kernel, grid.size, (entries, pairs, numbers, *constants), grid.options, scratch, at, stream, loaded)
            for (at, kernel, grid, constants), pairs, loaded in zip(self._calls, programs, self._loaded, strict=True)
        ]
        if self._loaded[0] is None:
            with building(), announced_if_slow(f"Triton kernels for {self._work.rule.name}"):
                self._loaded = [launch.load() for launch in launches]
        return self._run_in_rounds(launches, share) if self._work.pauses else self._run(launches)

    def _share_of(self, batch: Batch) -> _Share:
        """Picks this launcher's tensors out of a batch, and arranges its calls again if their alignment has changed."""
        last, key = self._share, (batch.lanes.tobytes(), batch.words.tobytes())
        if last and last.key == key:  # Most steps have the gradients of the last one, at the same addresses.
            return last
        if last and last.key[0] == key[0]:
            present, places = last.present, last.places
        else:
            places = table.places_of(self._lanes, self._work, batch)
            present = (places >= 0).nonzero()[0]
            places = places[present]
        words = batch.words.take(places, axis=0)
        # Alignment decides which kernels run. A tensor without a gradient counts as it did last.
        aligned = self._aligned.copy()
        aligned[present] = np.bitwise_or.reduce(words.take(self._arrays, axis=1), axis=1) % ALIGNMENT.value == 0
        if present.size and (not self._calls or aligned.tobytes() != self._aligned.tobytes()):
            with building():
                # Shards may be empty, and a reduction may leave nothing to combine.
                self._calls = [call for call in self._arrange(aligned) if call.grid.size]
            self._aligned, self._loaded = aligned, [None] * len(self._calls)
        self._share = _Share(key, present, places, words)
        return self._share

    def _run(self, launches: list[Launch]) -> Run:
        self._launch(launches)
        yield []

    def _run_in_rounds(self, launches: list[Launch], share: _Share) -> Run:
        work, scratch, end = self._work, launches[0].scratch, 0
        reduced = (each for kernels in self._rounds for kernel in kernels for each in kernel.reductions)
        for one in work.part.rounds:
            # The rounds of the pipeline for small matrices are the schedule's phases.
            start, end = end, end + (one.phases if self._in_phases else 1)
            self._launch([launch for launch in launches if start <= launch.round < end])
            yield [
                Partials(number, share.places, self._table.totals_in(scratch, next(reduced), share.present))
                for number, _ in one.in_use(work.flags, self._in_phases)
            ]

    def _launch(self, launches: list[Launch]) -> None:
        with on_device(self._work.device):
            for launch in launches:
                launch.run()

    def _upload_programs(self) -> list[Tensor]:
        """Uploads every call's programs in one copy, each aligned, since Triton compiles for a pointer's alignment."""
        grids = list(dict.fromkeys(call.grid for call in self._calls))
        blocks = [np.pad(grid.pairs, (0, len(grid.pairs) % 2)).view(np.int32) for grid in grids]
        parts = upload(np.concatenate(blocks), self._work.device).split_with_sizes(list(map(len, blocks)))
        return [parts[grids.index(call.grid)] for call in self._calls]

    def _in_use(self, kernels: tuple[Kernel, ...]) -> Iterator[Kernel]:
        for kernel in kernels:
            if any(holds(guard, self._work.flags) for guard in kernel.runs_when):
                keeps = tuple(each for each in kernel.keeps if holds(each.guard, self._work.flags))
                reduced = tuple(each for each in kernel.reductions if holds(each.guard, self._work.flags))
                yield kernel._replace(keeps=keeps, reductions=reduced)

    def _arrange(self, aligned: NDArray[np.bool_]) -> Iterator[_Call]:
        """The calls of one step, in order: each round's kernels, and then those that combine its reductions."""
        grids: dict[tuple[Level, bool], list[Grid]] = {}
        for at, (kernels, combining) in enumerate(zip(self._rounds, self._table.combinings, strict=True)):
            for kernel in kernels:
                if (key := (kernel.level, kernel.is_plain)) not in grids:
                    grids[key] = grids_of(self._table, kernel, aligned)
                flags = tuple(bool(self._work.flags[name]) for name in kernel.flags)
                yield from (_Call(at, kernel.function, grid, (grid.config, *flags)) for grid in grids[key])
            for operator, (starts, programs) in combining.items():
                grid = combining_grid(self._table, starts, programs)
                yield _Call(at, reductions.combine, grid, (grid.config, operator))
