"""The C back end for sparse gradients. The kernel takes the indices as they are, and sums the repeated ones itself."""

import ctypes
from functools import cached_property

import numpy as np
import torch

from optdsl.runtime.backends import rows, table
from optdsl.runtime.backends.base import Backend, Batch, Ints, Run, Work
from optdsl.runtime.backends.c import libraries, toolchain
from optdsl.runtime.backends.c.backend import WIDE_ROW, Call, CBackend, Specialization, macros_of
from optdsl.runtime.model.grouping import grouped


class CRowsBackend(Backend):
    name, device_type, takes = CBackend.name, CBackend.device_type, CBackend.takes
    is_kernel, can_capture = True, False

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        one_row = rows.with_rows(work, list(work.views), 1)
        lanes = grouped((_is_wide(one_row, lane), lane) for lane in range(len(work.views)))
        self._libraries = [_Library(one_row, *each) for each in lanes.items()]

    def bind(self, batch: Batch) -> Run:
        listings = list(map(rows.Listing.of, batch.tensors["grad"]))
        words = rows.words_with(batch.words, listings, 1)
        in_use = [library for library in self._libraries if library.point_at(batch, words)]
        return self._run(batch, in_use, listings)

    def _run(self, batch: Batch, in_use: list["_Library"], held: list[rows.Listing]) -> Run:
        """Writes the step. The kernel finds the `held` gradients by their addresses."""
        rows.start_states(self.work, batch)
        for library in in_use:
            library.run()
        yield []


def _is_wide(one_row: Work, lane: int) -> bool:
    """Whether a tensor takes the library whose tiles lie in one row, which spreads no values along it."""
    _, height, columns = one_row.walks[lane].sizes
    return one_row.part.has_axes and (height == 1 or columns >= WIDE_ROW)


class _Library:
    """One build, with the entries of the tensors that it serves. An entry describes a tensor's first row."""

    def __init__(self, work: Work, is_wide: bool, lanes: list[int]) -> None:
        self._work, self._lanes = work, np.array(lanes)
        gradient = "double" if work.slots.grad.format.dtype == torch.float64 else "float"
        macros = macros_of(work, Specialization(wide=is_wide)) | {"SPARSE": 1, "GRADIENT": gradient}
        self._wait = libraries.start(libraries.Recipe.of(work.rule.c_source, macros), rule=work.rule.name)
        self._entries, _ = table.entries_of(work, lanes, fields=len(work.slots.all) - 1)
        self._call = Call(parallel=toolchain.parallel_entry())
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._selected: bytes | None = None

    @cached_property
    def _code(self) -> ctypes.CDLL:
        built = self._wait()
        built.optdsl_scratch_bytes_for_rows.restype = ctypes.c_int64
        return built

    def point_at(self, batch: Batch, words: Ints) -> bool:
        """Takes this step's tensors and numbers, and tells whether any of the tensors is its own."""
        if (selected := batch.lanes.tobytes()) != self._selected:
            self._selected = None
            self._select(batch)
            self._selected = selected
        if not (call := self._call).count:
            return False
        table.write_words(self._table, slice(None), words.take(self._places, axis=0), self._work)
        call.threads = torch.get_num_threads() if call.parallel else 1
        if (needed := self._code.optdsl_scratch_bytes_for_rows(ctypes.byref(call))) > self._scratch.numel():
            self._scratch = torch.empty(needed, dtype=torch.uint8, device="cpu")
        call.scratch = self._scratch.data_ptr()
        return True

    def run(self) -> None:
        self._code.optdsl_run_on_rows(ctypes.byref(self._call), self._row_bytes)

    def _select(self, batch: Batch) -> None:
        """Sets up the table for the tensors that a batch has, and finds how far apart the rows of each field lie."""
        places, slots, call = table.places_of(self._lanes, self._work, batch), self._work.slots, self._call
        self._places, self._table = places[places >= 0], self._entries[places >= 0]
        call.table, call.numbers = self._table.ctypes.data, batch.scalars.numbers.ctypes.data
        call.count = len(self._table)
        arrays = [slot.name if slot.level != "tensor" and slot is not slots.grad else None for slot in slots.all[1:]]
        extras = [slot.extra.name if slot.extra else None for slot in slots.all[1:] if slots.extras]
        names = *arrays, *[None] * len(self._work.part.shape_axes), *extras
        fields = [batch.tensors.get(name) if name else None for name in names]
        distances = [each[at][0].nbytes if each else 0 for at in self._places for each in fields]
        self._row_bytes = (ctypes.c_int64 * len(distances))(*distances)
