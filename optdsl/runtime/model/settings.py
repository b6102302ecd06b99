"""Reads a group's settings, checks them against their table, and resolves them into what a plan depends on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from numbers import Integral, Real
from operator import methodcaller
from typing import Any

import torch

from optdsl.common.settings import SETTINGS, Setting, settings_beside
from optdsl.runtime.model.options import Group, OptionTypeError, read_options, unread_options
from optdsl.runtime.model.rule import Rule

REAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_FLOATS = (None, *REAL_DTYPES)  # Any other `state_dtype` asks for a format that is not floats.
_LIMIT_OF = methodcaller("get", "max_grad_norm")


@cache
def defaults_for(rule: Rule, kept: str | None = None) -> Mapping[str, Any]:
    """The settings that are keys of this rule's groups, with their defaults: all, or the "live" or "saved" ones."""
    wanted = [kept] if kept else ["live", "saved"]
    return {each.name: each.default for each in settings_beside(rule.own_keys) if each.kept in wanted}


def setting_of(rule: Rule, group: Group, name: str) -> Any:
    """A group's value of one setting, which is the default if the spec hides it."""
    return SETTINGS[name].default if name in rule.own_keys else group.get(name, SETTINGS[name].default)


def max_grad_norm_of(rule: Rule, groups: Sequence[Group]) -> float:
    """The limit on the norm of all gradients, or 0 if they are not measured."""
    limits = list(map(_LIMIT_OF, groups)) if "max_grad_norm" in defaults_for(rule) else []
    distinct = dict(zip(map(id, limits), limits, strict=True)).values()  # So that no Python runs for each group.
    return one_limit(map(limit_of, distinct))


def limit_of(max_grad_norm: Any) -> float:
    """Checks a value of `max_grad_norm`, and gives 0 for one that asks for no norm."""
    return 0.0 if max_grad_norm is None else float(_checked(SETTINGS["max_grad_norm"], max_grad_norm))


def one_limit(limits: Iterable[float]) -> float:
    """The limit that all groups have. Groups that differ in it are refused."""
    if len(found := set(limits)) > 1:
        raise ValueError(f"the norm is that of all groups, so they need one max_grad_norm, and have {sorted(found)}")
    return found.pop() if found else 0.0


def dtype_named(name: Any) -> Any:
    """The dtype that a name stands for, since configuration files can't hold one. Other values pass unchanged."""
    return vars(torch).get(name.removeprefix("torch."), name) if isinstance(name, str) else name


class ConflictError(ValueError, RuntimeError):
    """Arguments that contradict each other. It is a RuntimeError too, since torch's optimizers raise that."""


def capture_refusal(rule: Rule) -> ConflictError:
    return ConflictError(
        f"{rule.name} can't take capturable=True: the host has to wait for its decompositions, or to decide from the "
        "step count which matrix work to skip, and a captured graph would repeat one such decision for ever"
    )


@dataclass(frozen=True)
class Settings:
    """What a plan depends on in a group, beside the flags of its options. `max_grad_norm` is left out."""

    backend: str  # The argument's value, or "fused" for the kernels of whichever device holds a tensor.
    capturable: bool
    differentiable: bool
    state_dtype: torch.dtype | None
    min_8bit_size: int
    keep_32bit: tuple[str, ...]
    stochastic: bool
    rounding_seed: int
    exact_weights: bool
    offload: bool
    precise: frozenset[str]  # The states that the options keep out of 8 bits.
    fixed: tuple[Any, ...]  # The values of the rule's `fixed` fields.

    @staticmethod
    def of(rule: Rule, group: Group) -> Settings:
        """Checks a group's settings and resolves them. Groups that spell them alike share one object."""
        given = {
            name: _checked(SETTINGS[name], value)
            for name, default in defaults_for(rule).items()
            if (value := group.get(name, default)) is not default and not SETTINGS[name].is_option
        }
        given.pop("max_grad_norm", None)
        precise: tuple[str, ...] = ()
        if rule.precise_if and given.get("state_dtype") not in _FLOATS:
            options = read_options(rule, {**rule.first_modes, **group})
            precise = tuple(name for name, holds in rule.precise_if.items() if holds(options))
        fixed = tuple(map(unread_options(rule, group).__getitem__, rule.fixed)) if rule.fixed else ()
        return _resolved(rule.prefers_exact_weights, precise, fixed, **given)

    def of_member(self, group: Group, index: int, numel: int) -> Settings:
        """The settings that choose the formats of one of the group's parameters, which may be spared the 8 bits."""
        if self.state_dtype != torch.int8:
            return self
        names = group.get("param_names", ())
        # A library that puts partitions in place of the parameters leaves the names behind.
        is_kept = len(names) == len(group["params"]) and names[index] in self.keep_32bit
        return replace(self, state_dtype=torch.float32) if is_kept or numel < self.min_8bit_size else self


@lru_cache(maxsize=1024)
def _resolved(prefers_exact: bool, precise: tuple[str, ...], fixed: tuple[Any, ...], **changed: Any) -> Settings:
    given = {name: setting.default for name, setting in SETTINGS.items()} | changed
    backend = _chosen(given["backend"], given["foreach"], given["fused"])
    differentiable, exact = bool(given["differentiable"]), given["exact_weights"]
    if differentiable and backend in ("fused", "c", "triton"):
        raise ConflictError("autograd can't pass through a kernel: drop differentiable=True or the back end")
    if differentiable and (given["state_dtype"] not in _FLOATS or exact):
        raise ConflictError("autograd can't pass through 8-bit state or exact weights: drop differentiable=True")
    if differentiable and given["shard_state"]:
        raise ConflictError("autograd can't pass through a gather of the weights: drop differentiable or shard_state")
    return Settings(
        backend=backend,
        capturable=bool(given["capturable"]),
        differentiable=differentiable,
        state_dtype=given["state_dtype"],
        min_8bit_size=given["min_8bit_size"],
        keep_32bit=given["keep_32bit"],
        stochastic=given["rounding"] == "stochastic" or (given["rounding"] == "auto" and not differentiable),
        rounding_seed=given["rounding_seed"],
        exact_weights=prefers_exact and not differentiable if exact is None else exact,
        offload=bool(given["offload"]),
        precise=frozenset(precise),
        fixed=fixed,
    )


def _checked(setting: Setting, value: Any) -> Any:
    """The plain form of a value other than the default. One that the setting doesn't take raises an error."""
    match setting.kind:
        case "flag":
            if not isinstance(value, str):
                return bool(value)
            raise OptionTypeError(f"{setting.name} must be True or False, not the string {value!r}")
        case "int":
            if isinstance(value, (int, Integral)):
                return int(value)
            expected = "an int"
        case "limit":
            if isinstance(value, (float, int, Real)) and not isinstance(value, bool) and float(value) >= 0:
                return float(value)
            expected = "a number that is 0 or more, or None"
        case "names":
            if isinstance(value, tuple | list) and all(isinstance(each, str) for each in value):
                return tuple(value)
            expected = "a list of parameters' names"
        case _:
            allowed: Sequence[Any] = setting.choices
            if setting.kind == "dtype":
                value, allowed = dtype_named(value), [None, *map(dtype_named, allowed)]
            if value in allowed:
                return value
            expected = f"one of {', '.join(map(repr, allowed))}"
    raise OptionTypeError(f"{setting.name} must be {expected}, not {value!r}")


def _chosen(backend: str, foreach: bool | None, fused: bool | None) -> str:
    if foreach and fused:
        raise ConflictError("foreach=True and fused=True choose different back ends: pass only one")
    if backend == "auto":
        if foreach or fused:
            return "foreach" if foreach else "fused"
        return "auto" if foreach is None and fused is None else "single"
    for name, flag, meant in (("foreach", foreach, ("foreach",)), ("fused", fused, ("c", "triton"))):
        if flag is not None and flag != (backend in meant):
            raise ConflictError(f"{name}={flag} disagrees with backend={backend!r}: pass only one")
    return backend
