"""Loads our checkpoints, and those of the peers. One that can't be continued exactly is refused whole."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optdsl.common.interface import EXACT_WEIGHTS
from optdsl.common.views import Seen, Shape
from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.distributed.exchange import on_any_rank
from optdsl.runtime.distributed.owners import Owners
from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, label_of, seen_as
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.model.slots import REMAINDER, Slot, Slots, slots_for
from optdsl.runtime.state import coded, dialects, foreign, owned, peers, pending, shared, weights
from optdsl.runtime.state import groups as saved_groups
from optdsl.runtime.state.origin import origin_of
from optdsl.runtime.state.pending import PENDING
from optdsl.runtime.state.sharded import allocator_for
from optdsl.runtime.state.store import StateStore


class _Entry(NamedTuple):
    """A parameter that the checkpoint has state for."""

    param: Tensor
    label: str
    state: dict[str, Any]
    seen: Seen


class Import:
    """A checkpoint that has been checked and copied. The optimizer is untouched until `install`."""

    def __init__(
        self, rule: Rule, saved: Mapping[str, Any], groups: Sequence[Group], fills_template: bool, process_group: Any
    ) -> None:
        self._rule, self._old_groups, self._fills_template = rule, groups, fills_template
        if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
            raise ValueError("this is not an optimizer's checkpoint: it needs 'state' and 'param_groups'")
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
        if sizes != saved_sizes:
            raise ValueError(f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}")

        self.owners = Owners(rule, process_group)
        self._store = StateStore({}, {}, self.owners)
        saved = dialects.read(rule, saved)
        self.groups = self._merged_groups(saved)
        self._filled = [{**merged, "params": live["params"]} for merged, live in zip(self.groups, groups, strict=True)]
        self.other_state = dict(saved["state"])
        entries = list(self._take_entries())
        for key, state in self.other_state.items():
            if isinstance(state, Mapping) and state and (str(key).isdigit() or "step" in state):
                raise StateError(f"the checkpoint has state for parameter {key!r}, which is in none of its groups")
        self._require_ranks([entry for each in entries for entry in each])
        if fills_template:
            self._mark_if_unused([entry for each in entries for entry in each])
        for live, merged, members in zip(groups, self.groups, entries, strict=True):
            self._keep_extra_bits(merged, members)
            merged["state_dtype"] = merged["state_dtype"] or self._dtype_that_holds(
                members, live, Settings.of(rule, merged)
            )
            saved_groups.check_shared(rule, merged, self._origin, is_stepped=any(entries))
            for entry in members:
                self._copy_state(entry, merged)

    def _merged_groups(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        rule, states = self._rule, [each for each in saved["state"].values() if isinstance(each, Mapping)]
        groups = [saved_groups.without_left_out(rule, group) for group in saved["param_groups"]]
        if any(foreign.is_of_bitsandbytes(rule, state) for state in states):
            groups = [foreign.group_of_bitsandbytes(rule, group) for group in groups]
        self._origin = origin_of(rule, groups, set().union(*states))
        return [saved_groups.merged(rule, *pair, self._origin) for pair in zip(self._old_groups, groups, strict=True)]

    def _keep_extra_bits(self, group: dict[str, Any], entries: list[_Entry]) -> None:
        """Turns on `exact_weights` for a checkpoint that has it, unless the user has chosen."""
        is_open = EXACT_WEIGHTS not in self._rule.own_keys and group[EXACT_WEIGHTS] is None
        has_bits = any(entry.state.get(REMAINDER) is not None for entry in entries)
        if is_open and has_bits and not (group["differentiable"] or self._rule.prefers_exact_weights):
            group[EXACT_WEIGHTS] = True

    def _take_entries(self) -> Iterator[list[_Entry]]:
        """Those of each group. JSON makes strings of the keys."""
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
                    if state.get("step") is None or saved_groups.is_left_out(state["step"]):
                        state["step"] = merged.get("step")  # Some libraries count for the whole group.
                    entries.append(_Entry(param, label, state, seen_as(self._rule, merged, param, label)))
            position += len(group["params"])
            yield entries

    def _require_ranks(self, entries: list[_Entry]) -> None:
        """Owned state that was saved in shards is sent to its owner."""
        names = {state.name for variant in self._rule.variants for state in variant.states if state.is_owned}
        sent = (each.param for each in entries if any(dtensors.is_dtensor(each.state.get(name)) for name in names))
        process_groups = [ranks.group for param in sent for ranks, _ in self.owners.sharers(param)]
        require_every_rank(process_groups, "load_state_dict()", "the optimizer's state is gathered from all of them")

    def _mark_if_unused(self, entries: list[_Entry]) -> None:
        """A template without `step` may have been saved before any step. It is then all zeros."""
        uncounted = [entry for entry in entries if entry.state["step"] is None]
        arrays = [
            dtensors.local(each) for entry in uncounted for each in tree_leaves(entry.state) if torch.is_tensor(each)
        ]
        is_used = any(memory.has_values(each) and each.any() for each in arrays)
        if uncounted and not on_any_rank(is_used, [entry.param for entry in uncounted]):
            for entry in uncounted:
                entry.state["step"] = 0

    def _dtype_that_holds(self, entries: list[_Entry], group: Group, settings: Settings) -> torch.dtype | None:
        """None if the default dtypes lose nothing. A template is wider than they are, so its values must tell."""
        dtypes, loses = set(), False
        for entry in entries:
            is_foreign = foreign.is_of_bitsandbytes(self._rule, entry.state)
            floats, step = (
                foreign.floats_of_bitsandbytes(entry.state) if is_foreign else entry.state,
                entry.state["step"],
            )
            for slot in self._slots(entry, settings).states:
                value = dtensors.local(floats.get(slot.name))
                if slot.level != "element" or not isinstance(value, Tensor) or not memory.has_values(value):
                    continue
                dtypes.add(wide := torch.promote_types(slot.format.dtype, value.dtype.to_real()))
                if wide != slot.format.dtype and not loses and not (torch.is_tensor(step) and not step.any()):
                    loses = not self._fills_template or not _survives(value, slot.format.tensor_dtype)
        if self._fills_template and any(param.dtype == torch.bfloat16 for param in group["params"]):
            loses = on_any_rank(loses, group["params"])
        return reduce(torch.promote_types, dtypes) if loses else None

    def _slots(self, entry: _Entry, settings: Settings) -> Slots:
        param, label, _, seen = entry
        return slots_for(self._rule.variant_serving(seen, label), param, param, label, settings)

    def _copy_state(self, entry: _Entry, group: Group) -> None:
        (param, label, *_), slots = entry, self._slots(entry, settings := Settings.of(self._rule, group))
        known = ["step", *(slot.name for slot in slots.all_states if slot.state.is_kept and not slot.is_hidden)]
        saved = self._as_tensors(entry, known)
        others = {key: value for key, value in saved.items() if key not in (*known, REMAINDER, PENDING)}
        for key, value in others.items():
            if key in self._rule.state_names or self._is_another_rules(key, value, param):
                raise StateError(
                    f"the checkpoint has state '{key}' for {label}, whose keys are {', '.join(known)}: "
                    "it is another optimizer's, or another model's"
                )
        self._check_complete(entry._replace(state=saved), group, known)
        on_device = settings.capturable or (settings.backend in ("fused", "triton") and param.is_cuda)
        kept = [slot for slot in slots.all_states if slot.state.is_kept]
        wanted = [s for s in kept if not s.state.guard or saved.get(s.state.tracks or s.name) is not None]
        wanted += slots.remainders
        saved |= {
            s.name: self._shaped(saved[s.name], param, group) for s in kept if s.state.is_flat and s.name in saved
        }
        with torch.no_grad():
            shapes = self._bring_home(entry, group, wanted, saved) if slots.owned else {}
            allocator = allocator_for(param, label, slots, on_device, shapes)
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
        return not self._origin.is_ours and (is_unknown or key in peers.keys_of_all().state)

    def _check_complete(self, entry: _Entry, group: Group, known: list[str]) -> None:
        (param, label, saved, seen), rule = entry, self._rule
        variant, held = rule.variant_serving(seen, label), {key for key in known if saved.get(key) is not None}
        if saved["step"] is None and held and self._origin.counts_steps and variant.reads_step:
            raise StateError(f"the checkpoint has no 'step' for {label}, on which {rule.name}'s update depends")
        if held and param.numel() and not pending.is_unstepped(saved["step"]):
            pending.refuse_lost(rule, variant, group, seen, saved, label, self._origin)

    def _bring_home(self, entry: _Entry, group: Group, wanted: list[Slot], saved: dict[str, Any]) -> dict[str, Shape]:
        """Leaves in `saved` what this rank holds of the owned states, and gives those shapes."""
        param, label, _, seen = entry
        home = self.owners.home_of(param, seen, self._filled)
        for name, shape in owned.shapes_of(self._rule, group, wanted, seen, label).items():
            saved[name] = owned.live_form(saved.get(name), param, home, shape, f"state '{name}' of {label}")
        return owned.held_shapes(self._rule, group, wanted, home, label)

    def _as_tensors(self, entry: _Entry, known: list[str]) -> dict[str, Any]:
        """Another library's codes are decoded here, so for one parameter at a time."""
        param, label, saved, _ = entry
        is_foreign = foreign.is_of_bitsandbytes(self._rule, saved)
        saved = foreign.state_of_bitsandbytes(saved, label) if is_foreign else dict(saved)
        if REMAINDER in saved:
            saved[REMAINDER] = weights.live_form(saved[REMAINDER])
        for name in saved.keys() & known[1:]:
            value, what = saved[name], f"state '{name}' of {label}"
            saved[name] = (
                coded.live_form(value, param, what) if isinstance(value, Mapping) else foreign.readable(value, what)
            )
        return saved

    def _shaped(self, value: Any, param: Tensor, group: Group) -> Any:
        """A peer's flat state has all of the elements, or those that `every` picks, or one number for all."""
        if not isinstance(value, Tensor) or value.shape == param.shape or value.ndim > 1 or dtensors.is_dtensor(value):
            return value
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
