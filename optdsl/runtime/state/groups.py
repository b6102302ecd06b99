"""Brings the parameter groups of a checkpoint or a pickle into the form that the live optimizer needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import EXACT_WEIGHTS, MAX_GRAD_NORM
from optdsl.runtime.model.arguments import follow_aliases
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, max_grad_norm_of, read_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import DEFAULTS, live_defaults_for
from optdsl.runtime.state import shared
from optdsl.runtime.state.origin import RULE_KEY, Origin


def is_left_out(value: Any) -> bool:
    """Earlier releases saved an empty dict for some keys, if `torch.distributed.checkpoint` asked before any step."""
    return isinstance(value, dict) and not value


def without_left_out(rule: Rule, saved: Group) -> dict[str, Any]:
    ours = {*rule.own_keys, *DEFAULTS, "maximize", MAX_GRAD_NORM}
    return {key: value for key, value in saved.items() if not (key in ours and is_left_out(value))}


def merged(rule: Rule, live: Group, saved: Group, origin: Origin) -> dict[str, Any]:
    """The group that results from loading. An option that the checkpoint lacks keeps its live value."""
    saved = {key: value for key, value in saved.items() if key != RULE_KEY}
    ours = [option.name for option in rule.options_in_groups] + ["rounding", "rounding_seed"]
    if rule.takes_max_grad_norm:  # A run that did not clip may start to.
        ours.append(MAX_GRAD_NORM)
        if saved.get(MAX_GRAD_NORM) is None:
            saved.pop(MAX_GRAD_NORM, None)
    if origin.is_ours:
        _add_former_values(rule, saved)
    follow_aliases(rule, saved, live)
    group = {name: live[name] for name in ours if name in live} | rule.first_modes | saved
    group |= {name: live.get(name, default) for name, default in live_defaults_for(rule).items()}
    if origin.is_ours and group["state_dtype"] is None:  # Only ZeroRedundancyOptimizer saves one.
        group["state_dtype"] = saved.get("state_dtype")
    _refuse_unpinned(rule, group)
    group |= rule.pinned
    read_options(rule, group)
    max_grad_norm_of(rule, [group])
    return group


def upgrade_pickled(rule: Rule, group: dict[str, Any]) -> None:
    """Gives a pickled group, or the defaults, the options that the spec has gained since."""
    defaults = {option.name: option.default for option in rule.options}
    _add_former_values(rule, group)
    follow_aliases(rule, group, defaults)
    group |= {
        key: value for key, value in {MAX_GRAD_NORM: None, EXACT_WEIGHTS: None, **defaults}.items() if key not in group
    }


def _add_former_values(rule: Rule, group: dict[str, Any]) -> None:
    """If the group is older than some options, any keys of their names were the user's own, and had no effect."""
    for values in rule.formerly:
        if not values.keys() <= group.keys():
            group |= values


def _refuse_unpinned(rule: Rule, group: Group) -> None:
    """A switch that is named after another option, as decoupled_weight_decay is, counts only while that is not 0."""
    for name, value in rule.pinned.items():
        found = group.get(name, value)
        found = bool(found) if isinstance(value, bool) else tuple(found) if isinstance(found, list) else found
        qualified = [group[each.name] for each in rule.options if name.endswith(f"_{each.name}")]
        if found != value and not (isinstance(value, bool) and qualified and not any(qualified)):
            raise StateError(
                f"the checkpoint was made with {name}={group[name]!r}, but {rule.name} fixes that at {value!r}, so its "
                f"updates would differ. Resume with the class that saved it, or change '{name}' in its 'param_groups'"
            )


def check_shared(rule: Rule, group: dict[str, Any], origin: Origin, is_stepped: bool) -> None:
    """Makes numbers of the shared states. Those of a new wrapper start at their first values."""
    new = {key for layer in origin.new_wrappers for key in layer.keys}
    for state in rule.shared:
        if group.get(state.name) is not None:
            group[state.name] = shared.as_number(state, group[state.name])
        elif is_stepped and state.is_read and state.name not in new:
            raise StateError(f"the checkpoint's groups lack '{state.name}', on which {rule.name} depends")


def keep_tensors(rule: Rule, groups: Sequence[dict[str, Any]], old_groups: Sequence[Group]) -> None:
    """A captured graph or a scheduler may hold a tensor of an old group, so that takes the loaded value in place."""
    taken: dict[int, float] = {}
    for group, old in zip(groups, old_groups, strict=True):
        for state in rule.shared:
            group[state.name] = _keeping_identity(old.get(state.name), group[state.name], taken)
        for option in rule.options:
            if option.is_tuple and str not in (type(old[option.name]), type(group[option.name])):
                pairs = zip(old[option.name], group[option.name], strict=True)
                group[option.name] = tuple(_keeping_identity(*pair, taken) for pair in pairs)
            else:
                group[option.name] = _keeping_identity(old[option.name], group[option.name], taken)


def _keeping_identity(live: Any, loaded: Any, taken: dict[int, float]) -> Any:
    """Groups may share one tensor. If the checkpoint gives them different values, only the first keeps it."""
    if not (isinstance(live, Tensor) and live.is_floating_point()) or loaded is None:
        return loaded
    with torch.no_grad():
        value = float(loaded)
        return (live if taken.setdefault(id(live), value) == value else live.detach().clone()).fill_(value)
