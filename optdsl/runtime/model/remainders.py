"""A float32 number as a 16-bit weight, which is that number rounded to nearest, and an int16 remainder.

For bfloat16 the remainder is the difference of the two bit patterns, so the pair is exact. For float16 it counts
2**-15 of the weight's last place, which is exact for magnitudes from 2**-16 to the largest. Either way, a remainder
that outlives its weight moves the new one by half of a last place at most.
"""

import torch
from torch import Tensor


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    single = weight.float()
    if weight.dtype == torch.float16:
        return torch.where(remainder == 0, single, single + remainder * _unit(single))
    # Below zero, and on either side of an infinity, the bits don't run on.
    applies = single.isfinite() & ((single != 0) | (remainder > 0))
    return (single.view(torch.int32) + remainder * applies).view(torch.float32)


def split(value: Tensor, weight: Tensor, remainder: Tensor) -> None:
    value = value.float()
    if weight.dtype == torch.float16:
        single = weight.copy_(value).float()
        rest = (value - single) / _unit(single)
    else:
        bits = value.view(torch.int32)
        single = torch.where(value.isnan(), value, ((bits + 0x8000) & -0x10000).view(torch.float32))
        rest = bits - weight.copy_(single).float().view(torch.int32)
    remainder.copy_(torch.where(single.isfinite(), rest, 0))


def _unit(single: Tensor) -> Tensor:
    exponent = (single.view(torch.int32) & 0x7F800000).clamp_(min=113 << 23)
    return (exponent - (25 << 23)).view(torch.float32)
