"""Decides, without changing anything, how each parameter of a group is to be updated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE
from optdsl.runtime import layout, routing
from optdsl.runtime.options import is_capturing, read_options
from optdsl.runtime.precision import Precision, precision_for
from optdsl.runtime.routing import Route
from optdsl.runtime.rule import GroupValues, Rule, State, Variant
from optdsl.runtime.settings import Settings
from optdsl.runtime.sharding import dtensors
from optdsl.runtime.sharding.routing import route_shard
from optdsl.runtime.sharding.state import layout_type
from optdsl.runtime.state import StateLayout

# Ranks gather bucket by bucket, so nothing that may differ between them can choose the back end.
_GATHERED = Route("foreach", "its shards are gathered for a matrix routine")


@dataclass(frozen=True)
class Treatment:
    """All that decides which code updates a parameter. Those that agree in it form a bucket."""

    rule: Rule
    variant: Variant
    settings: Settings
    route: Route
    device: torch.device
    precision: Precision
    ndim: int | None  # Only if the rule reads it.
    is_sparse: bool
    is_empty: bool
    is_dtensor: bool = False
    in_rounds: bool = False  # Whether it is a shard whose update depends on the rest of its tensor.
    flags: tuple[bool | None, ...] = ()

    @property
    def capturable(self) -> bool:
        return self.settings.capturable and self.route.backend != "c" and not self.is_sparse

    @property
    def scalars_on_device(self) -> bool:
        return self.capturable or self.in_rounds or self.route.backend == "triton"

    @property
    def gathers(self) -> bool:
        """Whether it is a shard that a matrix routine needs whole."""
        return self.in_rounds and bool(self.variant.cuts_under(self.flags))

    def options(self, group: Mapping[str, Any], grad_scale: Tensor | None = None) -> dict[str, Any]:
        options = read_options(self.rule, group, self._read_tensor)
        options[GRAD_SCALE] = None if grad_scale is None else self._read_tensor("grad_scale", grad_scale)
        options["machine_eps"] = self.precision.machine_eps
        options["ndim"] = None if self.ndim is None else float(self.ndim)
        return options

    def _read_tensor(self, name: str, value: Tensor) -> float | Tensor:
        beside_triton = self.route.backend == "triton" and value.device.type != "cpu"
        if not (self.capturable or self.settings.differentiable or beside_triton):
            return float(value.detach())
        if value.device != self.device and is_capturing():
            raise RuntimeError(f"{name} is on {value.device}: to follow it, a captured step needs it on {self.device}")
        return value.to(self.device, torch.float64).reshape(())

    def group_values(self, options: Mapping[str, Any]) -> tuple[GroupValues, tuple[bool | None, ...]]:
        """The variant's group values, and its flags, with None for one that can't be read."""
        for name, is_misused in self.variant.none_misuses.items():
            misused = options[name] is None and is_misused(options)
            # If it rests on a tensor that can't be read, both sides are computed.
            if (self.capturable and isinstance(misused, Tensor)) or misused:
                raise TypeError(f"{self.rule.name}: {name} is None, but with these options the update uses it")
        values: Any = self.variant.group_values(options)
        flags = values[: len(self.variant.flags)]
        readable = self.settings.differentiable or not self.capturable
        if readable and any(isinstance(flag, Tensor) for flag in flags):
            flags = tuple(map(bool, flags))
            values = values._replace(**dict(zip(self.variant.flags, flags, strict=True)))
        return values, tuple(None if isinstance(flag, Tensor) else flag for flag in flags)

    def under(self, group: Mapping[str, Any], grad_scale: Tensor | None) -> Treatment:
        """Itself with the flags that the group's options give."""
        options = self.options(group, grad_scale)
        settled = replace(self, flags=self.group_values(options)[1])
        if settled.gathers and self.route != _GATHERED:
            return replace(self, route=_GATHERED).under(group, grad_scale)
        if None not in settled.flags:
            return settled
        flags = dict(zip(self.variant.flags, settled.flags, strict=True))
        for state in self.variant.states:
            tests = [flags[name] if flags[name] is None else flags[name] == holds for name, holds in state.guard]
            if None in tests and False not in tests:
                names = " and ".join(name for name in state.guard_fields if isinstance(options[name], Tensor))
                raise RuntimeError(
                    f"{self.rule.name}: {names} decides whether the state '{state.name}' exists, so with "
                    "capturable=True it must be a number, not a tensor"
                )
        if self.in_rounds:
            raise RuntimeError(
                f"{self.rule.name}: with capturable=True and sharded parameters, an option that a condition "
                "depends on must be a number, not a tensor"
            )
        return replace(settled, route=Route("single", "a condition depends on a tensor option that can't be read"))

    @cached_property
    def states(self) -> tuple[State, ...]:
        """The states whose guards hold."""
        flags = dict(zip(self.variant.flags, self.flags, strict=True))
        return tuple(state for state in self.variant.states if all(flags[name] == holds for name, holds in state.guard))

    def state_layout(self, param: Tensor, label: str) -> StateLayout:
        return layout_type(param)(param, label, self.variant, self.precision, self.scalars_on_device)


def label_of(group: Mapping[str, Any], index: int, first_position: int) -> str:
    names = group.get("param_names")
    return f"parameter '{names[index]}'" if names and index < len(names) else f"parameter {first_position + index}"


def describe(rule: Rule, param: Tensor, grad: Tensor, label: str, settings: Settings) -> tuple[Variant, Precision]:
    variant = rule.variant_for(param.ndim)
    if variant is None:
        raise ValueError(f"{rule.name} has no rule for {label}, which has shape {tuple(param.shape)}")
    try:
        return variant, precision_for(param.dtype, grad.dtype, settings.state_dtype)
    except TypeError as error:
        raise TypeError(f"{label} {error}") from None


def assign(
    rule: Rule,
    group: Mapping[str, Any],
    grads: Sequence[Tensor | None],
    first_position: int,
    grad_scale: Tensor | None = None,
) -> dict[Treatment, list[int]]:
    """The indices in the group of the parameters that have a gradient, by treatment."""
    settings, params = Settings.of(group), group["params"]
    active = {index: dtensors.local(params[index]) for index, grad in enumerate(grads) if grad is not None}
    shared = sharing_memory(active)
    unsettled: dict[Treatment, list[int]] = {}
    for index, grad in enumerate(grads):
        if grad is None:
            continue
        param, label = params[index], label_of(group, index, first_position)
        variant, precision = describe(rule, param, grad, label, settings)
        is_dtensor, in_rounds = dtensors.is_dtensor(param) or dtensors.is_dtensor(grad), False
        if is_dtensor:
            route, in_rounds = route_shard(param, grad, label, variant, precision, settings, index in shared)
        else:
            route = routing.choose(param, grad, label, variant, precision, settings, index in shared)
        ndim = param.ndim if variant.reads_ndim else None
        sparse, empty = grad.layout != torch.strided, param.numel() == 0
        treatment = Treatment(
            rule, variant, settings, route, param.device, precision, ndim, sparse, empty, is_dtensor, in_rounds
        )
        unsettled.setdefault(treatment, []).append(index)
    buckets: dict[Treatment, list[int]] = {}
    for treatment, indices in unsettled.items():
        buckets.setdefault(treatment.under(group, grad_scale), []).extend(indices)
    return {treatment: sorted(indices) for treatment, indices in buckets.items()}


def has_address(tensor: Tensor) -> bool:
    return routing.is_plain(tensor) and tensor.numel() > 0 and not tensor.is_meta and layout.has_storage(tensor)


def sharing_memory(params: dict[int, Tensor]) -> set[int]:
    counts = Counter(map(id, params.values()))
    repeated = {index for index, param in params.items() if counts[id(param)] > 1}
    return repeated | layout.overlapping({index: param for index, param in params.items() if has_address(param)})
