"""Saves state in a form that torch's and Hugging Face's classes load."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from optdsl.common.views import Seen
from optdsl.runtime.formats import format_of, slots_for
from optdsl.runtime.model import memory
from optdsl.runtime.model.arguments import make_plain, plain
from optdsl.runtime.model.options import Group, given_names, read_options, seen_as
from optdsl.runtime.model.rule import GroupValues, Rule, State, Variant
from optdsl.runtime.model.settings import Settings, defaults_for
from optdsl.runtime.model.view import level_shape
from optdsl.runtime.placements import Placement, any_on_a_mesh
from optdsl.runtime.state import foreign, origin, shared
from optdsl.runtime.state.allocation import PENDING, filled_like, is_unstepped, lacking
from optdsl.runtime.state.store import StateStore


class _Holder(NamedTuple):
    """A parameter that has state."""

    param: Tensor
    group: Group
    seen: Seen
    variant: Variant
    kept: list[tuple[State, Placement]]  # Its states that have values, and where they lie.
    gathers: bool  # Whether saving those needs every rank that shares the parameter.


def export(rule: Rule, saved: dict[str, Any], groups: Sequence[Group], store: StateStore, is_template: bool) -> None:
    """Rewrites what `torch.optim.Optimizer.state_dict` has packed. A template is state that awaits a load."""
    keys: dict[int, Any] = {}
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        make_plain(rule, saved_group)
        saved_group.update({key: plain(value) for key, value in saved_group.items() if key != "params"})
        saved_group |= {x.name: _in_one_piece(saved_group[x.name]) for x in rule.options if x.has_members}
        saved_group |= {**defaults_for(rule, "live"), **shared.numbers_of(rule, group)}
        saved_group[origin.RULE_KEY] = origin.name_of(rule)
        keys.update(zip(map(id, group["params"]), saved_group["params"], strict=True))
    holders = list(_holders(rule, groups, store))
    store.owners.require_sharers(((each.param, each.group) for each in holders if each.gathers), "state_dict()")
    for holder in holders:
        saved["state"][keys[id(holder.param)]] = _saved_state(rule, holder, store, is_template)
    foreign.write(rule, saved)


def _in_one_piece(value: Any) -> Any:
    """Makes a tuple of a list that holds tensors, which `torch.distributed.checkpoint` would give a key each."""
    is_split = type(value) is list and any(isinstance(each, Tensor) for each in tree_leaves(value))
    return tuple(value) if is_split else value


def with_whole_matrices(rule: Rule, groups: Sequence[Group], store: StateStore) -> dict[Tensor, Any]:
    """The state for a pickle, which has no process group, and so needs what other replicas hold."""
    holders = [each for each in _holders(rule, groups, store) if each.gathers and not any_on_a_mesh([each.param])]
    store.owners.require_sharers(((each.param, each.group) for each in holders), "pickle or deepcopy on this optimizer")
    state = store.visible.copy()
    for param, *_, kept, _ in holders:
        gathered = ((each, placement) for each, placement in kept if placement.gathers)
        state[param] = state[param] | {x.name: at.saved_form(param, x, state[param][x.name]) for x, at in gathered}
    return state


def _holders(rule: Rule, groups: Sequence[Group], store: StateStore) -> Iterator[_Holder]:
    for param, group in ((member, each) for each in groups for member in each["params"]):
        live = store.visible.get(param, {})
        if (step := live.get("step")) is None or (isinstance(step, Tensor) and not memory.has_values(step)):
            continue
        seen = seen_as(rule, group, param, "a parameter")
        if variant := rule.variant_for(len(seen.shape)):
            states = [each for each in variant.states if live.get(each.name) is not None]
            # Of the other keys, some are a format's. What a user or a library has added is saved as it is.
            others = (key for key in live if all(key != each.name for each in states))
            states += [State(key, "element") for key in others if not format_of(key, live[key]).is_cast]
            placements = store.owners.placements_for_states(param, group, states, groups, "a parameter")
            kept = [(each, placements.of(each)) for each in states]
            gathers = any(at.gathers or format_of(x.name, live[x.name]).gathers(live[x.name], at) for x, at in kept)
            yield _Holder(param, group, seen, variant, kept, gathers)


def _saved_state(rule: Rule, holder: _Holder, store: StateStore, is_template: bool) -> dict[str, Any]:
    param, group, seen, variant, kept, _ = holder
    state = {key: value for key, value in store.visible[param].items() if key != PENDING}
    if isinstance(state["step"], Tensor):
        state["step"] = state["step"].cpu()
    state |= _unused(rule, holder, store.read(param), is_template)
    if not is_unstepped(state["step"]) and (waiting := lacking(rule, variant, group, seen, state)):
        # torch can't flatten a state of None.
        state = {key: value for key, value in state.items() if all(key != each.name for each in waiting)}
        state[PENDING] = True
    for each, placement in kept:
        if (value := state.get(each.name)) is not None:
            form = format_of(each.name, value).saved_form(value, placement)
            saved = partial(placement.saved_form, param, each)
            state[each.name] = {key: saved(x) for key, x in form.items()} if isinstance(form, dict) else saved(form)
    return state


def _unused(rule: Rule, holder: _Holder, live: Mapping[str, Any], is_template: bool) -> dict[str, Any]:
    """What a checkpoint holds for each state that is allocated, and still waits for its first value."""
    param, group, seen, variant, *_ = holder
    is_new = {state.tracks: live.get(state.name) for state in variant.states}
    unused: dict[str, Any] = {}
    for state in (each for each in variant.states if each.starts_late or each.asked_if_new):
        if live.get(state.name) is None or not (is_new[state.name] if state.name in is_new else live["step"] == 0):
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
