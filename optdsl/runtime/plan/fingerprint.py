"""Takes tensors' fingerprints. A fingerprint is a 64-bit hash of a tensor's type, shape, strides, dtype and device.

Every step takes that of every parameter, gradient and state. From Python this costs more than the update of a small
tensor, so it is done in C where it can be.
"""

import ctypes
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Ints
from optdsl.runtime.backends.c import libraries
from optdsl.runtime.model.errors import BuildError

# A reader gives a row of addresses and a row of fingerprints. Both are 0 for what it can't read.
Reader = Callable[[list[Any]], Ints]
# An adder gives the checksum of each tensor, or UNKNOWN for one that it can't read.
Adder = Callable[[list[Any]], list[int]]
UNKNOWN = -(2**63)

_FACTS = attrgetter("__class__", "shape", "dtype", "device", "layout")
_Memory: Any = ctypes.c_char * 0  # Passes any buffer to C, more quickly than NumPy's own `ctypes` does.


def reader(is_addressed: bool = True) -> Reader:
    """The fastest reader at hand."""
    return functions()[0] if is_addressed else without_addresses


def in_python(tensors: list[Any]) -> Ints:
    """The reader for a machine without a C compiler."""
    try:
        facts = zip(map(_FACTS, tensors), map(Tensor.stride, tensors), strict=True)
        return np.array([list(map(Tensor.data_ptr, tensors)), list(map(hash, facts))], np.int64)
    except (AttributeError, RuntimeError, TypeError):  # Something is no tensor, or has no storage.
        return np.zeros((2, len(tensors)), np.int64)


def without_addresses(tensors: list[Any]) -> Ints:
    """The reader for tensors of any kind, which only torch's operations will touch."""
    found = np.zeros((2, len(tensors)), np.int64)
    if all(issubclass(each, Tensor) for each in set(map(type, tensors))):
        found[1] = list(map(hash, map(_FACTS, tensors)))
    return found


@cache
def recipe() -> libraries.Recipe:
    return libraries.Recipe(files(__package__).joinpath("fingerprint.c").read_text(encoding="utf-8"))


def functions() -> tuple[Reader, Adder]:
    """The reader and the adder in C, or stand-ins where those can't be had. The first call waits for the build."""
    with suppress(BuildError):
        if compiled := _compiled(libraries.start(recipe())()):
            return compiled
    return in_python, lambda tensors: [UNKNOWN] * len(tensors)


@cache
def _compiled(built: ctypes.CDLL) -> tuple[Reader, Adder] | None:
    capsule, address = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), ctypes.c_void_p
    if capsule is None:
        return None
    unwrap = ctypes.PYFUNCTYPE(address, ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    # A `DLPackExchangeAPI` starts with its version, an older table, three other functions, and the one that we need.
    major, describe = ctypes.c_uint32.from_address(table).value, (address * 5).from_address(table + 8)[4]
    if major != 1 or not describe:
        return None
    names = ("PyList_GetItem", "PyObject_Type", "Py_DecRef", "PyErr_Clear")
    readers = (address * 5)(*(ctypes.cast(getattr(ctypes.pythonapi, name), address) for name in names), describe)
    keeping_the_gil = ctypes.PYFUNCTYPE(None, address, ctypes.py_object, ctypes.c_int64, address)
    read_into, add_up_into = (keeping_the_gil((name, built)) for name in ("optdsl_read", "optdsl_add_up"))

    def read(tensors: list[Any]) -> Ints:
        found = np.empty((2, len(tensors)), np.int64)
        read_into(readers, tensors, len(tensors), _Memory.from_buffer(found))
        return found

    def add_up(tensors: list[Any]) -> list[int]:
        found = array("q", bytes(8 * len(tensors)))
        add_up_into(readers, tensors, len(tensors), _Memory.from_buffer(found))
        return found.tolist()

    return read, add_up
