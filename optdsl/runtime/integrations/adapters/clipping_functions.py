"""Tells when torch's functions are asked to clip the gradients of some parameters. torch has no hook for that."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

Listener = Callable[[list[Tensor]], None]
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener`, which may refuse, with the parameters whose gradients are about to be clipped."""
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@cache
def _install() -> None:
    # `clip_grad_norm_` looks the first up at each call, so it is reached however that was imported.
    for owner, name in ((torch.nn.utils.clip_grad, "_clip_grads_with_norm_"), (torch.nn.utils, "clip_grad_value_")):
        setattr(owner, name, _announced(getattr(owner, name)))


def _announced(clip: Callable[..., None]) -> Callable[..., None]:
    @wraps(clip)
    def announced(parameters: Any, *arguments: Any, **options: Any) -> None:
        # A limit of infinity only measures.
        if _listeners and (arguments or (options.get("clip_value"),))[0] != math.inf:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            for listener in _listeners:
                listener(parameters)
        clip(parameters, *arguments, **options)

    return announced
