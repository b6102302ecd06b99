"""Floating-point numbers, in a tensor of their own dtype."""

import math
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.formats.base import Format
from optdsl.runtime.model.rounding import Noise, round_stochastically


class Floats(Format):
    """The format of every slot that no other format takes."""

    is_cast, kernel_name = True, "PLAIN"

    def load(self, stored: Tensor, extra: Any, work: torch.dtype) -> Tensor:
        """Gives the tensor itself if it has the working dtype, so that generated code updates it in place."""
        return stored if stored.dtype == work else stored.to(work)

    def store(self, stored: Tensor, extra: Any, value: Tensor, noise: Noise | None, number: int) -> None:
        if noise is not None and self.stochastic:
            if value.requires_grad:
                stored = stored.copy_(value).detach()  # Autograd sees a plain cast.
            value = round_stochastically(value, self.dtype, noise, number)
        stored.copy_(value)

    @classmethod
    def fill(cls, held: list[Any], value: float) -> None:
        """Fills both parts of a complex number, and rounds a value that is too large to infinity."""
        if value == 0 and math.copysign(1, value) > 0 and set(map(type, held)) == {Tensor}:
            torch._foreach_zero_(held)  # Most state starts so, and this is one call for all of it.
            return
        parts = list(map(torch.view_as_real, held)) if held[0].is_complex() else held
        super().fill(parts, value * math.inf if value and abs(value) > torch.finfo(parts[0].dtype).max else value)
