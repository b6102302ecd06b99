"""Reads the compressed state of bitsandbytes and torchao, with neither imported. Moments take torch's names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.rule import Rule

_NESTED = "__bnb_optimizer_quant_state__"
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
# The sizes of block that releases of bitsandbytes have used.
_BLOCK_SIZES = (256, 2048)
# bitsandbytes gives every group these keys, at these values where the rule has no use for them.
_UNUSED = {"eps": 0.0, "alpha": 0.0, "t_alpha": None, "t_beta3": None}


def is_of_bitsandbytes(rule: Rule, state: Any) -> bool:
    return isinstance(state, Mapping) and "state1" not in rule.state_names and (_NESTED in state or "state1" in state)


def group_of_bitsandbytes(rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its unused keys, and with decoupled weight decay, which bitsandbytes has in Adam too."""
    options = {option.name for option in rule.options}
    used = {key: value for key, value in group.items() if key in options or _UNUSED.get(key, ...) != value}
    return used | dict.fromkeys(options & {"decoupled_weight_decay"}, True)


def floats_of_bitsandbytes(saved: Mapping[str, Any]) -> dict[str, Any]:
    """For each moment, a tensor of the dtype that its values have: itself, or the scales of its codes."""
    state = {**saved, **saved.get(_NESTED, {})}
    return {name: state.get(f"absmax{number}", state.get(f"state{number}")) for number, name in _MOMENTS.items()}


def state_of_bitsandbytes(saved: Mapping[str, Any], label: str) -> dict[str, Any]:
    state = {key: value for key, value in {**saved, **saved.get(_NESTED, {})}.items() if key != _NESTED}
    if unread := sorted(state.keys() & {"max1", "max2", "gnorm_vec", "unorm_vec"}):
        raise StateError(f"bitsandbytes' state of {label} has '{unread[0]}', from an option that optdsl lacks")
    for number, name in _MOMENTS.items():
        value, table, scales = (state.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
        is_coded = (
            table is not None or scales is not None or (isinstance(value, Tensor) and not value.is_floating_point())
        )
        if is_coded or value is not None:
            state[name] = _looked_up(value, table, scales, f"'state{number}' of {label}") if is_coded else value
    return state


def _looked_up(codes: Any, table: Any, scales: Any, what: str) -> Tensor:
    if not all(isinstance(each, Tensor) for each in (codes, table, scales)):
        raise StateError(f"bitsandbytes' {what} is in 8 bits, but lacks its codes, its 'qmap' or its 'absmax'")
    size = next((each for each in _BLOCK_SIZES if scales.shape == (-(-codes.numel() // each),)), None)
    if size is None or codes.dtype != torch.uint8 or table.shape != (256,):
        raise StateError(f"bitsandbytes' {what} is damaged: its codes, 'qmap' and 'absmax' don't fit each other")
    values: Tensor = table.to(codes.device, torch.float32).index_select(0, codes.flatten().int())
    whole, scales = len(values) // size, scales.to(values)
    values[: whole * size].view(whole, size).mul_(scales[:whole, None])
    values[whole * size :].mul_(scales[-1:])
    return values.view(codes.shape)


def readable(value: Any, what: str) -> Any:
    """A saved state as a plain tensor. torchao's moments are of classes that know how to decode them."""
    held = dtensors.local(value)
    if not isinstance(held, Tensor) or type(held).dequantize is Tensor.dequantize:
        return value
    try:
        values = held.dequantize()
    except (AttributeError, IndexError, RuntimeError) as error:
        raise StateError(f"{what} is a {type(held).__name__} that can't be decoded: {error}") from error
    return dtensors.placed_like(value, values, value.shape)
