"""Saves state in a form that torch's and Hugging Face's classes load, and loads theirs."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, given_names, label_of, read_options
from optdsl.runtime.model.rule import GroupValues, Rule, Variant
from optdsl.runtime.model.settings import LIVE_DEFAULTS, Settings
from optdsl.runtime.model.slots import slots_for
from optdsl.runtime.model.view import level_shape
from optdsl.runtime.state.allocation import fill
from optdsl.runtime.state.sharded import allocator_for
from optdsl.runtime.state.store import StateStore


def export(rule: Rule, saved: dict[str, Any], groups: Sequence[Group], store: StateStore, is_template: bool) -> None:
    """Rewrites what `torch.optim.Optimizer.state_dict` has packed. A template, to load into, has every tensor."""
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        saved_group.update(LIVE_DEFAULTS)
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            if saved["state"].get(key) and (variant := rule.variant_for(param.ndim)):
                state = saved["state"][key] = dict(store.visible[param])
                if isinstance(state.get("step"), Tensor) and not state["step"].is_meta:
                    state["step"] = state["step"].cpu()
                state |= _unused(rule, variant, group, param, store.read(param), is_template)


def _unused(
    rule: Rule, variant: Variant, group: Group, param: Tensor, live: Mapping[str, Any], is_template: bool
) -> dict[str, Any]:
    """What stands for each state that is allocated, and still waits for its first value."""
    is_new = {state.tracks: live.get(state.name) for state in variant.states}
    unused: dict[str, Any] = {}
    for state in (each for each in variant.states if each.starts_late or each.asked_if_new):
        if live.get(state.name) is None or not (is_new.get(state.name) if state.guard else live.get("step") == 0):
            continue
        slots = slots_for(variant, param, param, "a parameter", Settings.of(group))
        values = variant.group_values(read_options(rule, group) | given_names(slots.machine_eps, param.ndim))
        if state.guard and (live["step"] != 0 or not (is_template or _passes_for_used(rule, variant, values))):
            # As in torch's SGD, this stands for a state that is yet to be created.
            unused[state.name] = None
        elif state.first is not None and not state.guard:
            unused[state.name] = fill(torch.empty_like(live[state.name]), float(getattr(values, state.first)))
    return unused


def _passes_for_used(rule: Rule, variant: Variant, values: GroupValues) -> bool:
    """Whether a peer, which takes any tensor for a state in use, would make the right first update. It is tried."""

    def first_update(is_new: bool) -> list[Any]:
        arrays = [("tensor", 1.0), ("element", 1.5), ("element", -0.75)]
        arrays += [(each.level, is_new if each.tracks else each.fill) for each in variant.states]
        arrays += [("element", 0.5)] * len(variant.calls)
        like = torch.empty((1,) * max(variant.ranks[0], 1), dtype=torch.float64, device="cpu")
        tensors = [like.new_full(level_shape(like.shape, level), value) for level, value in arrays]
        results = getattr(rule.module("general"), f"update_{variant.last.name}")(values, *tensors)
        return [torch.as_tensor(each).tolist() for each in results if each is not None]

    return first_update(True) == first_update(False)


class Import:
    """A checkpoint that has been checked and copied. The optimizer is untouched until `install`."""

    def __init__(self, rule: Rule, saved: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self._rule, self._old_groups = rule, groups
        if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
            raise ValueError("this is not an optimizer's checkpoint: it needs 'state' and 'param_groups'")
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
        if sizes != saved_sizes:
            raise ValueError(f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}")

        self._store = StateStore({}, {})
        self.groups = [self._merged(*pair) for pair in zip(groups, saved["param_groups"], strict=True)]
        self.other_state = dict(saved["state"])
        positions = count()
        for group, merged in zip(groups, self.groups, strict=True):
            settings = Settings.of(merged)
            for index, (param, key) in enumerate(zip(group["params"], merged["params"], strict=True)):
                label = label_of(group, index, next(positions))
                # torch's Adagrad gives state even to a frozen tensor of integers.
                if (state := self.other_state.pop(key, None)) and (param.is_floating_point() or param.is_complex()):
                    self._copy_state(param, label, settings, state)

    def _merged(self, live: Group, saved: Group) -> dict[str, Any]:
        ours = [option.name for option in self._rule.options] + ["maximize", "rounding", "rounding_seed"]
        merged = {name: live[name] for name in ours if name in live} | dict(saved)
        merged |= {name: live.get(name, default) for name, default in LIVE_DEFAULTS.items()}
        merged |= self._rule.pinned
        read_options(self._rule, merged)
        return merged

    def _copy_state(self, param: Tensor, label: str, settings: Settings, saved: Mapping[str, Any]) -> None:
        slots = slots_for(self._rule.variant_serving(param, label), param, param, label, settings)
        known = ["step", *(slot.name for slot in slots.states if not slot.is_hidden)]
        for key in saved:
            if key not in known:
                raise StateError(f"the checkpoint has state '{key}' for {label}, whose keys are {', '.join(known)}")
        on_device = settings.capturable or (settings.backend in ("fused", "triton") and param.is_cuda)
        wanted = [s for s in slots.states if not s.state.guard or saved.get(s.state.tracks or s.name) is not None]
        with torch.no_grad():
            state = allocator_for(param, label, slots, on_device).complete(saved, wanted, copy=True)
            steps = 0.0 if state["step"].is_meta else state["step"].item()
            if not (steps >= 0 and float(steps).is_integer()):
                raise StateError(f"state 'step' of {label} is {steps}, which is no count of steps")
        self._store.write(param, slots, state)

    def install(self, groups: Sequence[dict[str, Any]], store: StateStore) -> None:
        """Completes the load, once the base class has put copies of `self.groups` in place."""
        store.visible.update(self._store.visible)
        store.hidden.clear()
        store.hidden.update(self._store.hidden)
        taken: dict[int, float] = {}
        for group, old in zip(groups, self._old_groups, strict=True):
            for option in self._rule.options:
                if option.is_tuple:
                    pairs = zip(old[option.name], group[option.name], strict=True)
                    group[option.name] = tuple(_keeping_identity(*pair, taken) for pair in pairs)
                else:
                    group[option.name] = _keeping_identity(old[option.name], group[option.name], taken)


def _keeping_identity(live: Any, loaded: Any, taken: dict[int, float]) -> Any:
    """A captured graph or a scheduler may hold a tensor option, so it takes the loaded value in place.

    Groups may share one tensor. If the checkpoint gives them different values, only the first keeps it.
    """
    if not (isinstance(live, Tensor) and live.is_floating_point()) or loaded is None:
        return loaded
    with torch.no_grad():
        value = float(loaded)
        return (live if taken.setdefault(id(live), value) == value else live.clone()).fill_(value)
