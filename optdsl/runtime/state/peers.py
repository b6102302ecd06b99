"""What torch's own optimizers keep in a checkpoint. It is found by trying them, so it holds for any release."""

import contextlib
import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes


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
def keys_of_all() -> Keys:
    """Those that some class has, among the classes that take a dense gradient and need no closure."""
    found = []
    for name in torch.optim.__all__:
        with contextlib.suppress(RuntimeError, TypeError):
            found.append(keys_of(name))
    group = {key: value for each in found for key, value in each.group.items()}
    return Keys(group, frozenset().union(*(each.state for each in found)))
