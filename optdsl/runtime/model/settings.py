"""The arguments that every optimizer has beside its spec's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

BACKENDS = ("auto", "single", "foreach", "c", "triton")
ROUNDINGS = ("auto", "stochastic", "nearest")
REAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# These three spell one choice, so a group that sets one of them inherits none.
CHOICE_DEFAULTS: dict[str, Any] = {"foreach": None, "fused": None, "backend": "auto"}
# These belong to the live optimizer: a checkpoint holds these defaults, and loading leaves them alone.
LIVE_DEFAULTS: dict[str, Any] = {**CHOICE_DEFAULTS, "capturable": False, "differentiable": False, "state_dtype": None}
DEFAULTS: dict[str, Any] = {**LIVE_DEFAULTS, "rounding": "auto", "rounding_seed": 0}


class ConflictError(ValueError, RuntimeError):
    """Arguments that contradict each other. torch raises a RuntimeError for those that it has."""


@dataclass(frozen=True)
class Settings:
    backend: str  # One of BACKENDS, or "fused" for the kernels of whichever device holds a tensor.
    capturable: bool
    differentiable: bool
    state_dtype: torch.dtype | None
    stochastic: bool
    rounding_seed: int

    @staticmethod
    def of(group: Mapping[str, Any]) -> Settings:
        given = {name: group.get(name, default) for name, default in DEFAULTS.items()}
        if isinstance(dtype := given["state_dtype"], str):
            given["state_dtype"] = vars(torch).get(dtype.removeprefix("torch."), dtype)
        for name in ("foreach", "fused", "capturable", "differentiable"):
            if isinstance(given[name], str):
                raise ValueError(f"{name} must be True or False, not the string {given[name]!r}")
        for name, allowed in (("backend", BACKENDS), ("rounding", ROUNDINGS), ("state_dtype", (None, *REAL_DTYPES))):
            if given[name] not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {given[name]!r}")
        if not isinstance(given["rounding_seed"], Integral):
            raise ValueError(f"rounding_seed must be an int, not {given['rounding_seed']!r}")
        backend = _chosen(given["backend"], given["foreach"], given["fused"])
        differentiable = bool(given["differentiable"])
        if differentiable and backend in ("fused", "c", "triton"):
            raise ConflictError("autograd can't pass through a kernel: drop differentiable=True or the back end")
        stochastic = given["rounding"] == "stochastic" or (given["rounding"] == "auto" and not differentiable)
        storage = given["state_dtype"], stochastic, int(given["rounding_seed"])
        return Settings(backend, bool(given["capturable"]), differentiable, *storage)


def _chosen(backend: str, foreach: bool | None, fused: bool | None) -> str:
    if foreach and fused:
        raise ConflictError("foreach=True and fused=True choose different back ends: pass only one")
    if backend == "auto":
        if foreach or fused:
            return "foreach" if foreach else "fused"
        return "auto" if foreach is None and fused is None else "single"
    for name, flag, meant in (("foreach", foreach, ("foreach",)), ("fused", fused, ("c", "triton"))):
        if flag is not None and bool(flag) != (backend in meant):
            raise ConflictError(f"{name}={flag} disagrees with backend={backend!r}: pass only one")
    return backend
