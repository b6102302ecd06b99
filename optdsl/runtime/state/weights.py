"""The bits that `exact_weights` keeps: joined to their parameters, and in a checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import remainders
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.model.slots import REMAINDER
from optdsl.runtime.state.store import StateStore


def in_full(rule: Rule, groups: Sequence[Group], store: StateStore) -> dict[Tensor, Tensor]:
    found = {}
    for group in groups:
        is_exact = Settings.of(rule, group).exact_weights
        for param in group["params"]:
            found[param] = _joined(param.detach(), store.read(param).get(REMAINDER) if is_exact else None)
    return found


def _joined(param: Any, remainder: Any) -> Any:
    if remainder is None or param.dtype.itemsize != 2:
        return param.to(torch.promote_types(param.dtype, torch.float32), copy=True)
    value = remainders.joined(dtensors.local(param), dtensors.local(live_form(remainder)).to(param.device))
    return dtensors.placed_like(param, value, param.shape, param.stride())


def saved_form(remainder: Any) -> Any:
    """As pairs of bytes along a new last axis, since neither gloo nor NCCL moves int16."""
    if remainder.dtype == torch.uint8:  # A library has put it in the optimizer as it was saved.
        return remainder
    pairs = dtensors.local(remainder).contiguous().unsqueeze(-1).view(torch.uint8)
    return dtensors.placed_like(remainder, pairs, (*remainder.shape, 2))


def live_form(saved: Any) -> Any:
    """What is not in the saved form is left for the checks on all state."""
    if not isinstance(saved, Tensor) or (saved.dtype, saved.shape[-1:]) != (torch.uint8, (2,)):
        return saved
    pairs = dtensors.local(saved).clone(memory_format=torch.contiguous_format)
    return dtensors.placed_like(saved, pairs.view(torch.int16).squeeze(-1), saved.shape[:-1])
