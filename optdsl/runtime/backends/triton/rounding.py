"""On the device: bfloat16 by integer arithmetic, with the random bits of `optdsl.runtime.model.rounding`."""

from typing import NamedTuple

import triton.language as tl

from optdsl.runtime.backends.triton import device
from optdsl.runtime.backends.triton.layout import FIRST, STEP, STREAM
from optdsl.runtime.backends.triton.tiles import Place
from optdsl.runtime.model import rounding as reference

_GOLDEN, _FIRST, _SECOND = map(tl.constexpr, (reference.GOLDEN, reference.FIRST, reference.SECOND))
_FIRST_OF_BLOCKS = tl.constexpr(reference.FIRST_OF_BLOCKS)


class Seed(NamedTuple):
    """What a tensor's random bits depend on in this step, as 32-bit words."""

    stream: tl.tensor
    step: tl.tensor
    first_index: tl.tensor


@device.function
def seed_of(entry: tl.tensor, ahead: tl.constexpr = 0) -> Seed:
    """`ahead` is 1 where `step` has not been advanced."""
    step = tl.load(tl.load(entry + STEP).to(tl.pointer_type(tl.float64))) + ahead
    stream, first_index = tl.load(entry + STREAM), tl.load(entry + FIRST)
    return Seed(stream.to(tl.uint32), step.to(tl.int64).to(tl.uint32), first_index.to(tl.uint32))


@device.function
def _plus(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.add(x, y, sanitize_overflow=False)


@device.function
def _mix(x: tl.tensor, key: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), _FIRST, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 15) ^ key, _SECOND, sanitize_overflow=False)
    return x ^ (x >> 16)


@device.function
def _word(seed: Seed, pair: tl.constexpr, offsets: tl.tensor) -> tl.tensor:
    key = _mix(_mix(_plus(seed.stream, _GOLDEN * pair % 2**32), 0) ^ seed.step, 0)
    return _mix(_plus(offsets.to(tl.uint32), _plus(seed.first_index, key)), key)


@device.function
def noise(seed: Seed, slot: tl.constexpr, offsets: tl.tensor) -> tl.tensor:
    """16 random bits for each element. Two slots share a word, which the compiler then computes once."""
    word = _word(seed, slot // 2, offsets)
    return word >> 16 if slot % 2 == 1 else word & 0xFFFF


@device.function
def of_blocks(seed: Seed, slot: tl.constexpr, firsts: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """A word for each element, from the offsets of the blocks' first ones."""
    places = tl.mul(tl.arange(0, size).to(tl.uint32), _GOLDEN, sanitize_overflow=False)
    return _plus(_word(seed, _FIRST_OF_BLOCKS + slot, firsts), places[None, :])


@device.function
def indexed(seed: Seed, kind: tl.constexpr, pair: tl.constexpr, at: Place, config: tl.constexpr) -> tl.tensor:
    """A slot that follows from each element's index."""
    if kind == "uniform":
        value = ((_word(seed, pair, at.offsets) >> 9).to(config.work) + 0.5) * 2.0**-23
    else:
        index = _plus(at.offsets.to(tl.uint32), seed.first_index)
        value = (index >> 12 if kind == "high" else index & 0xFFF).to(config.work)
    return value


@device.function
def widen(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@device.function
def narrow(value: tl.tensor, random_bits: tl.tensor) -> tl.tensor:
    """From float32. Without random bits it rounds to the nearest, and ties to even."""
    bits = value.to(tl.uint32, bitcast=True)
    carry = 0x7FFF + ((bits >> 16) & 1) if random_bits is None else random_bits
    # The sum can carry a NaN's payload into its exponent.
    high = tl.where(value != value, 0x7FC0, _plus(bits, carry) >> 16)
    return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
