"""The dtypes in which a parameter's update is computed and its state is stored."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

from optdsl.runtime.rule import State
from optdsl.runtime.settings import REAL_DTYPES


@dataclass(frozen=True)
class Precision:
    """All of these are real: a complex tensor counts as pairs of reals."""

    param: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    work: torch.dtype
    is_complex: bool

    @property
    def machine_eps(self) -> float:
        return 2.0**-52 if self.param == torch.float64 else 2.0**-23

    @property
    def stores_bfloat16(self) -> bool:
        return torch.bfloat16 in (self.param, self.state)

    def of_state(self, state: State) -> torch.dtype:
        return {"element": self.state, "tensor": torch.float64}.get(state.level, self.work)


@cache
def precision_for(param: torch.dtype, grad: torch.dtype, state: torch.dtype | None) -> Precision:
    """Raises a TypeError whose text continues a sentence about the parameter."""
    if param.to_real() not in REAL_DTYPES:
        raise TypeError(f"has dtype {param}; optimizers take 16-, 32- and 64-bit floats, real or complex")
    if grad.to_real() not in REAL_DTYPES or grad.is_complex != param.is_complex:
        raise TypeError(f"has dtype {param}, which a gradient of dtype {grad} doesn't fit")
    if param.is_complex and state == torch.bfloat16:
        raise TypeError("is complex, and there is no complex bfloat16 for state_dtype to mean")
    real = param.to_real()
    # float16 can't hold the square of a gradient.
    state = state or (torch.float32 if real == torch.float16 else real)
    work = torch.float64 if torch.float64 in (real, state) else torch.float32
    return Precision(real, grad.to_real(), state, work, param.is_complex)
