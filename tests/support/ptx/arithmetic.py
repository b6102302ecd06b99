"""The instructions that compute one result from a thread's own registers.

Each function takes the instruction and its source operands as arrays, and returns the result. Approximate instructions,
such as `ex2.approx`, are computed in full precision.
"""

import ctypes.util
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tests.support.ptx.errors import Unsupported
from tests.support.ptx.registers import dtype_of, joined


class Operation(NamedTuple):
    function: Callable
    modifiers: frozenset[str]  # Those that it knows. Any other might change the result.
    sources: tuple[str, ...]  # The type of each source operand, where "_" or none stands for the instruction's own.


OPERATIONS = {}

_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

_c_fma = ctypes.CDLL(ctypes.util.find_library("m")).fma
_c_fma.restype, _c_fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3


def compute(instruction, registers):
    function, _, types = OPERATIONS[instruction.name]
    target, *sources = instruction.operands
    types = [instruction.type if each == "_" else each for each in types or "_" * len(sources)]
    if instruction.name == "mad" and "wide" in instruction.modifiers:
        types[2] = f"{instruction.type[0]}{2 * int(instruction.type[1:])}"
    values = [registers.read(*each) for each in zip(sources, types, strict=True)]
    if "ftz" in instruction.modifiers:
        registers.write(target, _flushed(function(instruction, *map(_flushed, values))))
    else:
        registers.write(target, function(instruction, *values))


def _flushed(x):
    if x.dtype.kind != "f":
        return x
    return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, x * 0, x)


def _operation(name, modifiers="", sources=""):
    def register(function):
        OPERATIONS[name] = Operation(function, frozenset(modifiers.split()), tuple(sources.split()))
        return function

    return register


def _apply(function, _, *values):
    return function(*values)


for _name, _modifiers, _function in [
    ("add", "rn ftz", np.add),
    ("sub", "rn ftz", np.subtract),
    ("neg", "ftz", np.negative),
    ("abs", "ftz", np.abs),
    ("rem", "", np.fmod),
    ("and", "", np.bitwise_and),
    ("or", "", np.bitwise_or),
    ("xor", "", np.bitwise_xor),
    ("not", "", np.invert),
    ("sqrt", "rn approx ftz", np.sqrt),
    ("rcp", "rn approx ftz", np.reciprocal),
    ("rsqrt", "approx ftz", lambda x: 1 / np.sqrt(x)),
    ("ex2", "approx ftz", np.exp2),
    ("lg2", "approx ftz", np.log2),
    ("copysign", "", lambda sign, size: np.copysign(size, sign)),
    ("cvta", "to global local", lambda address: address),
]:
    _operation(_name, _modifiers)(partial(_apply, _function))


@_operation("selp", sources="_ _ pred")
def _select(_, x, y, test):
    return np.where(test, x, y)


@_operation("mul", "rn ftz lo hi wide")
def _multiply(instruction, x, y):
    if not instruction.modifiers & {"hi", "wide"}:
        return x * y
    if x.itemsize == 8:
        return (x.astype(object) * y.astype(object) >> 64).astype(x.dtype)
    product = x.astype(f"{x.dtype.kind}{2 * x.itemsize}") * y
    return product if "wide" in instruction.modifiers else (product >> 8 * x.itemsize).astype(x.dtype)


@_operation("mad", "lo hi wide")
def _multiply_and_add(instruction, x, y, z):
    return _multiply(instruction, x, y) + z


@_operation("fma", "rn rz rm rp ftz")
def _fused_multiply_and_add(instruction, x, y, z):
    if x.dtype == np.float64:
        if "rn" not in instruction.modifiers:
            raise Unsupported("directed rounding in float64")
        return np.vectorize(_c_fma, otypes=[np.float64])(x, y, z)
    # The product is exact in float64. An inexact sum is moved to its odd neighbour, so that it can be rounded again.
    product = x.astype(np.float64) * y
    total = product + z
    share = total - product
    error = (product - (total - share)) + (z - share)
    moves = np.isfinite(total) & (error != 0) & (total.view(np.uint64) % 2 == 0)
    return _rounded(np.where(moves, np.nextafter(total, error * np.inf), total), x.dtype, instruction.modifiers)


def _rounded(x, dtype, modifiers):
    nearest = x.astype(dtype)
    if "rz" in modifiers:
        return np.where(abs(nearest) > abs(x), np.nextafter(nearest, 0), nearest)
    if "rm" in modifiers:
        return np.where(nearest > x, np.nextafter(nearest, -np.inf), nearest)
    if "rp" in modifiers:
        return np.where(nearest < x, np.nextafter(nearest, np.inf), nearest)
    return nearest


@_operation("div", "rn approx full ftz")
def _divide(_, x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _extreme(with_nan, without_nan, instruction, *values):
    values = map(np.abs, values) if "abs" in instruction.modifiers else values
    return reduce(with_nan if "NaN" in instruction.modifiers else without_nan, values)


_operation("min", "NaN abs ftz")(partial(_extreme, np.minimum, np.fmin))
_operation("max", "NaN abs ftz")(partial(_extreme, np.maximum, np.fmax))


@_operation("setp", "eq ne lt le gt ge equ neu ltu leu gtu geu lo ls hi hs num nan ftz", "_ _")
def _compare(instruction, x, y):
    [name] = instruction.modifiers - {"ftz"}
    is_unordered = np.isnan(x) | np.isnan(y)
    if name in ("nan", "num"):
        return is_unordered == (name == "nan")
    holds = _RELATIONS[_UNSIGNED_RELATIONS.get(name, name.removesuffix("u"))](x, y)
    return holds | is_unordered if name.endswith("u") else holds & ~is_unordered


@_operation("cvt", "rn rz rm rp rni rzi rmi rpi sat ftz")
def _convert(instruction, *values):
    # Of two sources, the first becomes the high half.
    x = values[0] if len(values) == 1 else np.stack(values[::-1], axis=1)
    dtype, modifiers = dtype_of(instruction.types[0]), instruction.modifiers
    for name in modifiers & _TO_INTEGER.keys():
        x = _TO_INTEGER[name](x)
    if dtype.kind == "f":
        return _rounded(np.clip(np.nan_to_num(x), 0, 1) if "sat" in modifiers else x, dtype, modifiers)
    if x.dtype.kind != "f" and "sat" not in modifiers:
        return x.astype(dtype)
    limits, x = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    return np.where(x >= limits.max, limits.max, np.maximum(x, limits.min).astype(dtype))


@_operation("shl", sources="_ u32")
def _shift_left(_, x, count):
    return x << _at_most_the_width(count, x)


@_operation("shr", sources="_ u32")
def _shift_right(_, x, count):
    return x >> _at_most_the_width(count, x)


def _at_most_the_width(count, x):
    """NumPy defines a shift by the whole width as PTX does."""
    return np.minimum(count, 8 * x.itemsize).astype(x.dtype)


@_operation("shf", "l r wrap clamp")
def _funnel_shift(instruction, low, high, count):
    both = joined(np.stack([low, high], axis=1))
    count = count % 32 if "wrap" in instruction.modifiers else np.minimum(count, 32)
    return (both << count >> 32 if "l" in instruction.modifiers else both >> count).astype(np.uint32)


@_operation("bfe", sources="_ u8 u8")
def _extract_field(_, x, start, length):
    width, field = 8 * x.itemsize, _shift_right(_, x, start)
    spare = width - np.minimum(length, width)
    return np.where(length == 0, 0, _shift_right(_, _shift_left(_, field, spare), spare))


@_operation("bfi", sources="_ _ u8 u8")
def _insert_field(_, field, x, start, length):
    mask = _shift_left(_, ~_shift_left(_, ~np.zeros_like(x), length), start)
    return x & ~mask | _shift_left(_, field, start) & mask


@_operation("prmt")
def _permute_bytes(_, low, high, selector):
    """Each nibble of `selector` picks one of the eight bytes, or with its top bit that byte's sign."""
    choices = np.stack([low, high], axis=1).view(np.int8)
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(choices, nibbles & 7, axis=1)
    return np.where(nibbles & 8, picked >> 7, picked)


@_operation("lop3")
def _by_truth_table(_, x, y, z, table):
    result = np.zeros_like(x)
    for row in range(8):
        matches = (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
        result |= matches * (table >> row & 1)
    return result
