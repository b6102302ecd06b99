"""What torch's own optimizers keep in a checkpoint. It is found by trying them, so it holds for any release."""

import contextlib
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

# What torch's schedulers, and `named_parameters()`, add to a group.
_ADDED = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class Keys(NamedTuple):
    group: dict[str, Any]  # With their defaults.
    state: frozenset[str]


@cache
def keys_of(name: str) -> Keys:
    """Those of a class of `torch.optim`, after a step with its optional states switched on."""
    cls = getattr(torch.optim, name)
    switches = {"momentum": 0.5, "amsgrad": True, "centered": True}
    with _disable_current_modes(), torch.inference_mode(False), torch.device("cpu"):
        param = torch.ones(1, 1, dtype=torch.float32)
        param.grad, defaults = param.clone(), cls([param]).defaults
        optimizer = cls([param], **{key: value for key, value in switches.items() if key in defaults})
        # Past the user's global hooks.
        with torch.no_grad():
            inspect.unwrap(cls.step)(optimizer)
    return Keys(defaults, frozenset(optimizer.state[param]))


@cache
def _each_class() -> dict[str, Keys]:
    """By name, but for those that take no dense gradient, or need a closure."""
    found = {}
    for name in torch.optim.__all__:
        with contextlib.suppress(RuntimeError, TypeError):
            found[name] = keys_of(name)
    return found


@cache
def keys_of_all() -> Keys:
    """Those that some class has."""
    group = {key: value for each in _each_class().values() for key, value in each.group.items()}
    return Keys(group, frozenset().union(*(each.state for each in _each_class().values())))


def classes_that_saved(group: Mapping[str, Any]) -> list[str]:
    """The names of torch's classes whose groups have exactly this one's keys."""
    if "rounding_seed" in group:
        return []
    return [name for name, keys in _each_class().items() if group.keys() - _ADDED == keys.group.keys()]
