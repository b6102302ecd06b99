"""On the device: 16-bit floats by integer arithmetic, with the random bits of `optdsl.runtime.model.rounding`."""

from typing import NamedTuple

import triton.language as tl

from optdsl.common.interface import FIRST_NOISE, LOW_INDEX_BITS
from optdsl.runtime.backends.triton import device
from optdsl.runtime.backends.triton.layout import FIRST, STEP, STREAM
from optdsl.runtime.backends.triton.tiles import Place
from optdsl.runtime.model import rounding as reference

_GOLDEN, _FIRST, _SECOND = map(tl.constexpr, (reference.GOLDEN, reference.FIRST, reference.SECOND))
_FLOAT16_TINY, _FLOAT16_MAX = map(tl.constexpr, (reference.FLOAT16_TINY, reference.FLOAT16_MAX))
_FIRST_NOISE, _LOW_BITS, _LOW_MASK = map(tl.constexpr, (FIRST_NOISE, LOW_INDEX_BITS, 2**LOW_INDEX_BITS - 1))


class Seed(NamedTuple):
    """What a tensor's random bits depend on in this step, as 32-bit words."""

    stream: tl.tensor
    step: tl.tensor
    first_index: tl.tensor


@device.function
def seed_of(entry: tl.tensor, ahead: tl.constexpr = False) -> Seed:
    """Loads a tensor's seed. A kernel that runs before `step` is advanced is `ahead`."""
    step = tl.load(tl.load(entry + STEP).to(tl.pointer_type(tl.float64))) + (1 if ahead else 0)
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
def _key(seed: Seed, number: tl.constexpr) -> tl.tensor:
    return _mix(_mix(_plus(seed.stream, _GOLDEN * number % 2**32), 0) ^ seed.step, 0)


@device.function
def words(seed: Seed, at: Place, grad: tl.tensor, config: tl.constexpr, ahead: tl.constexpr = False) -> tl.tensor:
    """Each element's word for rounding, from the gradient as it was loaded. A kernel `ahead` has a key of its own."""
    number: tl.constexpr = 1 if ahead else 0
    x = at.offsets.to(tl.uint32)
    if config.stochastic or config.stochastic_codes:
        x = _plus(tl.mul(_plus(x, seed.first_index), _GOLDEN, sanitize_overflow=False), _key(seed, number))
        x = _plus(x ^ (x >> 16), grad.to(tl.float32).to(tl.uint32, bitcast=True) << 9)
    return x


@device.function
def noise(words: tl.tensor, multiplier: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """`count` random bits for each element of the slot that has this multiplier."""
    return tl.mul(words, multiplier, sanitize_overflow=False) >> (32 - count)


@device.function
def indexed(seed: Seed, kind: tl.constexpr, at: Place, config: tl.constexpr, draw: tl.constexpr) -> tl.tensor:
    """The values of a slot that is not stored, but computed from each element's index. Each `draw` has its own key."""
    if kind == "uniform":
        key = _key(seed, _FIRST_NOISE + draw)
        bits = _mix(_plus(at.offsets.to(tl.uint32), _plus(seed.first_index, key)), key)
        value = ((bits >> 9).to(config.work) + 0.5) * 2.0**-23
    elif kind == "named":  # A kernel sees no row that the gradient lacks.
        value = tl.full(at.offsets.shape, 1, config.work)
    else:
        index = _plus(at.offsets.to(tl.uint32), seed.first_index)
        value = (index >> _LOW_BITS if kind == "high" else index & _LOW_MASK).to(config.work)
    return value


@device.function
def widen(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@device.function
def narrow(value: tl.tensor, random_bits: tl.tensor) -> tl.tensor:
    """Rounds float32 to bfloat16 with 16 random bits or, if those are None, to the nearest with ties to even."""
    bits = value.to(tl.uint32, bitcast=True)
    carry = 0x7FFF + ((bits >> 16) & 1) if random_bits is None else random_bits
    # The sum can carry a NaN's payload into its exponent.
    high = tl.where(value != value, 0x7FC0, _plus(bits, carry) >> 16)
    return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@device.function
def for_float16(value: tl.tensor, random_bits: tl.tensor) -> tl.tensor:
    """Rounds with 13 random bits, to a float32 that a cast leaves as it is if it is within float16's range."""
    size = tl.abs(value)
    lift = tl.where(size < _FLOAT16_TINY, _FLOAT16_TINY, 0.0)
    cut = _plus((size + lift).to(tl.uint32, bitcast=True), random_bits) >> 13 << 13
    sign = value.to(tl.uint32, bitcast=True) >> 31 << 31
    rounded = (cut.to(tl.float32, bitcast=True) - lift).to(tl.uint32, bitcast=True) | sign
    return tl.where(size <= _FLOAT16_MAX, rounded.to(tl.float32, bitcast=True), value)
