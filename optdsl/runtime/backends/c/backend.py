"""The C back end: one call of each library in a step, over a table of addresses."""

import ctypes
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch

from optdsl.runtime.backends import table
from optdsl.runtime.backends.base import Backend, Batch, Ints, Partials, Run, Work
from optdsl.runtime.backends.c import libraries, toolchain
from optdsl.runtime.interrupts import Command, Native
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.model.rounding import multiplier_of
from optdsl.runtime.model.view import level_shape

_FORMATS = {torch.float32: "F32", torch.float64: "F64", torch.bfloat16: "BF16", torch.float16: "F16"}
# The largest matrices that are reduced in blocks, without buffers. Several must fit in a tile.
SMALL_MATRIX = 256
# A tensor of small matrices that has this many elements repays a library for their exact size.
WORTH_A_BUILD = 1 << 16
# From this many columns, a row is long enough to be a tile by itself.
WIDE_ROW = 256
# Less work than this is not worth waking a thread for.
_ELEMENTS_PER_THREAD = 1 << 14


class Specialization(NamedTuple):
    """What a library assumes of its tensors. See tiles.h."""

    batched: bool = False
    wide: bool = False
    rows: int = 0
    columns: int = 0
    transposed: bool = False
    strided: bool = False


def specialization_of(work: Work, lane: int) -> Specialization:
    """Chooses a tensor's library. Only that tensor counts, so the others in a step change no bit of its result."""
    walk = work.walks[lane]
    (batch, rows, columns), strided = walk.sizes, bool(walk.param or walk.grad or walk.row_major)
    if batch > 1 and rows * columns <= SMALL_MATRIX and work.may_take_whole_matrices(lane):
        exact = (rows, columns) if rows * columns == 1 or batch * rows * columns >= WORTH_A_BUILD else (0, 0)
        return Specialization(True, False, *exact, strided=strided)
    return Specialization(wide=work.part.has_axes and columns >= WIDE_ROW, transposed=walk.transposed, strided=strided)


class CBackend(Backend):
    name, device_type, takes = "c", "cpu", "CPU tensors"
    is_kernel, can_capture = True, False
    check_tools = staticmethod(libraries.check_tools)

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        lanes = grouped((specialization_of(work, lane), lane) for lane in range(len(work.views)))
        self.libraries = [Library(work, *each) for each in lanes.items()]

    def bind(self, batch: Batch) -> Run:
        runs = [library.run() for library in self.libraries if library.point_at(batch)]
        return (list(chain(*partials)) for partials in zip(*runs, strict=True))

    def commands(self, batch: Batch) -> list[Command]:
        return [library.command for library in self.libraries if library.point_at(batch)]


class Call(ctypes.Structure):
    """The `Call` of driver.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("table", "axes", "numbers", "scratch", "parallel")),
        *((name, ctypes.c_int64) for name in ("count", "shared", "threads", "first_pass", "end_pass")),
    )


class Library:
    """One build, with the table and the scratch memory of the tensors that it serves."""

    def __init__(self, work: Work, specialization: Specialization, lanes: list[int]) -> None:
        self._work, self._is_batched = work, specialization.batched
        any_size = specialization._replace(rows=0, columns=0)
        exact, general = (
            libraries.Recipe.of(work.rule.c_source, macros_of(work, x)) for x in (specialization, any_size)
        )
        self._wait = libraries.start(exact, general, rule=work.rule.name)
        lanes = sorted(lanes, key=lambda lane: -math.prod(work.walks[lane].sizes))
        self._lanes = np.array(lanes)
        self._entries, self._axes = table.entries_of(work, lanes, fields=len(work.slots.all) - 1)
        self._sizes = self._entries[:, : table.WHOLE_BATCH].prod(axis=1)
        self._call = Call(axes=self._axes.ctypes.data, parallel=toolchain.parallel_entry())
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._selected: object = None
        self._words: Ints | None = None  # The words that the table holds.

    @cached_property
    def _code(self) -> ctypes.CDLL:
        built = self._wait()
        built.optdsl_scratch_bytes.restype = ctypes.c_int64
        return built

    def point_at(self, batch: Batch) -> bool:
        """Takes this step's tensors and numbers, and tells whether any of the tensors is its own."""
        if (selected := (batch.lanes.tobytes(), torch.get_num_threads())) != self._selected:
            self._selected = self._words = None
            self._select(batch)
            self._selected = selected
        if batch.words is not self._words:
            self._words = None
            table.write_words(self._table, slice(None), batch.words.take(self._places, axis=0), self._work)
            self._words = batch.words
        return bool(len(self._table))

    def _select(self, batch: Batch) -> None:
        """Sets up the table, the threads and the scratch memory for the tensors that a batch has."""
        places, call = table.places_of(self._lanes, self._work, batch), self._call
        self._present = places >= 0
        self._places, self._table, sizes = (each[self._present] for each in (places, self._entries, self._sizes))
        if not len(sizes):
            return
        call.numbers = batch.scalars.numbers.ctypes.data
        call.table, call.count, total = self._table.ctypes.data, len(sizes), sizes.sum()
        call.threads = torch.get_num_threads() if call.parallel and total >= 2 * _ELEMENTS_PER_THREAD else 1
        # Whole tensors make the best use of the cache, so only one that would unbalance the threads is split. Work
        # that pauses has all of them split, since only those have buffers that outlive a call.
        limit = max(total // (4 * call.threads), _ELEMENTS_PER_THREAD) if call.threads > 1 else total
        call.shared = call.count if self._work.pauses else np.count_nonzero(sizes > limit)
        if (needed := self._code.optdsl_scratch_bytes(ctypes.byref(call))) > len(self._scratch):
            self._scratch = torch.empty(needed, dtype=torch.uint8, device="cpu")
        call.scratch, call.end_pass = self._scratch.data_ptr(), self._code.optdsl_passes()

    @cached_property
    def command(self) -> Command:
        """The call that runs all passes on the tensors that it was last pointed at."""
        return Native(self._code.optdsl_run, ctypes.byref(self._call))

    def run(self) -> Run:
        """Runs the passes of one round at a time."""
        work, code, call = self._work, self._code, self._call
        lengths = (each.phases if self._is_batched else each.loops for each in work.part.rounds)
        bounds = map(code.optdsl_passes_before if self._is_batched else int, accumulate(lengths, initial=0))
        for at, (call.first_pass, call.end_pass) in enumerate(pairwise(bounds)):
            code.optdsl_run(ctypes.byref(call))
            yield list(self._partials(at))

    def _partials(self, at: int) -> Iterator[Partials]:
        work, starts = self._work, np.empty(len(self._table), np.int64)
        reductions = (each for one in work.part.rounds for each in one.reductions)
        in_memory = [each for each in reductions if each.leaves_totals(self._is_batched)]
        for number, each in work.part.rounds[at].in_use(work.flags, self._is_batched):
            self._code.optdsl_find_totals(ctypes.byref(self._call), in_memory.index(each), starts.ctypes)
            dtype = torch.float64 if each.level == "tensor" else work.slots.work
            counts = self._counts[each.level][self._present]
            yield Partials(number, self._places, table.views_in(self._scratch, starts, counts, dtype))

    @cached_property
    def _counts(self) -> dict[str, Ints]:
        """How many values of each level each tensor has."""
        shapes = [self._work.views[lane].frame.held.shape for lane in self._lanes]
        levels = {each.level for one in self._work.part.rounds for each in one.reductions}
        return {level: np.array([math.prod(level_shape(shape, level)) for shape in shapes]) for level in levels}


def macros_of(work: Work, specialization: Specialization) -> dict[str, object]:
    """The macros that specialise a rule's C source."""
    slots = work.slots
    formats = {
        slot: _FORMATS[slot.format.dtype] if slot.format.is_cast else slot.format.kernel_name for slot in slots.all[1:]
    }
    return {
        "VARIANT": work.rule.forms.index(work.variant),
        "PART": work.variant.parts.index(work.part),
        **{name.upper(): int(value) for name, value in specialization._asdict().items()},
        "FORMATS": ",".join(map(str, formats.values())),
        "CODED": int(bool(slots.extras)),
        "HAS_BLOCKS": int(slots.block > 1),
        "ALL_BF16": int(all(name == "BF16" for slot, name in formats.items() if slot.level == "element")),
        "MULTIPLIERS": ",".join(f"{multiplier_of(slot.number)}u" for slot in slots.all[1:]),
        "REAL_IS_DOUBLE": int(slots.work == torch.float64),
        "STOCHASTIC": int(work.rounds_stochastically(by_cast=True)),
        "STOCHASTIC_CODES": int(work.rounds_stochastically(by_cast=False)),
        "READS_INDEX": int(work.reads_index),
        **{f"FLAG_{name}": int(bool(flag)) for name, flag in work.flags.items()},
    }
