"""The instructions that move values: between registers, to and from memory, and between the threads of a warp."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.support.ptx.errors import Unsupported
from tests.support.ptx.registers import WARP, dtype_of, unsigned


class Transfer(NamedTuple):
    function: Callable  # It takes the instruction, the registers, and the memories by name.
    modifiers: frozenset[str]


TRANSFERS = {}

_SPACES = "param global shared shared::cta"
_REDUCTIONS = {"add": np.add, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or}
_PASSING_NAN = {"min": np.minimum, "max": np.maximum}


def _transfer(name, modifiers=""):
    def register(function):
        TRANSFERS[name] = Transfer(function, frozenset(modifiers.split()))
        return function

    return register


@_transfer("mov")
def _move(instruction, registers, _):
    """Copies a register, packs a list of them into a wider one, or unpacks that."""
    target, source = instruction.operands
    size = dtype_of(instruction.type).itemsize
    if isinstance(source, list):
        values = registers.read(source, f"b{8 * size // len(source)}")
    elif isinstance(target, list):
        values = registers.read(source, instruction.type).view(unsigned(size // len(target))).reshape(-1, len(target))
    else:
        values = registers.read(source, instruction.type)
    registers.write(target, values)


@_transfer("ld", f"{_SPACES} v2 v4 v8 nc")
def _load(instruction, registers, memories):
    target, address = instruction.operands
    if "param" in instruction.modifiers:
        registers.write(target, registers.read(_parameter(address), instruction.type))
        return
    memory, targets = _memory_of(instruction, memories), _listed(target)
    addresses = registers.read(address, memory.address_type)
    values = memory.load(instruction, registers.threads, addresses, dtype_of(instruction.type), len(targets))
    registers.write(targets, values)


@_transfer("st", f"{_SPACES} v2 v4 v8")
def _store(instruction, registers, memories):
    address, source = instruction.operands
    if "param" in instruction.modifiers:
        registers.write(_parameter(address), registers.read(source, instruction.type))
        return
    memory, values = _memory_of(instruction, memories), registers.read(_listed(source), instruction.type)
    memory.store(instruction, registers.threads, registers.read(address, memory.address_type), values)


def _parameter(address):
    """A parameter is kept as a register of the same name."""
    if address.offset:
        raise Unsupported("a parameter with several fields")
    return address.base


def _memory_of(instruction, memories):
    for modifier in instruction.modifiers:
        if memory := memories.get(modifier.removesuffix("::cta")):
            return memory
    raise Unsupported("a generic address")


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


# The machine runs those below only on whole warps, in the order of their threads.


@_transfer("shfl", "sync bfly idx")
def _shuffle(instruction, registers, _):
    target, *sources = instruction.operands
    values, choice, limits, members = (registers.read(each, "b32") for each in sources)
    if (members != 2**WARP - 1).any():
        raise Unsupported("a shuffle within part of a warp")
    lane, choice, segment = registers.threads % WARP, choice % WARP, limits >> 8 & 31
    last = lane & segment | limits & 31 & ~segment
    other = lane ^ choice if "bfly" in instruction.modifiers else lane & segment | choice & ~segment
    registers.write(target, _from_lanes(values, np.where(other <= last, other, lane)))


def _from_lanes(values, lanes):
    """For each thread, the value that one lane of its warp has."""
    return values[np.arange(len(values)) // WARP * WARP + lanes]


@_transfer("redux", f"sync abs NaN {' '.join(_REDUCTIONS)}")
def _reduce(instruction, registers, _):
    """Each thread gets the reduction over the lanes that its own mask names."""
    target, source, mask = instruction.operands
    [name] = instruction.modifiers & _REDUCTIONS.keys()
    function = (_PASSING_NAN if "NaN" in instruction.modifiers else _REDUCTIONS)[name]
    values = registers.read(source, instruction.type)
    values = abs(values) if "abs" in instruction.modifiers else values
    is_member = registers.read(mask, "b32")[:, None] >> np.arange(WARP) & 1 == 1
    # All the reductions but the sum are unchanged by a thread's own value.
    terms = np.where(is_member, values.reshape(-1, WARP).repeat(WARP, axis=0), 0 if name == "add" else values[:, None])
    registers.write(target, function.reduce(terms, axis=1, dtype=values.dtype))


@_transfer("elect", "sync")
def _elect(instruction, registers, _):
    (leader, is_leader), _ = instruction.operands
    registers.write(leader, np.zeros_like(registers.threads))
    registers.write(is_leader, registers.threads % WARP == 0)


_MATRICES = "sync aligned m8n8 x1 x2 x4 trans shared shared::cta"


@_transfer("ldmatrix", _MATRICES)
def _load_matrices(instruction, registers, memories):
    targets, address = instruction.operands
    shared, threads = memories["shared"], registers.threads
    for number, target in enumerate(targets):
        places = _in_matrix(instruction, registers, shared, address, number)
        registers.write(target, np.hstack([shared.load(instruction, threads, at, unsigned(2), 1) for at in places]))


@_transfer("stmatrix", _MATRICES)
def _store_matrices(instruction, registers, memories):
    address, sources = instruction.operands
    shared = memories["shared"]
    for number, source in enumerate(sources):
        halves = registers.read(source, "b16x2")
        for half, at in enumerate(_in_matrix(instruction, registers, shared, address, number)):
            shared.store(instruction, registers.threads, at, halves[:, [half]])


def _in_matrix(instruction, registers, shared, address, number):
    """The addresses of the two 16-bit elements that each thread holds of an 8×8 matrix.

    Eight lanes each give the address of one of its rows. Four threads share a row, or with `trans` a column.
    """
    starts, lane = registers.read(address, shared.address_type), registers.threads % WARP
    for half in range(2):
        row, column = lane // 4, lane % 4 * 2 + half
        if "trans" in instruction.modifiers:
            row, column = column, row
        start = _from_lanes(starts, 8 * number + row)
        shared.check_alignment(instruction, registers.threads, start, 16)
        yield start + 2 * column
