"""Stochastic rounding to bfloat16. This is the reference for the generator that every back end repeats.

All arithmetic is on 32-bit words, and wraps:

    stream = a hash of rounding_seed and the parameter's position
    key    = mix(mix(stream + GOLDEN * (slot // 2)) ^ step)
    word   = mix(index + key, key)
    noise  = the low half of word for an even slot, and the high half for an odd one

`index` is the element's row-major index, and `step` is 1 in the first update. Slot 0 is the parameter, and the
full-size states follow in the order declared. The noise is added to the float32 bits, which are then cut.

`randn` draws words in the same way, with numbers from FIRST_NOISE in place of `slot // 2`, and blocks of 8-bit
codes with `FIRST_OF_BLOCKS + slot`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import FIRST_NOISE, LOW_INDEX_BITS
from optdsl.runtime.model.view import BLOCK

FIRST_OF_BLOCKS = 1 << 15
GOLDEN = 0x9E3779B9
# The multipliers and shifts of the "lowbias32" integer hash.
FIRST, SECOND = 0x7FEB352D, 0x846CA68B
_WORD = 0xFFFFFFFF


def mix(x: Any, key: Any = 0) -> Any:
    """For Python ints and int64 tensors."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * FIRST) & _WORD
    x = ((x ^ (x >> 15) ^ key) * SECOND) & _WORD
    return x ^ (x >> 16)


def stream_of(seed: int, position: int) -> int:
    return int(mix(mix(mix(seed) ^ (seed >> 32)) + GOLDEN * (position + 1)))


class Noise:
    """The random bits of one parameter in one step. `index` is needed for a selection of its elements."""

    def __init__(self, stream: int, step: float | Tensor, index: Tensor | None = None) -> None:
        self._stream, self._index = stream, index
        self._step = step.detach().to(torch.int64) if isinstance(step, Tensor) else int(step)
        self._words: dict[int, Tensor] = {}

    def indexed(self, kind: str, number: int, like: Tensor) -> Tensor:
        """A slot that follows from each element's index, in the shape and dtype of `like`."""
        if kind == "uniform":
            words = self._hash(FIRST_NOISE + number, self._indices(like))
            return (words >> 9).bitwise_and_(2**23 - 1).to(like.dtype).add_(0.5).mul_(2.0**-23)
        shift, bits = (LOW_INDEX_BITS, 32 - LOW_INDEX_BITS) if kind == "high" else (0, LOW_INDEX_BITS)
        return (self._indices(like) >> shift).bitwise_and_(2**bits - 1).to(like.dtype)

    def _indices(self, like: Tensor) -> Tensor:
        index = self._index
        if index is None:
            dtype = torch.int32 if like.numel() < 2**31 else torch.int64
            index = torch.arange(like.numel(), dtype=dtype, device=like.device)
        return index.to(torch.int32).view(like.shape)

    def bits(self, slot: int, like: Tensor) -> Tensor:
        """16 random bits for each element of `like`, in a new int32 tensor."""
        pair = slot // 2
        if pair not in self._words:
            self._words = {pair: self._hash(pair, self._indices(like))}
        words = self._words[pair]
        return (words >> 16).bitwise_and_(0xFFFF) if slot % 2 else words & 0xFFFF

    def of_blocks(self, slot: int, like: Tensor) -> Tensor:
        """The word of the first element of each block, with a row for each slice."""
        slices, length = len(like), math.prod(like.shape[1:])
        if self._index is None:
            starts = torch.arange(0, length, BLOCK, device=like.device)
            index = torch.arange(slices, device=like.device)[:, None] * length + starts
        else:
            index = self._index.reshape(slices, length)[:, ::BLOCK]
        return self._hash(FIRST_OF_BLOCKS + slot, index.to(torch.int32))

    def _hash(self, pair: int, index: Tensor) -> Tensor:
        """`mix` on int32 tensors, which is twice as fast. Their shifts copy the sign bit, hence the masks."""
        key = _signed(mix(mix(self._stream + GOLDEN * pair) ^ self._step))
        x: Tensor = index + key
        x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(FIRST)
        x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).bitwise_xor_(key).mul_(_signed(SECOND))
        return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def _signed(word: Any) -> Any:
    signed = (word ^ 0x80000000) - 0x80000000
    return signed.to(torch.int32) if isinstance(signed, Tensor) else signed


def round_stochastically(value: Tensor, bits: Tensor) -> Tensor:
    """float32 values that bfloat16 holds exactly. Uses up `bits`."""
    value = value.detach().to(torch.float32)
    rounded = bits.add_(value.view(torch.int32)).bitwise_and_(-0x10000).view(torch.float32)
    # The sum can carry a NaN's payload into its exponent.
    return torch.where(value.isnan(), value, rounded)
