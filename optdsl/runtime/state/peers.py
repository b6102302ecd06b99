"""What torch's own optimizers keep in a checkpoint. It is found by trying them, so it holds for any release."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from optdsl.common.interface import MAX_GRAD_NORM
from optdsl.runtime.model.rule import known_rules
from optdsl.runtime.model.settings import DEFAULTS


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
def _each_class() -> list[Keys]:
    """But for those that take no dense gradient, or need a closure."""
    found = []
    for name in torch.optim.__all__:
        with contextlib.suppress(RuntimeError, TypeError):
            found.append(keys_of(name))
    return found


@cache
def keys_of_all() -> Keys:
    """Those that some class has."""
    group = {key: value for each in _each_class() for key, value in each.group.items()}
    return Keys(group, frozenset().union(*(each.state for each in _each_class())))


def options_of_all() -> Iterator[frozenset[str]]:
    """The options of each of torch's classes, and of each imported rule, less the keys that any group may have."""
    common = {*DEFAULTS, "maximize", MAX_GRAD_NORM}
    yield from (frozenset(each.group.keys() - common) for each in _each_class())
    yield from (frozenset(option.name for option in rule.options) - common for rule in list(known_rules))
