"""Saves state in a form that torch's and Hugging Face's classes load."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.formats import format_of, slots_for
from optdsl.runtime.model import memory
from optdsl.runtime.model.arguments import make_plain, plain
from optdsl.runtime.model.options import Group, given_names, read_options, seen_as
from optdsl.runtime.model.rule import GroupValues, Rule, State, Variant
from optdsl.runtime.model.settings import Settings, defaults_for
from optdsl.runtime.model.view import level_shape
from optdsl.runtime.placements import Placement, any_on_a_mesh
from optdsl.runtime.state import dialects, origin, pending, shared
from optdsl.runtime.state.allocation import filled_like
from optdsl.runtime.state.store import StateStore


class _Holder(NamedTuple):
    """A parameter that has state."""

    param: Tensor
    group: Group
    seen: Seen
    variant: Variant
    kept: list[tuple[State, Placement]]  # Its states that have values, and where they lie.


def export(rule: Rule, saved: dict[str, Any], groups: Sequence[Group], store: StateStore, is_template: bool) -> None:
    """Rewrites what `torch.optim.Optimizer.state_dict` has packed. A template is state that awaits a load."""
    keys: dict[int, Any] = {}
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        make_plain(rule, saved_group)
        saved_group.update({key: plain(value) for key, value in saved_group.items() if key != "params"})
        saved_group |= {**defaults_for(rule, "live"), **shared.numbers_of(rule, group)}
        saved_group[origin.RULE_KEY] = origin.name_of(rule)
        keys.update(zip(map(id, group["params"]), saved_group["params"], strict=True))
    holders = list(_holders(rule, groups, store))
    _require_ranks(holders, store, "state_dict()")
    for holder in holders:
        saved["state"][keys[id(holder.param)]] = _saved_state(rule, holder, store, is_template)
    dialects.write(rule, saved)


def with_whole_matrices(rule: Rule, groups: Sequence[Group], store: StateStore) -> dict[Tensor, Any]:
    """The state for a pickle, which has no process group, and so needs what other replicas hold."""
    holders = [each for each in _holders(rule, groups, store) if not any_on_a_mesh([each.param])]
    _require_ranks(holders, store, "pickle or deepcopy on this optimizer")
    state = store.visible.copy()
    for param, *_, kept in holders:
        gathered = ((each, placement) for each, placement in kept if placement.gathers)
        state[param] = state[param] | {x.name: at.saved_form(param, x, state[param][x.name]) for x, at in gathered}
    return state


def _holders(rule: Rule, groups: Sequence[Group], store: StateStore) -> Iterator[_Holder]:
    for group in groups:
        for param in group["params"]:
            step = store.visible.get(param, {}).get("step")
            if step is not None and (not isinstance(step, Tensor) or memory.has_values(step)):
                seen = seen_as(rule, group, param, "a parameter")
                if variant := rule.variant_for(len(seen.shape)):
                    yield _Holder(param, group, seen, variant, _kept(param, group, variant, groups, store))


def _kept(
    param: Tensor, group: Group, variant: Variant, groups: Sequence[Group], store: StateStore
) -> list[tuple[State, Placement]]:
    """Each state of the rule's or of a format's, with its placement. What others have added is saved as it is."""
    live = store.visible[param]
    states = [each for each in variant.states if live.get(each.name) is not None]
    others = (key for key in live if all(key != each.name for each in states))
    states += [State(key, "element") for key in others if not format_of(key, live[key]).is_cast]
    placements = store.owners.placements_for_states(param, group, states, groups, "a parameter")
    return [(each, placements.of(each)) for each in states]


def _require_ranks(holders: list[_Holder], store: StateStore, call: str) -> None:
    """Checks that every rank is saving, if some state has to be gathered."""
    process_groups = []
    for param, group, *_, kept in holders:
        values = ((each.name, store.visible[param][each.name], placement) for each, placement in kept)
        if any(at.gathers or format_of(key, value).gathers(value, at) for key, value, at in values):
            process_groups += [peers.group for peers, _ in store.owners.sharers(param, group)]
    require_every_rank(process_groups, call, "the optimizer's state is gathered from all of them")


def _saved_state(rule: Rule, holder: _Holder, store: StateStore, is_template: bool) -> dict[str, Any]:
    param, group, seen, variant, kept = holder
    state = {key: value for key, value in store.visible[param].items() if key != pending.PENDING}
    if isinstance(state["step"], Tensor):
        state["step"] = state["step"].cpu()
    state |= _unused(rule, variant, group, param, seen, store.read(param), is_template)
    if not pending.is_unstepped(state["step"]) and (waiting := pending.lacking(rule, variant, group, seen, state)):
        # torch can't flatten a state of None.
        state = {key: value for key, value in state.items() if all(key != each.name for each in waiting)}
        state[pending.PENDING] = True
    for each, placement in kept:
        if (value := state.get(each.name)) is not None:
            form = format_of(each.name, value).saved_form(value, placement)
            saved = partial(placement.saved_form, param, each)
            state[each.name] = {key: saved(x) for key, x in form.items()} if isinstance(form, dict) else saved(form)
    return state


def _unused(
    rule: Rule, variant: Variant, group: Group, param: Tensor, seen: Seen, live: Mapping[str, Any], is_template: bool
) -> dict[str, Any]:
    """What a checkpoint holds for each state that is allocated, and still waits for its first value."""
    is_new = {state.tracks: live.get(state.name) for state in variant.states}
    unused: dict[str, Any] = {}
    for state in (each for each in variant.states if each.starts_late or each.asked_if_new):
        if live.get(state.name) is None or not (
            is_new.get(state.name) if state.name in is_new else live.get("step") == 0
        ):
            continue
        slots = slots_for(variant, param, param, "a parameter", Settings.of(rule, group))
        values = variant.group_values(read_options(rule, group) | given_names(rule, slots.machine_eps, seen))
        if live["step"] != 0 or (state.guard and not (is_template or _passes_for_used(rule, variant, values))):
            # As in torch's SGD, this stands for a state that is yet to be created.
            unused[state.name] = None
        elif state.first is not None and not state.guard:
            unused[state.name] = filled_like(state.name, live[state.name], float(getattr(values, state.first)))
    return unused


def _passes_for_used(rule: Rule, variant: Variant, values: GroupValues) -> bool:
    """Whether a peer, which takes any tensor for a state in use, would make the right first update of one element."""

    def first_update(is_new: bool) -> list[Any]:
        arrays = [("tensor", 1.0), ("element", 1.5), ("element", -0.75)]
        arrays += [(each.level, is_new if each.tracks else each.fill) for each in variant.states]
        like = torch.empty((1,) * max(variant.ranks[0], 1), dtype=torch.float64, device="cpu")
        tensors = [like.new_full(level_shape(like.shape, level), value) for level, value in arrays]
        results = getattr(rule.module("general"), f"update_{variant.last.name}")(values, *tensors)
        return [torch.as_tensor(each).tolist() for each in results if each is not None]

    return not variant.has_owner and first_update(True) == first_update(False)
