"""Reads the facts that a kernel relies on from many tensors at once.

Every step does so for every parameter, gradient and state. From Python that takes longer than updating a small
tensor, so it is done in C where it can be.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from optdsl.runtime.c import library
from optdsl.runtime.errors import BuildError

_FACTS = attrgetter("shape", "dtype", "device")
_USUAL_WORDS = 10  # What the facts of a tensor with four axes take.


class Survey(NamedTuple):
    facts: object  # Equal for two lists exactly when their shapes, strides, dtypes and devices are.
    addresses: npt.NDArray[np.int64]  # 0 for a tensor without memory.


Surveyor = Callable[[list[Tensor]], Survey]


def surveyor() -> Surveyor:
    """The fastest at hand. Each raises RuntimeError or TypeError for anything that is not a strided tensor."""
    try:
        return _compiled(library.toolchain()) or in_python
    except BuildError:
        return in_python


def in_python(tensors: list[Tensor]) -> Survey:
    addresses = np.array(list(map(Tensor.data_ptr, tensors)), np.int64)
    return Survey((list(map(_FACTS, tensors)), list(map(Tensor.stride, tensors))), addresses)


class _Exchange(ctypes.Structure):
    """The start of DLPack's `DLPackExchangeAPI`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("older_table", ctypes.c_void_p),
        ("owning_functions", ctypes.c_void_p * 3),
        ("describe", ctypes.c_void_p),
    )


@cache
def _compiled(tools: library.Toolchain) -> Surveyor | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = _Exchange.from_address(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api"))
    if table.major != 1 or not table.describe:
        return None
    built = tools.start((Path(library.__file__).parent / "survey.c").read_text(encoding="utf-8"), {}).wait()
    address, number = ctypes.c_void_p, ctypes.c_int64
    # A function of this type keeps the GIL, and raises the exception that it leaves set.
    prototype = ctypes.PYFUNCTYPE(number, address, ctypes.py_object, number, address, address, number)
    readers = (address * 2)(ctypes.cast(ctypes.pythonapi.PyList_GetItem, address), table.describe)
    return partial(_in_c, partial(prototype(("optdsl_survey", built)), readers))


def _in_c(read: Callable[..., Any], tensors: list[Tensor], room: int = 0) -> Survey:
    count = len(tensors)
    room = room or _USUAL_WORDS * count
    words = np.empty(count + room, np.int64)
    start = words.ctypes.data
    used = read(tensors, count, start, start + count * words.itemsize, room)
    if used > room:
        return _in_c(read, tensors, used)
    return Survey(words[count : count + used].tobytes(), words[:count])
