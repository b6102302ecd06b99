"""Sees every address that the interpreter's programs load from and store to."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from optdsl.runtime.backends.triton.launch import Launch


@dataclass(frozen=True)
class Access:
    program: int
    is_store: bool
    addresses: np.ndarray
    itemsize: int


@dataclass(frozen=True)
class Trace:
    launch: Launch
    accesses: list[Access] = field(default_factory=list)

    @property
    def bytes_moved(self):
        return sum(access.addresses.size * access.itemsize for access in self.accesses)

    def bytes_moved_within(self, tensors):
        return sum((access.addresses.size - outside) * access.itemsize for access, outside in self._outside(tensors))

    def strays(self, tensors, *, stores):
        """How many loads, or stores, fall outside all of `tensors`."""
        return sum(outside for access, outside in self._outside(tensors) if access.is_store == stores)

    def _outside(self, tensors):
        starts, ends = np.array(sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors)).T
        for access in self.accesses:
            home = np.searchsorted(starts, access.addresses, side="right") - 1
            yield access, np.sum((home < 0) | (access.addresses + access.itemsize > ends[home]))

    def races(self):
        """How many accesses meet an address that another program stores to."""
        stores = [access for access in self.accesses if access.is_store]
        written = np.concatenate([access.addresses for access in stores])
        writers = np.concatenate([np.full(access.addresses.size, access.program) for access in stores])
        order = np.argsort(written)
        written, writers = written[order], writers[order]
        count = 0
        for access in self.accesses:
            at = np.searchsorted(written, access.addresses).clip(max=written.size - 1)
            count += np.sum((written[at] == access.addresses) & (writers[at] != access.program))
        return count


@contextmanager
def watching():
    """Gives a list that gains a trace for each launch."""
    traces, run, load, store = [], Launch.run, builder.create_masked_load, builder.create_masked_store

    def note(is_store, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        itemsize = pointers.get_element_ty().primitive_bitwidth // 8
        traces[-1].accesses.append(Access(builder.grid_idx[0], is_store, addresses, itemsize))

    def watched_run(launch):
        traces.append(Trace(launch))
        run(launch)

    def watched_load(pointers, mask, *rest):
        note(False, pointers, mask)
        return load(pointers, mask, *rest)

    def watched_store(pointers, value, mask, *rest):
        note(True, pointers, mask)
        return store(pointers, value, mask, *rest)

    with (
        mock.patch.object(Launch, "run", watched_run),
        mock.patch.multiple(builder, create_masked_load=watched_load, create_masked_store=watched_store),
    ):
        yield traces


def in_reverse():
    """Runs the programs of each launch from the last to the first."""
    place = builder.set_grid_idx
    return mock.patch.object(builder, "set_grid_idx", lambda x, y, z: place(builder.grid_dim[0] - 1 - x, y, z))
