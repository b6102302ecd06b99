"""Runs the C kernels: one call for each step, over a table of addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from optdsl.runtime.c import library
from optdsl.runtime.launch.work import Batch, Launcher, Work

_FORMATS = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16"}
# In an `Entry`, the addresses follow two shapes, the first index and the random stream.
_ADDRESSES = 8
# The largest matrices that are reduced in blocks, without buffers. Several must fit in a tile.
SMALL_MATRIX = 256
# Less work than this is not worth waking a thread for.
_ELEMENTS_PER_THREAD = 1 << 14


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
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.kernels = self._kernels()
        self._filled = np.flatnonzero(work.sizes) if 0 in work.sizes else slice(None)

    def _kernels(self) -> list[Kernel]:
        return [Kernel(self.work, members, batched) for batched, members in self._forms().items()]

    def _forms(self) -> dict[bool, list[int]]:
        """The tensors that are batches of small matrices, and the others."""
        work = self.work
        forms: dict[bool, list[int]] = {}
        for member, shape in enumerate(work.shapes):
            batch, rows, columns = work.as_matrices(shape)
            is_small = batch > 1 and rows * columns <= SMALL_MATRIX and work.allows_small_form(member)
            forms.setdefault(is_small, []).append(member)
        return forms

    def bind(self, batch: Batch) -> Callable[[], None]:
        absent = [-1] * len(batch.steps)
        columns = [list(map(Tensor.data_ptr, slot)) if slot else absent for slot in (batch.steps, *batch.slots)]
        addresses = np.array(columns, dtype=np.int64).T
        if not addresses[self._filled].all():
            raise RuntimeError("a parameter, its gradient or its state has no memory: its storage has been freed")
        numbers = np.array(batch.values[len(self.work.flags) :], dtype=np.float64)
        for kernel in self.kernels:
            kernel.point_at(addresses, numbers)
        return super().bind(batch)

    def run(self, batch: Batch) -> None:
        for kernel in self.kernels:
            kernel.run()


class Kernel:
    """One library, with the table and the scratch memory of the tensors that it serves."""

    def __init__(self, work: Work, members: list[int], batched: bool) -> None:
        self._library = _library(work, batched)
        members = sorted(members, key=lambda member: -math.prod(work.shapes[member]))
        self._members = np.array(members)
        self._sizes = [math.prod(work.shapes[member]) for member in members]
        self._total = sum(self._sizes)
        self._table = np.array([_entry(work, member) for member in members], dtype=np.int64)
        self.passes: int = self._library.optdsl_passes()
        self.call = Call(table=self._table.ctypes.data, count=len(members), parallel=library.parallel_entry())

    def point_at(self, addresses: npt.NDArray[np.int64], numbers: npt.NDArray[np.float64]) -> None:
        self._table[:, _ADDRESSES : _ADDRESSES + addresses.shape[1]] = addresses[self._members]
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


def _library(work: Work, batched: bool) -> ctypes.CDLL:
    precision = work.precision
    defines: dict[str, object] = {
        "VARIANT": work.rule.number_of(work.variant.name),
        "BATCHED": int(batched),
        "PARAM": _FORMATS[precision.param],
        "GRAD": _FORMATS[precision.grad],
        "STATE": _FORMATS[precision.state],
        "REAL_IS_DOUBLE": int(precision.work == torch.float64),
        "STOCHASTIC": int(work.stochastic),
    }
    defines |= {f"FLAG_{name}": int(bool(flag)) for name, flag in zip(work.variant.flags, work.flags, strict=True)}
    built = library.toolchain().build(work.rule.c_source, defines)
    built.optdsl_passes.restype = built.optdsl_scratch_bytes.restype = ctypes.c_int64
    built.optdsl_run.restype = None
    return built
