"""The random bits of `randn` and of stochastic rounding. This is the reference that every back end repeats.

All arithmetic is on 32-bit words, and wraps. `index` is an element's row-major index, and `step` is 1 in the first
update and in the methods that come before it.

    stream = a hash of rounding_seed and the parameter's position
    key(n) = mix(mix(stream + GOLDEN * n) ^ step)

`randn` draws `mix(index + key(n), key(n))`, for `n` from FIRST_NOISE. Rounding draws one word for each element:

    x     = index * GOLDEN + key(0 in an update, 1 in a method)
    word  = (x ^ x >> 16) + (the gradient's float32 bits << 9)
    noise = the top bits of word * multiplier_of(slot)

Slot 0 is the parameter, and the full-size states follow in the order declared. The word is uniform whatever the
gradient is, so rounding is unbiased. The gradient is there for loops that start the step count again, which would
otherwise repeat their bits. It is read as it is stored, and the shift leaves only its significand, so that neither
`maximize`, nor a loss scale that is a power of two, nor a wider dtype changes the word.

Shaped states take the next slots. Each has words of its own, from its own indices, with its values as the gradient.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.common.interface import FIRST_NOISE, LOW_INDEX_BITS

GOLDEN = 0x9E3779B9
# The multipliers and shifts of the "lowbias32" integer hash.
FIRST, SECOND = 0x7FEB352D, 0x846CA68B
# The low 10 bits of every slot's multiplier. The multiples of this number spread evenly modulo 2**7 and 2**10, so even
# a few neighbouring values of a bfloat16 or a float16 gradient give noise that covers its range evenly.
SPREAD = 561
FLOAT16_TINY, FLOAT16_MAX = 2.0**-14, 65504.0
# In a group that a checkpoint had elsewhere or in another order, the positions that its parameters had there.
POSITIONS_KEY = "optdsl_positions"
_WORD = 0xFFFFFFFF


def mix(x: Any, key: Any = 0) -> Any:
    """Hashes a 32-bit word, given as a Python int or an int64 tensor."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * FIRST) & _WORD
    x = ((x ^ (x >> 15) ^ key) * SECOND) & _WORD
    return x ^ (x >> 16)


def position_of(group: Mapping[str, Any], within: int, position: int) -> int:
    """The position that selects the bits of a group's parameter, which after a load may be the one that it had."""
    kept = group.get(POSITIONS_KEY, ())
    return int(kept[within]) if within < len(kept) else position


@lru_cache(maxsize=4096)
def stream_of(seed: int, position: int) -> int:
    return int(mix(mix(mix(seed) ^ (seed >> 32)) + GOLDEN * (position + 1)))


def multiplier_of(slot: int) -> int:
    return int(mix(slot + 1) << 10 & _WORD | SPREAD)


class Draws:
    """The random bits of one parameter in one call. `index` is needed for a selection of its elements.

    The arithmetic is in int32, which is twice as fast as int64. Its right shifts copy the sign bit, hence the masks.
    """

    def __init__(self, stream: int, step: float | Tensor, index: Tensor | None = None) -> None:
        self._stream, self._index = stream, index
        self._step = step.detach().to(torch.int64) if isinstance(step, Tensor) else int(step)

    def indexed(self, kind: str, number: int, like: Tensor) -> Tensor:
        """The values of a slot that is a function of each element's index, in the shape and dtype of `like`."""
        if kind == "named":
            return torch.ones_like(like)
        if kind == "uniform":
            key = self._key(FIRST_NOISE + number)
            x: Tensor = self._indices(like) + key  # The next three lines are `mix(x, key)`.
            x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(FIRST)
            x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).bitwise_xor_(key).mul_(_signed(SECOND))
            x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
            return (x >> 9).bitwise_and_(2**23 - 1).to(like.dtype).add_(0.5).mul_(2.0**-23)
        shift, bits = (LOW_INDEX_BITS, 32 - LOW_INDEX_BITS) if kind == "high" else (0, LOW_INDEX_BITS)
        return (self._indices(like) >> shift).bitwise_and_(2**bits - 1).to(like.dtype)

    def normal(self, number: int, like: Tensor) -> Tensor:
        """Standard normal noise, by the Box-Muller transform of the uniform streams `number` and `number + 1`."""
        radius, angle = (self.indexed("uniform", number + at, like) for at in range(2))
        return radius.log_().mul_(-2.0).sqrt_().mul_(angle.mul_(2 * torch.pi).cos_())

    def for_rounding(self, grad: Tensor, is_update: bool) -> "Noise":
        """The words for rounding. They are made at once, since `grad` may be a parameter that is about to change."""
        x = (self._indices(grad) * _signed(GOLDEN)).add_(self._key(int(not is_update)))
        x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
        return Noise(x.add_(grad.detach().resolve_neg().float().view(torch.int32), alpha=1 << 9))

    def _indices(self, like: Tensor) -> Tensor:
        index = self._index
        if index is None:
            dtype = torch.int32 if like.numel() < 2**31 else torch.int64
            index = torch.arange(like.numel(), dtype=dtype, device=like.device)
        return index.to(torch.int32).view(like.shape)

    def _key(self, number: int) -> Any:
        return _signed(mix(mix(self._stream + GOLDEN * number) ^ self._step))


class Noise(NamedTuple):
    """The int32 word of each element, from which every slot takes its bits for rounding."""

    words: Tensor

    def bits(self, slot: int, count: int, rows: slice = slice(None)) -> Tensor:
        """`count` random bits for each element of `rows`, in a new tensor."""
        product: Tensor = self.words[rows] * _signed(multiplier_of(slot))
        return product.bitwise_right_shift_(32 - count).bitwise_and_(2**count - 1)


def _signed(word: Any) -> Any:
    signed = (word ^ 0x80000000) - 0x80000000
    return signed.to(torch.int32) if isinstance(signed, Tensor) else signed


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: Noise, slot: int) -> Tensor:
    """Rounds up or down at random, to float32 values that the 16-bit `dtype` holds if they are within its range."""
    value = value.detach().to(torch.float32)
    if dtype == torch.bfloat16:
        # The sum can carry a NaN's payload into its exponent.
        return torch.where(value.isnan(), value, _cut(value, noise, slot, 16))
    size = value.abs()
    # Lifted by the least normal number, a subnormal has its last place where normal numbers have theirs.
    lift = (size < FLOAT16_TINY).float().mul_(FLOAT16_TINY)
    # Beyond the largest number the cast decides, so that a small step doesn't overflow by chance.
    return torch.where(size <= FLOAT16_MAX, _cut(size + lift, noise, slot, 13).sub_(lift).copysign_(value), value)


def _cut(value: Tensor, noise: Noise, slot: int, count: int) -> Tensor:
    """Adds noise to the low `count` bits, and clears them."""
    return noise.bits(slot, count).add_(value.view(torch.int32)).bitwise_and_(-(1 << count)).view(torch.float32)
