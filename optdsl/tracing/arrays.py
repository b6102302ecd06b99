"""Turns torch's values into the interpreter's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.interpret import Array
from optdsl.runtime.backends.torch.matrices import prefers_bfloat16
from optdsl.runtime.model import memory
from optdsl.runtime.model.rounding import stream_of


def as_array(value: Any) -> Any:
    """A tensor's values as a dense float64 copy, with a last axis of 2 if they are complex. Other values pass."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach().cpu().resolve_conj().resolve_neg()
    value = value if value.layout == torch.strided else memory.coalesced(value).to_dense()
    return (torch.view_as_real(value) if value.is_complex() else value).double().numpy().copy()


def named_by(grad: Tensor | None) -> Array | None:
    """Which elements a sparse gradient holds, in the shape that `as_array` gives it."""
    if grad is None or grad.layout == torch.strided:
        return None
    marked = grad.detach().to_sparse().clone()
    marked._values().fill_(1 + 1j if grad.is_complex() else 1)
    return np.asarray(as_array(marked) != 0)


def on_host(option: Any) -> Any:
    """A group's value, with numbers in place of tensors and arrays."""
    if isinstance(option, tuple | list):
        return tuple(map(on_host, option))
    if isinstance(option, Tensor | np.ndarray):
        return option.item() if np.prod(option.shape) == 1 else on_host(option.tolist())
    return option


def facts_of(param: Tensor, seed: int, position: int) -> dict[str, Any]:
    """The fields of an `interpret.Parameter` that follow from a parameter's dtype, device and place."""
    return {
        "machine_eps": 2.0**-52 if param.dtype.to_real() == torch.float64 else 2.0**-23,
        "stream": stream_of(seed, position),
        "prefers_bfloat16": prefers_bfloat16(param.device),
        "is_complex": param.is_complex(),
    }
