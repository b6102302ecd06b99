"""Saves state in a form that torch's and Hugging Face's classes load."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import EXACT_WEIGHTS, MAX_GRAD_NORM
from optdsl.common.views import Seen
from optdsl.runtime.model import memory
from optdsl.runtime.model.arguments import make_plain, plain
from optdsl.runtime.model.options import Group, given_names, read_options, seen_as
from optdsl.runtime.model.rule import GroupValues, Rule, Variant
from optdsl.runtime.model.settings import DEFAULTS, Settings, live_defaults_for
from optdsl.runtime.model.slots import REMAINDER, slots_for
from optdsl.runtime.model.view import level_shape
from optdsl.runtime.state import coded, owned, peers, shared, templates, weights
from optdsl.runtime.state.allocation import fill
from optdsl.runtime.state.store import StateStore


def export(rule: Rule, saved: dict[str, Any], groups: Sequence[Group], store: StateStore, is_template: bool) -> None:
    """Rewrites what `torch.optim.Optimizer.state_dict` has packed. A template is for loading into."""
    left_out = templates.placeholder() if is_template else None
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        make_plain(rule, saved_group)
        saved_group.update({key: plain(value) for key, value in saved_group.items() if key != "params"})
        saved_group.update(live_defaults_for(rule))
        saved_group.update(shared.numbers_of(rule, group))
        if is_template:  # Earlier releases saved neither.
            saved_group.update({key: left_out for key in (MAX_GRAD_NORM, EXACT_WEIGHTS) if key not in rule.own_keys})
        needs_no_count = is_template and _narrow_to_peer(rule, saved_group, left_out)
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if store.visible.get(param, {}).get("step") is None:
                continue
            if variant := rule.variant_for(len((seen := seen_as(rule, group, param, "a parameter")).shape)):
                state = saved["state"][key] = dict(store.visible[param])
                if isinstance(state["step"], Tensor):
                    if not memory.has_values(state["step"]):
                        continue
                    state["step"] = state["step"].cpu()
                state |= _unused(rule, variant, group, param, seen, store.read(param), is_template)
                slots = slots_for(variant, param, param, "it", Settings.of(rule, group))
                held = [slot for slot in slots.owned if state.get(slot.name) is not None]
                for name, shape in owned.shapes_of(rule, group, held, seen, "a parameter").items():
                    state[name] = owned.saved_form(state[name], param, store.owners.home_of(param, seen, groups), shape)
                state |= {name: coded.saved_form(value) for name, value in state.items() if coded.is_coded(value)}
                if REMAINDER in state:
                    state[REMAINDER] = weights.saved_form(state[REMAINDER])
                if needs_no_count and not slots.stochastic:
                    if left_out is ...:
                        state["step"] = left_out
                    else:
                        del state["step"]


def _narrow_to_peer(rule: Rule, group: dict[str, Any], left_out: Any) -> bool:
    """A distributed checkpoint must hold every key of the template, so that asks only for those of ours that are set.

    The result tells that `step` can go too.
    """
    if rule.peer is None:
        return False
    theirs = peers.keys_of(rule.peer)
    ours = DEFAULTS | {option.name: option.default for option in rule.options_in_groups}
    unset = [key for key in ours if not isinstance(group.get(key), Tensor) and group.get(key) == ours[key]]
    group.update({key: left_out for key in unset if key not in theirs.group})
    return "step" not in theirs.state and all(each.name in (*theirs.group, *unset) for each in rule.options)


def _unused(
    rule: Rule, variant: Variant, group: Group, param: Tensor, seen: Seen, live: Mapping[str, Any], is_template: bool
) -> dict[str, Any]:
    """What stands for each state that is allocated, and still waits for its first value."""
    is_new = {state.tracks: live.get(state.name) for state in variant.states}
    unused: dict[str, Any] = {}
    for state in (each for each in variant.states if each.starts_late or each.asked_if_new):
        if live.get(state.name) is None or not (
            is_new.get(state.name) if state.name in is_new else live.get("step") == 0
        ):
            continue
        slots = slots_for(variant, param, param, "a parameter", Settings.of(rule, group))
        values = variant.group_values(read_options(rule, group) | given_names(rule, slots.machine_eps, seen))
        if state.guard and (live["step"] != 0 or not (is_template or _passes_for_used(rule, variant, values))):
            # As in torch's SGD, this stands for a state that is yet to be created.
            unused[state.name] = None
        elif state.first is not None and not state.guard:
            unused[state.name] = fill(live[state.name].clone(), float(getattr(values, state.first)))
    return unused


def _passes_for_used(rule: Rule, variant: Variant, values: GroupValues) -> bool:
    """Whether a peer, which takes any tensor for a state in use, would make the right first update. It is tried."""

    def first_update(is_new: bool) -> list[Any]:
        arrays = [("tensor", 1.0), ("element", 1.5), ("element", -0.75)]
        arrays += [(each.level, is_new if each.tracks else each.fill) for each in variant.states]
        like = torch.empty((1,) * max(variant.ranks[0], 1), dtype=torch.float64, device="cpu")
        tensors = [like.new_full(level_shape(like.shape, level), value) for level, value in arrays]
        results = getattr(rule.module("general"), f"update_{variant.last.name}")(values, *tensors)
        return [torch.as_tensor(each).tolist() for each in results if each is not None]

    return not variant.has_owner and first_update(True) == first_update(False)
