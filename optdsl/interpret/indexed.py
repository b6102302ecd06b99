"""The functions of an element's index. `optdsl/runtime/model/rounding.py` defines the hash."""

import math

import numpy as np

from optdsl import ir
from optdsl.common.interface import FIRST_NOISE, LOW_INDEX_BITS
from optdsl.interpret.arithmetic import Array

_WORD = np.uint64(0xFFFFFFFF)


def indexed(node: ir.Indexed, shape: tuple[int, ...], stream: int, step: int) -> Array:
    index = np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)
    if node.kind != "uniform":
        return np.asarray(np.divmod(index, 2**LOW_INDEX_BITS)[node.kind == "low"], np.float64)
    key = _mix(_mix(np.asarray(stream + 0x9E3779B9 * (FIRST_NOISE + node.number), np.uint64)) ^ np.uint64(step))
    return np.asarray((_mix(index + key, key) // 2**9 + 0.5) / 2**23)


def normal(number: int, shape: tuple[int, ...], stream: int, step: int) -> Array:
    """Standard normal noise, by the Box-Muller transform of the uniform streams `number` and `number + 1`."""
    first, second = (indexed(ir.Indexed("uniform", number + at), shape, stream, step) for at in range(2))
    return np.asarray(np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second))


def stream_after(stream: int, calls: int) -> int:
    """The stream from which a method draws, once it has been called so many times."""
    return stream ^ int(_mix(np.asarray(calls, np.uint64)))


def _mix(x: Array, key: Array | int = 0) -> Array:
    x = x & _WORD
    x = (x ^ x // 2**16) * np.uint64(0x7FEB352D) & _WORD
    x = (x ^ x // 2**15 ^ np.asarray(key, np.uint64)) * np.uint64(0x846CA68B) & _WORD
    return np.asarray(x ^ x // 2**16, np.uint64)
