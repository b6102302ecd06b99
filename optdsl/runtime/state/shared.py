"""Keeps shared states in the groups, as 0-d float64 tensors. A checkpoint holds them as numbers."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, is_capturing, read_options
from optdsl.runtime.model.rule import Rule, SharedState
from optdsl.runtime.placements import local

HOST = torch.device("cpu")


def home_of(groups: Sequence[Group]) -> torch.device:
    """The device of the shared values: the first parameter's if that is a GPU, since others may have no float64."""
    for group in groups:
        for first in group["params"]:
            return HOST if first.is_cpu or not (held := local(first)).is_cuda else held.device
    return HOST


def tensor_of(value: float | Tensor, home: torch.device) -> Tensor:
    """A new shared state. It is never an inference tensor, which a later step could not write."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return tensor_of(value, home)
    if isinstance(value, Tensor):
        return torch.empty((), dtype=torch.float64, device=home).copy_(value)
    return torch.scalar_tensor(value, dtype=torch.float64, device=home)


def settle(rule: Rule, groups: Sequence[dict[str, Any]]) -> None:
    """Makes each shared state a tensor in its home. One of the whole optimizer is the first group's, in all groups."""
    for state in rule.shared:
        home = home_of(groups)
        for group in groups:
            is_copy = state.scope == "optimizer" and group is not groups[0]
            group[state.name] = groups[0][state.name] if is_copy else _settled(rule, state, group, home)


def _settled(rule: Rule, state: SharedState, group: Group, home: torch.device) -> Tensor:
    value = group.get(state.name)
    if isinstance(value, Tensor) and (value.dtype, value.device, value.ndim) == (torch.float64, home, 0):
        return value
    if is_capturing():
        raise RuntimeError(f"'{state.name}' would be reset by every replay: call preinitialize() before capture")
    return tensor_of(state.first(read_options(rule, group)) if value is None else as_number(state, value), home)


def as_number(state: SharedState, value: Any) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise StateError(f"the group's '{state.name}' must be a number, not {value!r}")
    return float(value.detach() if isinstance(value, Tensor) else value)


def numbers_of(rule: Rule, group: Group) -> dict[str, float]:
    """The values of a group's shared states, but for those that can't be read."""
    held = ((state, group[state.name]) for state in rule.shared if state.name in group)
    return {state.name: as_number(state, x) for state, x in held if not isinstance(x, Tensor) or memory.has_values(x)}
