"""How a slot's values are stored, with the loads and stores in torch operations."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from optdsl.runtime.model import blocks, remainders
from optdsl.runtime.model.rounding import Noise, round_stochastically


@dataclass(frozen=True)
class Format:
    """Floating-point numbers. A complex tensor counts as pairs of reals of `dtype`."""

    # The name and dtype of a second tensor, if the values take two.
    extra: ClassVar[tuple[str, torch.dtype] | None] = None

    dtype: torch.dtype
    is_complex: bool = False
    stochastic: bool = False

    @property
    def tensor_dtype(self) -> torch.dtype:
        return self.dtype.to_complex() if self.is_complex else self.dtype

    def load(self, stored: Tensor, extra: Any, work: torch.dtype) -> Tensor:
        """The tensor itself if it has the working dtype, so that generated code updates it in place."""
        return stored if stored.dtype == work else stored.to(work)

    def store(self, stored: Tensor, extra: Any, value: Tensor, noise: Noise | None, number: int) -> None:
        """`number` chooses the slot's own random bits."""
        if noise is not None and self.stochastic:
            if value.requires_grad:
                stored = stored.copy_(value).detach()  # Autograd sees a plain cast.
            value = round_stochastically(value, self.dtype, noise, number)
        stored.copy_(value)


@dataclass(frozen=True)
class Blocks(Format):
    """8-bit codes. Rounding them to nearest would lose a slow decay, so an update never does."""

    extra = "scales", torch.float32

    @property
    def tensor_dtype(self) -> torch.dtype:
        return torch.float32

    def load(self, stored: Tensor, extra: Tensor, work: torch.dtype) -> Tensor:
        return blocks.decode(stored, extra, torch.empty_like(stored, dtype=work))

    def store(self, stored: Tensor, extra: Tensor, value: Tensor, noise: Noise | None, number: int) -> None:
        blocks.encode(value.expand(stored.shape), stored, extra, noise if self.stochastic else None, number)


@dataclass(frozen=True)
class Split(Format):
    """A 16-bit weight, and what it lacks of a float32 one."""

    extra = "remainder", torch.int16

    def load(self, stored: Tensor, extra: Tensor, work: torch.dtype) -> Tensor:
        return remainders.joined(stored, extra).to(work)

    def store(self, stored: Tensor, extra: Tensor, value: Tensor, noise: Noise | None, number: int) -> None:
        remainders.split(value, stored, extra)
