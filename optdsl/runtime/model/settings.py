"""The arguments that every optimizer has beside its spec's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

import torch

from optdsl.common.interface import EXACT_WEIGHTS
from optdsl.runtime.model.options import read_options, unread_options
from optdsl.runtime.model.rule import Rule

BACKENDS = ("auto", "single", "foreach", "c", "triton")
ROUNDINGS = ("auto", "stochastic", "nearest")
REAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
STATE_DTYPES = (None, *REAL_DTYPES, torch.int8)

# These three spell one choice, so a group that sets one of them inherits none.
CHOICE_DEFAULTS: dict[str, Any] = {"foreach": None, "fused": None, "backend": "auto"}
# These belong to the live optimizer: a checkpoint holds these defaults, and loading leaves them alone.
LIVE_DEFAULTS: dict[str, Any] = {
    **CHOICE_DEFAULTS,
    "capturable": False,
    "differentiable": False,
    "state_dtype": None,
    EXACT_WEIGHTS: None,
}
DEFAULTS: dict[str, Any] = {**LIVE_DEFAULTS, "rounding": "auto", "rounding_seed": 0}


@cache
def defaults_for(rule: Rule) -> Mapping[str, Any]:
    return {name: default for name, default in DEFAULTS.items() if name not in rule.own_keys}


def live_defaults_for(rule: Rule) -> dict[str, Any]:
    return {name: default for name, default in LIVE_DEFAULTS.items() if name not in rule.own_keys}


def dtype_named(name: Any) -> Any:
    """Configuration files can't hold a dtype."""
    return vars(torch).get(name.removeprefix("torch."), name) if isinstance(name, str) else name


class ConflictError(ValueError, RuntimeError):
    """Arguments that contradict each other. torch raises a RuntimeError for those that it has."""


def capture_refusal(rule: Rule) -> ConflictError:
    return ConflictError(
        f"{rule.name} can't take capturable=True: the host has to wait for its decompositions, or to decide from the "
        "step count which matrix work to skip, and a captured graph would repeat one such decision for ever"
    )


@dataclass(frozen=True)
class Settings:
    backend: str  # One of BACKENDS, or "fused" for the kernels of whichever device holds a tensor.
    capturable: bool
    differentiable: bool
    state_dtype: torch.dtype | None
    stochastic: bool
    rounding_seed: int
    exact_weights: bool
    precise: frozenset[str]  # The states that the options keep out of 8 bits.
    fixed: tuple[Any, ...]  # The values of the rule's `fixed` fields.

    @staticmethod
    def of(rule: Rule, group: Mapping[str, Any]) -> Settings:
        given = DEFAULTS | {name: group[name] for name in defaults_for(rule) if name in group}
        dtype = given["state_dtype"] = dtype_named(given["state_dtype"])
        for name in ("foreach", "fused", "capturable", "differentiable", EXACT_WEIGHTS):
            if isinstance(given[name], str):
                raise ValueError(f"{name} must be True or False, not the string {given[name]!r}")
        for name, allowed in (("backend", BACKENDS), ("rounding", ROUNDINGS), ("state_dtype", STATE_DTYPES)):
            if given[name] not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {given[name]!r}")
        if not isinstance(given["rounding_seed"], Integral):
            raise ValueError(f"rounding_seed must be an int, not {given['rounding_seed']!r}")
        backend = _chosen(given["backend"], given["foreach"], given["fused"])
        differentiable = bool(given["differentiable"])
        if differentiable and backend in ("fused", "c", "triton"):
            raise ConflictError("autograd can't pass through a kernel: drop differentiable=True or the back end")
        if differentiable and (dtype == torch.int8 or given[EXACT_WEIGHTS]):
            raise ConflictError("autograd can't pass through 8-bit state or exact weights: drop differentiable=True")
        tests = rule.precise_if.items() if dtype == torch.int8 else ()
        precise = frozenset(name for name, holds in tests if holds(read_options(rule, {**rule.first_modes, **group})))
        stochastic = given["rounding"] == "stochastic" or (given["rounding"] == "auto" and not differentiable)
        is_preferred = rule.prefers_exact_weights and not differentiable
        is_exact = is_preferred if given[EXACT_WEIGHTS] is None else bool(given[EXACT_WEIGHTS])
        storage = dtype, stochastic, int(given["rounding_seed"]), is_exact, precise
        fixed = tuple(map(unread_options(rule, group).__getitem__, rule.fixed)) if rule.fixed else ()
        return Settings(backend, bool(given["capturable"]), differentiable, *storage, fixed)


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
