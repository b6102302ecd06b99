"""Global and shared memory. Each access is checked for alignment and bounds before it is made, and logged."""

from types import SimpleNamespace

import numpy as np

from tests.support.ptx.errors import Misaligned, OutOfBounds

_WIDEST = 32  # Bytes in one access.


class Memory:
    """What the two kinds share. `_locate` checks the bounds, and turns addresses into places in `self._bytes`."""

    def load(self, instruction, threads, addresses, dtype, count):
        """A row of `count` values for each thread."""
        places = self._checked(instruction, threads, addresses, dtype.itemsize * count)
        values = self._bytes.view(dtype)[places[:, None] // dtype.itemsize + np.arange(count)]
        self.log.add(instruction, threads, places, values, is_store=False)
        return values

    def store(self, instruction, threads, addresses, values):
        places = self._checked(instruction, threads, addresses, values[0].nbytes)
        self._bytes.view(values.dtype)[places[:, None] // values.itemsize + np.arange(values.shape[1])] = values
        self.log.add(instruction, threads, places, values, is_store=True)

    def check_alignment(self, instruction, threads, addresses, size):
        if (wrong := addresses % size != 0).any():
            raise Misaligned(f"{self._describe(instruction, threads, addresses, wrong)}, not a multiple of {size}")

    def _checked(self, instruction, threads, addresses, size):
        addresses = addresses.astype(np.int64)
        self.check_alignment(instruction, threads, addresses, size)
        places, is_inside = self._locate(threads, addresses, size)
        if not is_inside.all():
            raise OutOfBounds(f"{self._describe(instruction, threads, addresses, ~is_inside)}, outside {self.extent}")
        return places

    def _describe(self, instruction, threads, addresses, wrong):
        return f"in {instruction}, {self.log.clock.name_of(threads[wrong][0])} uses {addresses[wrong][0]:#x}"


class Global(Memory):
    """This process's own memory, of which a kernel may use only `regions`: pairs of a start and an end."""

    address_type, extent = "s64", "every live tensor"

    def __init__(self, regions, log):
        self._starts, ends = np.array(sorted(regions), np.int64).T
        self._ends = np.maximum.accumulate(ends)  # Views may overlap.
        self._origin = int(self._starts[0]) // _WIDEST * _WIDEST
        size = (int(self._ends[-1]) - self._origin) // _WIDEST * _WIDEST + _WIDEST
        # The array also spans memory that is not mapped, which the bounds keep every access from.
        interface = {"data": (self._origin, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self._bytes, self.log = np.asarray(SimpleNamespace(__array_interface__=interface)), log

    def _locate(self, threads, addresses, size):
        region = np.searchsorted(self._starts, addresses, side="right") - 1
        return addresses - self._origin, (region >= 0) & (addresses <= self._ends[region] - size)


class Shared(Memory):
    """`size` bytes for each program, from address 0. They start as NaNs."""

    address_type, extent = "u32", "its shared memory"

    def __init__(self, size, log):
        self._size, self._stride, self.log = size, size // _WIDEST * _WIDEST + _WIDEST, log
        self._bytes = np.full(log.clock.programs * self._stride, 0xFF, np.uint8)

    def _locate(self, threads, addresses, size):
        return threads // self.log.clock.width * self._stride + addresses, addresses + size <= self._size
