"""Reads bitsandbytes' checkpoints, in which every update has the same few keys, and moments may be codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.state import origin

_NESTED = "__bnb_optimizer_quant_state__"
# The sizes of block that its releases have used.
_BLOCK_SIZES = (256, 2048)
# It gives groups these keys, at these values where the update has no use for them.
_UNUSED = {"eps": 0.0, "alpha": 0.0, "t_alpha": None, "t_beta3": None}
# What its updates always do, as the options of the rules that have a choice.
_IMPLIED = {
    "decoupled_weight_decay": True,
    "weight_decouple": True,
    "t_alpha_beta3": None,
    "amsgrad": False,
    "centered": False,
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
}


class _Packing(NamedTuple):
    """What an update keeps under the keys that all have."""

    state1: tuple[str, ...]  # Two states are stacked along a new first axis.
    state2: tuple[str, ...] = ()
    beta: str | None = None  # The option that the first of `betas` stands for. The second then has no effect.
    peer: str | None = None  # With `beta`: the class of torch's whose update it is. The group has too few keys to tell.


@dataclass(frozen=True)
class Codes:
    """A moment in 8 bits. Loading decodes those of one parameter at a time."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int

    def decoded(self) -> Tensor:
        values = self.table.to(self.codes.device, torch.float32).index_select(0, self.codes.flatten().int())
        whole, scales = len(values) // self.block, self.scales.to(values)
        values[: whole * self.block].view(whole, self.block).mul_(scales[:whole, None])
        values[whole * self.block :].mul_(scales[-1:])
        return values.view(self.codes.shape)


def unpack(rule: Rule, groups: list[dict[str, Any]], states: dict[Any, Any]) -> None:
    """If bitsandbytes saved these, replaces each group and each state with one that has torch's names."""
    packed = {key: {**each, **each.get(_NESTED, {})} for key, each in states.items() if _is_packed(rule, each)}
    for number, group in enumerate(groups if packed else ()):
        packing = _packing_of(group, has_two=any("state2" in each for each in packed.values()))
        if packing.peer not in (None, rule.layers[0].name):
            raise origin.refusal(rule, f"bitsandbytes' {packing.peer} saved it")
        groups[number] = _unpacked_group(rule, group, packing)
        for key in packed.keys() & {*group["params"], *map(str, group["params"])}:
            states[key] = _unpacked_state(packed[key], packing, f"parameter {key}")


def _is_packed(rule: Rule, state: Any) -> bool:
    return isinstance(state, Mapping) and "state1" not in rule.state_names and (_NESTED in state or "state1" in state)


def _packing_of(group: Mapping[str, Any], has_two: bool) -> _Packing:
    """Tells the update by the numbers that it leaves at 0, since a checkpoint doesn't name it."""
    first, second, *third = group.get("betas") or (0, 0)
    if has_two or "alpha" in group:
        return _Packing(("exp_avg", "exp_avg_slow") if third else ("exp_avg",), ("exp_avg_sq",))
    if group.get("eps"):
        return (
            _Packing(("square_avg",), (), "alpha", "RMSprop")
            if first
            else _Packing(("sum",), (), "lr_decay", "Adagrad")
        )
    return _Packing(("exp_avg",)) if second else _Packing(("momentum_buffer",), (), "momentum", "SGD")


def _unpacked_group(rule: Rule, group: Mapping[str, Any], packing: _Packing) -> dict[str, Any]:
    known = {*rule.own_keys, *(alias.key for alias in rule.aliases)}
    used = {key: value for key, value in group.items() if key in known or _UNUSED.get(key, ...) != value}
    used |= {key: value for key, value in _IMPLIED.items() if key in rule.layers[0].keys}
    if packing.beta and used.get("betas"):
        used[packing.beta] = used.pop("betas")[0]
    return used


def _unpacked_state(packed: Mapping[str, Any], packing: _Packing, label: str) -> dict[str, Any]:
    state = {key: value for key, value in packed.items() if key != _NESTED}
    if unread := sorted(state.keys() & {"max1", "max2", "gnorm_vec", "unorm_vec"}):
        raise StateError(f"bitsandbytes' state of {label} has '{unread[0]}', from an option that optdsl lacks")
    for number, names in enumerate((packing.state1, packing.state2), 1):
        value, table, scales = (state.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
        what = f"bitsandbytes' 'state{number}' of {label}"
        is_coded = table is not None or scales is not None or (torch.is_tensor(value) and not value.is_floating_point())
        if is_coded and not all(map(torch.is_tensor, (value, table, scales))):
            raise StateError(f"{what} is in 8 bits, but lacks its codes, its 'qmap' or its 'absmax'")
        if value is None:
            continue
        parts = [(value, scales)]
        if len(names) == 2:
            if not all(torch.is_tensor(each) and each.shape[:1] == (2,) for each in (value, scales)[: 1 + is_coded]):
                raise StateError(f"{what} is damaged: it must hold two averages")
            rows = _rows_of(scales, packed.get("absmax2"), value[0].numel()) if is_coded else (None, None)
            parts = list(zip(value, rows, strict=True))
        for name, (part, own_scales) in zip(names, parts, strict=True):
            state[name] = _codes(part, table, own_scales, what) if is_coded else part
    return state


def _rows_of(scales: Tensor, of_squares: Any, numel: int) -> tuple[Tensor, Tensor]:
    """The scales of two stacked averages.

    After a last block that is not full, the GPU kernels start the second's one place early, and never write the last
    place. That is told from a block without gradients by the squares' scales, which are 0 in the same blocks.
    """
    first, second = scales
    if numel % _BLOCK_SIZES[0] == 0 or not torch.is_tensor(of_squares) or of_squares.shape != second.shape:
        return first, second
    early = torch.cat([first[-1:], second[:-1]])
    misfits = [((each == 0) != (of_squares == 0)).sum() for each in (early, second)]
    return first, early if second[-1] == 0 and misfits[0] < misfits[1] else second


def _codes(codes: Tensor, table: Tensor, scales: Tensor, what: str) -> Codes:
    block = next((each for each in _BLOCK_SIZES if scales.shape == (-(-codes.numel() // each),)), None)
    if block is None or codes.dtype != torch.uint8 or table.shape != (256,):
        raise StateError(f"{what} is damaged: its codes, 'qmap' and 'absmax' don't fit each other")
    return Codes(codes, table, scales, block)
