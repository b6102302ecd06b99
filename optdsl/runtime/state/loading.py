"""Loads our checkpoints, and those of the peers. One that can't be continued exactly is refused whole."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optdsl.common.views import Seen
from optdsl.runtime.distributed.exchange import on_any_rank
from optdsl.runtime.formats import format_of, slots_for, weight_keys
from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, label_of, seen_as
from optdsl.runtime.model.rule import Rule, Variant
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.placements import Owners, any_on_a_mesh, local, pinned
from optdsl.runtime.released import is_left_out, without_left_out
from optdsl.runtime.state import foreign, peers, shared
from optdsl.runtime.state import groups as saved_groups
from optdsl.runtime.state.allocation import PENDING, Allocator, is_unstepped, lacking
from optdsl.runtime.state.origin import origin_of
from optdsl.runtime.state.store import StateStore


class _Entry(NamedTuple):
    """A parameter that the checkpoint has state for."""

    param: Tensor
    label: str
    state: dict[str, Any]
    seen: Seen
    variant: Variant
    group: dict[str, Any]  # As it will be after loading.
    place: int  # Its index in that group.


def check_form(saved: Mapping[str, Any]) -> None:
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError("this is not an optimizer's checkpoint: it needs 'state' and 'param_groups'")


class Import:
    """A checkpoint that has been checked and copied. The optimizer is untouched until `install`."""

    def __init__(
        self, rule: Rule, saved: Mapping[str, Any], groups: Sequence[Group], fills_template: bool, owners: Owners
    ) -> None:
        self._rule, self._old_groups, self._fills_template = rule, groups, fills_template
        check_form(saved)
        saved_groups.check_sizes(groups, saved["param_groups"])

        self.owners = owners.fresh()
        self._store = StateStore({}, {}, self.owners)
        saved = foreign.read(rule, saved)
        loaded = [without_left_out(rule, group) for group in saved["param_groups"]]
        state_keys = {key for each in saved["state"].values() if isinstance(each, Mapping) for key in each}
        self._origin = origin_of(rule, loaded, state_keys)
        self.groups = [saved_groups.merged(rule, *pair, self._origin) for pair in zip(groups, loaded, strict=True)]
        self._filled = [{**merged, "params": live["params"]} for merged, live in zip(self.groups, groups, strict=True)]
        self.other_state = dict(saved["state"])
        entries = list(self._take_entries())
        for key, state in self.other_state.items():
            if isinstance(state, Mapping) and state and (str(key).isdigit() or "step" in state):
                raise StateError(f"the checkpoint has state for parameter {key!r}, which is in none of its groups")
        all_entries = [entry for each in entries for entry in each]
        # Owned state that was saved in shards has to be sent to its owner.
        owned = {state.name for variant in rule.variants for state in variant.states if state.is_owned}
        sent = [(each.param, each.group) for each in all_entries if any_on_a_mesh(map(each.state.get, owned))]
        self.owners.require_sharers(sent, "load_state_dict()")
        if fills_template:
            self._mark_if_unused(all_entries)
        for live, merged, members in zip(groups, self.groups, entries, strict=True):
            self._keep_extra_bits(merged, members)
            if "state_dtype" not in rule.own_keys and not merged["state_dtype"]:
                merged["state_dtype"] = self._dtype_that_holds(members, live, Settings.of(rule, merged))
            saved_groups.check_shared(rule, merged, self._origin, is_stepped=any(entries))
        with pinned.together():
            for entry in all_entries:
                self._copy_state(entry)

    def _keep_extra_bits(self, group: dict[str, Any], entries: list[_Entry]) -> None:
        """Turns on `exact_weights` for a checkpoint that has it, unless the user has chosen."""
        is_open = "exact_weights" not in self._rule.own_keys and group["exact_weights"] is None
        has_bits = any(entry.state.get(key) is not None for key in weight_keys() for entry in entries)
        if is_open and has_bits and not (group["differentiable"] or self._rule.prefers_exact_weights):
            group["exact_weights"] = True

    def _take_entries(self) -> Iterator[list[_Entry]]:
        """Takes each group's entries out of `other_state`, whose keys JSON may have made strings."""
        position = 0
        for group, merged in zip(self._old_groups, self.groups, strict=True):
            entries = []
            for index, (param, key) in enumerate(zip(group["params"], merged["params"], strict=True)):
                state = self.other_state.pop(key if key in self.other_state else str(key), None)
                label = label_of(group, index, position + index)
                if state is not None and not isinstance(state, Mapping):
                    raise StateError(f"the state of {label} must be a dict, not {type(state).__name__}")
                # torch's Adagrad gives state even to a frozen tensor of integers.
                if state and (param.is_floating_point() or param.is_complex()):
                    state = dict(state)
                    if state.get("step") is None or is_left_out(state["step"]):
                        state["step"] = merged.get("step")  # Some libraries count for the whole group.
                    seen = seen_as(self._rule, merged, param, label)
                    variant = self._rule.variant_serving(seen, label)
                    entries.append(_Entry(param, label, state, seen, variant, merged, index))
            position += len(group["params"])
            yield entries

    def _mark_if_unused(self, entries: list[_Entry]) -> None:
        """Sets `step` to 0 if a checkpoint that counts no steps is all zeros, and so was saved before the first."""
        uncounted = [entry for entry in entries if entry.state["step"] is None]
        arrays = [local(each) for entry in uncounted for each in tree_leaves(entry.state) if torch.is_tensor(each)]
        is_used = any(memory.has_values(each) and each.any() for each in arrays)
        if uncounted and not on_any_rank(is_used, [entry.param for entry in uncounted]):
            for entry in uncounted:
                entry.state["step"] = 0

    def _dtype_that_holds(self, entries: list[_Entry], group: Group, settings: Settings) -> torch.dtype | None:
        """The `state_dtype` that keeps the saved values, or None if the default dtypes do.

        A template is wider than those whatever was saved, so there the values decide, and not their dtype.
        """
        dtypes, loses = set(), False
        for param, label, state, _, variant, *_ in entries:
            step = state["step"]
            for slot in slots_for(variant, param, param, label, settings).states:
                value = local(foreign.floats_of(state.get(slot.name)))
                if slot.level != "element" or not isinstance(value, Tensor) or not memory.has_values(value):
                    continue
                dtypes.add(wide := torch.promote_types(slot.format.dtype, value.dtype.to_real()))
                if wide != slot.format.dtype and not loses and not (torch.is_tensor(step) and not step.any()):
                    loses = not self._fills_template or not _survives(value, slot.format.state_dtype)
        if self._fills_template and any(param.dtype == torch.bfloat16 for param in group["params"]):
            loses = on_any_rank(loses, group["params"])
        return reduce(torch.promote_types, dtypes) if loses else None

    def _copy_state(self, entry: _Entry) -> None:
        (param, label, saved, _, variant, group, place), rule = entry, self._rule
        settings = Settings.of(rule, group).of_member(group, place, param.numel())
        slots = slots_for(variant, param, param, label, settings)
        kept = [slot for slot in slots.all_states if slot.state.is_kept]
        known = ["step", *(slot.name for slot in kept if not slot.is_hidden)]
        saved = foreign.decoded(saved)
        for name in saved.keys() & known[1:]:
            if format_of(name, saved[name]).is_cast:
                saved[name] = foreign.readable(saved[name], f"state '{name}' of {label}")
        others = {key: value for key, value in saved.items() if key not in (*known, *weight_keys(), PENDING)}
        for key, value in others.items():
            if key in rule.state_names or self._is_another_rules(key, value, param):
                raise StateError(
                    f"the checkpoint has state '{key}' for {label}, whose keys are {', '.join(known)}: "
                    "it is another optimizer's, or another model's"
                )
        self._check_complete(entry._replace(state=saved), known)
        on_device = settings.capturable or (settings.backend in ("fused", "triton") and param.is_cuda)
        wanted = [s for s in kept if not s.state.guard or saved.get(s.state.tracks or s.name) is not None]
        wanted += slots.of_weights
        for name in (slot.name for slot in kept if slot.state.is_flat and slot.name in saved):
            saved[name] = self._shaped(saved[name], param, group)
        placements = self.owners.placements_for_states(param, group, [s.state for s in wanted], self._filled, label)
        with torch.no_grad():
            for slot in (each for each in wanted if isinstance(saved.get(each.name), Tensor)):
                what = f"state '{slot.name}' of {label}"
                saved[slot.name] = placements.of(slot.state).live_form(param, saved[slot.name], what)
            allocator = Allocator(param, label, slots, placements._replace(scalars_on_device=on_device))
            state = allocator.complete(saved | {PENDING: True}, wanted, copy=True)
            steps = state["step"].item() if memory.has_values(state["step"]) else 0.0
            if not (steps >= 0 and float(steps).is_integer()):
                raise StateError(f"state 'step' of {label} is {steps}, which is no count of steps")
            others = tree_map_only(Tensor, lambda each: each.to(param.device if each.ndim else None, copy=True), others)
        self._store.write(param, slots, state | others)

    def _is_another_rules(self, key: str, value: Any, param: Tensor) -> bool:
        """Whether a key that the rule lacks is part of the saved update, and not something that a framework added.

        Of a class that is neither optdsl's nor torch's, any tensor as large as its parameter must be taken for that.
        """
        is_large = isinstance(value, Tensor) and value.numel() == param.numel() > 1
        is_unknown = is_large and not self._origin.is_torchs
        return not self._origin.is_ours and (is_unknown or key in peers.STATE_KEYS)

    def _check_complete(self, entry: _Entry, known: list[str]) -> None:
        """Refuses the saved state of a stepped parameter if it lacks something that its run must have had."""
        (param, label, saved, seen, variant, group, _), rule, origin = entry, self._rule, self._origin
        has_state = any(saved.get(key) is not None for key in known)
        if saved["step"] is None and has_state and origin.counts_steps and variant.reads_step:
            raise StateError(f"the checkpoint has no 'step' for {label}, on which {rule.name}'s update depends")
        if not (has_state and param.numel()) or is_unstepped(saved["step"]):
            return
        starting = rule.layers[1:] if PENDING in saved else origin.new_wrappers
        for state in lacking(rule, variant, group, seen, saved):
            # In torch's checkpoints, and in those of earlier releases, None stands for a state yet to be created.
            is_none = state.name in saved and not (origin.is_named or state.follows_mode)
            if any(state.name in each.states for each in starting) or (state.guard and (PENDING in saved or is_none)):
                continue
            switches = "" if state.follows_mode else " or ".join(state.guard_fields)
            advice = "was changed just before saving, undo that in its 'param_groups', and redo it after loading"
            raise StateError(
                f"the checkpoint's state of {label} has been stepped, but lacks '{state.name}', on which {rule.name} "
                f"depends: it is damaged, or another optimizer's." + (f" If {switches} {advice}" if switches else "")
            )

    def _shaped(self, value: Any, param: Tensor, group: Group) -> Any:
        """Reshapes a peer's flat state, which has all elements, those that `every` picks, or one number for all."""
        if not isinstance(value, Tensor) or value.shape == param.shape or any_on_a_mesh([value]):
            return value
        if value.ndim == 2 and value.numel() == param.numel() and not self._origin.is_ours:
            value = value.flatten()  # adam_mini keeps a row for each attention head.
        for stride in (1, *(int(group[name]) for name in self._rule.strides)):
            if value.shape in ((), (-(-param.numel() // stride),)):
                whole = value.new_zeros(param.numel())
                whole[::stride] = value
                return whole.view(param.shape)
        return value

    def install(self, groups: Sequence[dict[str, Any]], store: StateStore) -> None:
        """Completes the load, once the base class has put copies of `self.groups` in place."""
        store.visible.update(self._store.visible)
        store.hidden.clear()
        store.hidden.update(self._store.hidden)
        shared.settle(self._rule, groups)
        saved_groups.keep_tensors(self._rule, groups, self._old_groups)


def _survives(value: Tensor, dtype: torch.dtype) -> bool:
    return bool(((value.to(dtype) == value) | value.isnan()).all())
