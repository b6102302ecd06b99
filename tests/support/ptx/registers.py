"""The registers of a launch. Each is an array of 64-bit words, with one word for each thread."""

from functools import cache
from string import digits

import numpy as np

from tests.support.ptx.errors import Unsupported
from tests.support.ptx.parsing import Address

WARP = 32
# What a register holds until it is written: a NaN in every float type, and no tensor's address.
_UNDEFINED = 0x7FF9_7FF9_7FF9_7FF9
_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}


@cache
def dtype_of(type_):
    """The NumPy dtype of a PTX type, or of each half of a pair such as `f16x2`."""
    if type_ == "pred":
        return np.dtype(bool)
    if type_.startswith("bf"):
        raise Unsupported(f"the type .{type_}")
    return np.dtype(f"{_KINDS[type_[0]]}{int(type_[1:].removesuffix('x2')) // 8}")


def unsigned(size):
    return np.dtype(f"u{size}")


def joined(parts):
    """Each row of `parts` as one word, with its first column in the lowest bits."""
    return np.ascontiguousarray(parts).view(unsigned(parts.itemsize * parts.shape[1]))[:, 0]


class Registers:
    """Those of one call of a function. Reads and writes apply to the threads that `select` last named."""

    def __init__(self, function, count, given):
        """`given` holds the special registers and the parameters."""
        self._declared, self._count, self._words = function.declared, count, dict(given)
        self.select(np.arange(count))

    def select(self, threads):
        self.threads = threads
        self._index = slice(None) if len(threads) == self._count else threads

    def read(self, operand, type_):
        """A value for each thread. A list of operands, or a type that is a pair, gives a row for each."""
        if isinstance(operand, list):
            return np.stack([self.read(each, type_) for each in operand], axis=1)
        words, dtype = self._bits(operand), dtype_of(type_)
        if type_ == "pred":
            return words != 0
        if type_.endswith("x2"):
            return words.astype(unsigned(2 * dtype.itemsize)).view(dtype).reshape(-1, 2)
        return words.astype(unsigned(dtype.itemsize)).view(dtype)

    def write(self, operand, values):
        """The reverse of `read`. Signed integers are extended, as they are in a register wider than their type."""
        if isinstance(operand, list):
            for each, column in zip(operand, values.T, strict=True):
                self.write(each, column)
        elif values.ndim == 2:
            self.write(operand, joined(values))
        elif operand != "_":
            bits = values.view(unsigned(values.itemsize)) if values.dtype.kind == "f" else values
            self.named(operand)[self._index] = bits

    def named(self, name):
        """The words of all threads, whether they are selected or not."""
        if name not in self._words:
            if name not in self._declared and name.rstrip(digits) not in self._declared:
                raise Unsupported(f"the operand {name}")
            self._words[name] = np.full(self._count, _UNDEFINED, np.uint64)
        return self._words[name]

    def _bits(self, operand):
        if isinstance(operand, int):
            return np.full(len(self.threads), operand, np.uint64)
        if isinstance(operand, Address):
            return self._bits(operand.base) + np.uint64(operand.offset % 2**64)
        return self.named(operand)[self._index]
