"""A float32 number as a 16-bit weight, which is that number rounded to nearest, and an int16 remainder.

For bfloat16 the remainder is the difference of the two bit patterns, so the pair is exact. For float16 it counts
2**-15 of the weight's last place, which is exact for magnitudes from 2**-16 to the largest. Either way, a remainder
that outlives its weight moves the new one by half of a last place at most.
"""

from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.formats.base import Format
from optdsl.runtime.model.rounding import Noise
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.placements import Outline, Placement


class Split(Format):
    """The format of `exact_weights`. The model holds the weight, and the optimizer's state the remainder."""

    extra, state_dtype = "remainder", torch.int16

    @classmethod
    def suits(cls, param: Tensor, settings: Settings) -> bool:
        return settings.exact_weights and param.dtype.itemsize == 2

    @classmethod
    def recognises(cls, key: str, value: Any) -> bool:
        return key == "param:remainder"

    @property
    def kernel_name(self) -> str:
        return "SPLIT_F16" if self.dtype == torch.float16 else "SPLIT_BF16"

    def load(self, stored: Tensor, extra: Tensor, work: torch.dtype) -> Tensor:
        single = stored.float()
        if self.dtype == torch.float16:
            return torch.where(extra == 0, single, single + extra * _unit(single)).to(work)
        # Below zero, and on either side of an infinity, the bits don't run on.
        applies = single.isfinite() & ((single != 0) | (extra > 0))
        return (single.view(torch.int32) + extra * applies).view(torch.float32).to(work)

    def store(self, stored: Tensor, extra: Tensor, value: Tensor, noise: Noise | None, number: int) -> None:
        value = value.float()
        if self.dtype == torch.float16:
            single = stored.copy_(value).float()
            rest = (value - single) / _unit(single)
        else:
            bits = value.view(torch.int32)
            single = torch.where(value.isnan(), value, ((bits + 0x8000) & -0x10000).view(torch.float32))
            rest = bits - stored.copy_(single).float().view(torch.int32)
        extra.copy_(torch.where(single.isfinite(), rest, 0))

    @classmethod
    def saved_form(cls, value: Any, placement: Placement) -> Any:
        """Pairs of bytes along a new last axis, since neither gloo nor NCCL moves int16."""
        if value.dtype == torch.uint8:  # A library has put it in the optimizer as it was saved.
            return value
        pairs = placement.local(value).contiguous().unsqueeze(-1).view(torch.uint8)
        return placement.wrap(pairs, value, Outline((*value.shape, 2), range(value.ndim)))

    @classmethod
    def live_form(cls, saved: Any, placement: Placement, param: Tensor, what: str) -> Any:
        if not isinstance(saved, Tensor) or (saved.dtype, saved.shape[-1:]) != (torch.uint8, (2,)):
            return saved
        pairs = placement.local(saved).clone(memory_format=torch.contiguous_format)
        outline = Outline(saved.shape[:-1], (*range(saved.ndim - 1), None))
        return placement.wrap(pairs.view(torch.int16).squeeze(-1), saved, outline)


def _unit(single: Tensor) -> Tensor:
    """What a remainder of 1 is worth beside a float16 weight."""
    exponent = (single.view(torch.int32) & 0x7F800000).clamp_(min=113 << 23)
    return (exponent - (25 << 23)).view(torch.float32)
