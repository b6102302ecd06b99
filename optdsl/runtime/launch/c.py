"""Runs the C kernels: one call for each step, over a table of addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from optdsl.runtime.c import library
from optdsl.runtime.launch.work import Batch, Launcher, Work

_FORMATS = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16"}
# In an `Entry`, the addresses follow two shapes, the first index and the random stream.
_ADDRESSES = 8
# The largest matrices that are reduced in blocks, without buffers. Several must fit in a tile.
SMALL_MATRIX = 256
# A tensor of small matrices that has this many elements repays a library for their exact size.
WORTH_A_BUILD = 1 << 16
# From this many columns, a row is long enough to be a tile by itself.
WIDE_ROW = 256
# Less work than this is not worth waking a thread for.
_ELEMENTS_PER_THREAD = 1 << 14


class Form(NamedTuple):
    """What a library assumes of its tensors. See tiles.h."""

    batched: bool = False
    wide: bool = False
    rows: int = 0
    columns: int = 0


def form_of(work: Work, member: int) -> Form:
    """It depends on that tensor alone, so its company in a step changes no bit of its result."""
    batch, rows, columns = work.as_matrices(work.shapes[member])
    if batch > 1 and rows * columns <= SMALL_MATRIX and work.allows_small_form(member):
        return Form(True, False, rows, columns) if work.sizes[member] >= WORTH_A_BUILD else Form(batched=True)
    return Form(wide=work.variant.has_axes and columns >= WIDE_ROW)


class Call(ctypes.Structure):
    """The `Call` of driver.h."""

    _fields_ = (
        ("table", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("shared", ctypes.c_int64),
        ("first_pass", ctypes.c_int64),
        ("end_pass", ctypes.c_int64),
        ("group", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("parallel", ctypes.c_void_p),
    )


class CLauncher(Launcher):
    """It starts its builds when it is made, and waits for them when it is bound, so all of a step's run together."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._members: dict[Form, list[int]] = {}
        for member in range(len(work.shapes)):
            self._members.setdefault(form_of(work, member), []).append(member)
        tools = library.toolchain()
        self._builds = {form: tools.start(work.rule.c_source, _defines(work, form)) for form in self._members}
        self._addresses = b""

    @cached_property
    def kernels(self) -> Sequence[Kernel]:
        return [Kernel(self.work, built, members) for _, built, members in self._libraries()]

    def _libraries(self) -> list[tuple[Form, ctypes.CDLL, list[int]]]:
        return [(form, build.wait(), self._members[form]) for form, build in self._builds.items()]

    def bind(self, batch: Batch) -> Callable[[], None]:
        if (found := batch.survey.addresses.tobytes()) != self._addresses:
            # Forgotten first, in case only some of the kernels come to point at the new ones.
            addresses, self._addresses = batch.addresses(self.work), b""
            for kernel in self.kernels:
                kernel.point_at(addresses)
            self._addresses = found
        numbers = np.array(batch.values[len(self.work.flags) :], dtype=np.float64)
        for kernel in self.kernels:
            kernel.prepare(numbers)
        return super().bind(batch)

    def run(self, batch: Batch) -> None:
        for kernel in self.kernels:
            kernel.run()


class Kernel:
    """One library, with the table and the scratch memory of the tensors that it serves."""

    def __init__(self, work: Work, built: ctypes.CDLL, members: list[int]) -> None:
        self._library = built
        built.optdsl_passes.restype = built.optdsl_scratch_bytes.restype = ctypes.c_int64
        built.optdsl_run.restype = None
        members = sorted(members, key=lambda member: -math.prod(work.shapes[member]))
        self._members = np.array(members)
        self._sizes = [math.prod(work.shapes[member]) for member in members]
        self._total = sum(self._sizes)
        self._table = np.array([_entry(work, member) for member in members], dtype=np.int64)
        self.passes: int = self._library.optdsl_passes()
        self.call = Call(table=self._table.ctypes.data, count=len(members), parallel=library.parallel_entry())

    def point_at(self, addresses: npt.NDArray[np.int64]) -> None:
        self._table[:, _ADDRESSES : _ADDRESSES + addresses.shape[1]] = addresses[self._members]

    def prepare(self, numbers: npt.NDArray[np.float64]) -> None:
        """Takes this step's group values and number of threads."""
        self._numbers = numbers
        self.call.group = numbers.ctypes.data
        threads = torch.get_num_threads() if self.call.parallel and self._total >= 2 * _ELEMENTS_PER_THREAD else 1
        if threads != self.call.threads:
            # Whole tensors make the best use of the cache, so only one that would unbalance the threads is split.
            limit = max(self._total // (4 * threads), _ELEMENTS_PER_THREAD) if threads > 1 else self._total
            self.share(sum(size > limit for size in self._sizes), threads)

    def share(self, count: int, threads: int) -> None:
        """Has the `count` largest tensors split among the threads."""
        self.call.shared, self.call.threads = count, threads
        size = self._library.optdsl_scratch_bytes(ctypes.byref(self.call))
        self._scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.call.scratch = self._scratch.data_ptr()

    def run(self, first_pass: int = 0, end_pass: int | None = None) -> None:
        """Runs every pass, or just some, for which every tensor must be shared."""
        self.call.first_pass, self.call.end_pass = first_pass, self.passes if end_pass is None else end_pass
        self._library.optdsl_run(ctypes.byref(self.call))


def _entry(work: Work, member: int) -> list[int]:
    """An `Entry` of tiles.h, without its addresses."""
    whole = work.whole(member)
    addresses = [0] * (3 + len(work.variant.states))
    return [
        *work.as_matrices(work.shapes[member]),
        *work.as_matrices(whole),
        work.first_index(member),
        work.streams[member],
        *addresses,
        *(whole[i] for i in work.variant.shape_axes),
        0,
    ]


def _defines(work: Work, form: Form) -> dict[str, object]:
    precision = work.precision
    defines: dict[str, object] = {
        "VARIANT": work.rule.number_of(work.variant.name),
        **{name.upper(): int(value) for name, value in form._asdict().items()},
        "PARAM": _FORMATS[precision.param],
        "GRAD": _FORMATS[precision.grad],
        "STATE": _FORMATS[precision.state],
        "REAL_IS_DOUBLE": int(precision.work == torch.float64),
        "STOCHASTIC": int(work.stochastic),
    }
    return defines | {
        f"FLAG_{name}": int(bool(flag)) for name, flag in zip(work.variant.flags, work.flags, strict=True)
    }
