"""Saves state in a form that torch's and Hugging Face's classes load, and loads theirs."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE
from optdsl.runtime.assignment import describe, label_of
from optdsl.runtime.options import read_options
from optdsl.runtime.planner import Group, with_positions
from optdsl.runtime.rule import Rule, State, Variant
from optdsl.runtime.settings import LIVE_DEFAULTS, Settings
from optdsl.runtime.sharding.state import layout_type
from optdsl.runtime.state import StateError, StateStore, fill


def is_for_distributed_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` is the caller. It passes nothing by which an optimizer could tell."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.distributed.checkpoint") for name in callers)


def export(rule: Rule, saved: dict[str, Any], groups: Sequence[Group], store: StateStore) -> None:
    """Rewrites what `torch.optim.Optimizer.state_dict` has packed."""
    # A distributed checkpoint loads into the tensors that it is given, so it needs even the unused ones.
    as_template = is_for_distributed_checkpoint()
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        saved_group.update(LIVE_DEFAULTS)
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            variant = rule.variant_for(param.ndim)
            if not saved["state"].get(key) or variant is None:
                continue
            live = store.read(param)
            state = saved["state"][key] = dict(store.visible[param])
            if isinstance(state.get("step"), Tensor) and not state["step"].is_meta:
                state["step"] = state["step"].cpu()
            for unused in _unused(variant, live):
                if live["step"] != 0 or ((unused.asked_if_new or unused.guard) and not as_template):
                    # As in torch's SGD, this stands for a state that is yet to be created.
                    state[unused.name] = None
                elif unused.first is not None and not unused.guard:
                    first = _first_value(rule, variant, unused.first, group, param)
                    state[unused.name] = fill(torch.empty_like(live[unused.name]), first)


def _unused(variant: Variant, live: Mapping[str, Any]) -> list[State]:
    """The states that are allocated, and still wait for their first value."""
    markers = {state.marks: live.get(state.name) for state in variant.states}
    return [
        state
        for state in variant.states
        if (state.starts_late or state.asked_if_new)
        and live.get(state.name) is not None
        and (markers.get(state.name) if state.guard else live.get("step") == 0)
    ]


def _first_value(rule: Rule, variant: Variant, name: str, group: Group, param: Tensor) -> float:
    precision = describe(rule, param, param, "a parameter", Settings.of(group))[1]
    given = {GRAD_SCALE: None, "machine_eps": precision.machine_eps, "ndim": float(param.ndim)}
    return float(getattr(variant.group_values(read_options(rule, group) | given), name))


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
        for (group, position), merged in zip(with_positions(groups), self.groups, strict=True):
            settings = Settings.of(merged)
            for index, (param, key) in enumerate(zip(group["params"], merged["params"], strict=True)):
                # torch's Adagrad gives state even to a frozen tensor of integers.
                if (state := self.other_state.pop(key, None)) and (param.is_floating_point() or param.is_complex()):
                    self._copy_state(param, label_of(group, index, position), settings, state)

    def _merged(self, live: Group, saved: Group) -> dict[str, Any]:
        ours = [option.name for option in self._rule.options] + ["maximize", "rounding", "rounding_seed"]
        merged = {name: live[name] for name in ours if name in live} | dict(saved)
        merged |= {name: live.get(name, default) for name, default in LIVE_DEFAULTS.items()}
        merged |= self._rule.pinned
        read_options(self._rule, merged)
        return merged

    def _copy_state(self, param: Tensor, label: str, settings: Settings, saved: Mapping[str, Any]) -> None:
        variant, precision = describe(self._rule, param, param, label, settings)
        known = ["step", *(state.name for state in variant.states if state.marks is None)]
        for key in saved:
            if key not in known:
                raise StateError(f"the checkpoint has state '{key}' for {label}, whose keys are {', '.join(known)}")
        on_device = settings.capturable or (settings.backend in ("fused", "triton") and param.is_cuda)
        wanted = [each for each in variant.states if not each.guard or saved.get(each.marks or each.name) is not None]
        with torch.no_grad():
            layout = layout_type(param)(param, label, variant, precision, on_device)
            state = layout.complete(saved, wanted, copy=True)
            count = 0.0 if state["step"].is_meta else state["step"].item()
            if not (count >= 0 and float(count).is_integer()):
                raise StateError(f"state 'step' of {label} is {count}, which is no count of steps")
        self._store.write(param, variant, state)

    def install(self, groups: Sequence[dict[str, Any]], store: StateStore) -> None:
        """Completes the load, once the base class has put copies of `self.groups` in place."""
        store.visible.update(self._store.visible)
        store.markers.clear()
        store.markers.update(self._store.markers)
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
