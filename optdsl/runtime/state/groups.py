"""Brings the parameter groups of a checkpoint into the form that the live optimizer needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model.arguments import follow_aliases
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, has_parts, read_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for, max_grad_norm_of
from optdsl.runtime.released import add_former_values
from optdsl.runtime.state import shared
from optdsl.runtime.state.origin import PART_KEY, RULE_KEY, Origin


def check_sizes(live: Sequence[Group], saved: Sequence[Group]) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (live, saved))
    if sizes != saved_sizes:
        raise ValueError(f"the checkpoint's groups hold {saved_sizes} parameters, and this optimizer's {sizes}")


def merged(rule: Rule, live: Group, saved: Group, origin: Origin) -> dict[str, Any]:
    """The group that results from loading. An option that the checkpoint lacks keeps its live value."""
    saved = {key: value for key, value in saved.items() if key not in (RULE_KEY, PART_KEY)}
    settings = defaults_for(rule)
    if "max_grad_norm" in settings and saved.get("max_grad_norm") is None:  # A run that did not clip may start to.
        saved.pop("max_grad_norm", None)
    if origin.is_ours:
        add_former_values(rule, saved, origin.new_wrappers)
    follow_aliases(rule, saved, live)
    ours = (*(option.name for option in rule.options), *defaults_for(rule, "saved"))
    group = {name: live[name] for name in ours if name in live} | rule.first_modes | saved
    group |= {name: live.get(name, default) for name, default in defaults_for(rule, "live").items()}
    if origin.is_ours and "state_dtype" in settings and group["state_dtype"] is None:
        group["state_dtype"] = saved.get("state_dtype")  # Only ZeroRedundancyOptimizer saves one.
    if "keep_32bit" in settings and "param_names" in live:  # The saved names may have a wrapper's prefix.
        renamed = dict(zip(live["param_names"], group.setdefault("param_names", live["param_names"]), strict=False))
        group["keep_32bit"] = tuple(renamed.get(name, name) for name in group["keep_32bit"])
    _refuse_unpinned(rule, group)
    group |= rule.pinned
    read_options(rule, group)
    max_grad_norm_of(rule, [group])
    return group


def _refuse_unpinned(rule: Rule, group: Group) -> None:
    """Refuses another value for an option that the rule fixes."""
    for name, value in rule.pinned.items():
        found = group.get(name, value)
        found = bool(found) if isinstance(value, bool) else tuple(found) if isinstance(found, list) else found
        # A switch named after another option, as decoupled_weight_decay is, counts only while that is not 0.
        qualified = [group[each.name] for each in rule.options if name.endswith(f"_{each.name}")]
        if found != value and not (isinstance(value, bool) and qualified and not any(qualified)):
            raise StateError(
                f"the checkpoint was made with {name}={group[name]!r}, but {rule.name} fixes that at {value!r}, so its "
                f"updates would differ. Resume with the class that saved it, or change '{name}' in its 'param_groups'"
            )


def check_shared(rule: Rule, group: dict[str, Any], origin: Origin, is_stepped: bool) -> None:
    """Makes numbers of the saved shared states, and refuses a lost one. A new wrapper's need not be there."""
    new = {key for layer in origin.new_wrappers for key in layer.keys}
    for state in rule.shared:
        if group.get(state.name) is not None:
            group[state.name] = shared.as_number(state, group[state.name])
        elif is_stepped and state.is_read and state.name not in new:
            raise StateError(f"the checkpoint's groups lack '{state.name}', on which {rule.name} depends")


def keep_tensors(rule: Rule, groups: Sequence[dict[str, Any]], old_groups: Sequence[Group]) -> None:
    """Writes the loaded values into the old groups' tensors, which a captured graph or a scheduler may hold."""
    taken: dict[int, float] = {}
    for group, old in zip(groups, old_groups, strict=True):
        for state in rule.shared:
            group[state.name] = _keeping_identity(old.get(state.name), group[state.name], taken)
        for option in rule.options:
            group[option.name] = _keeping_members(old[option.name], group[option.name], taken)


def _keeping_members(live: Any, loaded: Any, taken: dict[int, float]) -> Any:
    """`_keeping_identity` for each number of a tuple or a table, as far as the two values have the same form."""
    if has_parts(live) and has_parts(loaded) and len(live) == len(loaded):
        return tuple(_keeping_members(*pair, taken) for pair in zip(live, loaded, strict=True))
    is_alike = not (has_parts(live) or has_parts(loaded) or isinstance(loaded, str))
    return _keeping_identity(live, loaded, taken) if is_alike else loaded


def _keeping_identity(live: Any, loaded: Any, taken: dict[int, float]) -> Any:
    """The live tensor with the loaded value in it, or a copy if an earlier group has put another value there."""
    if not (isinstance(live, Tensor) and live.is_floating_point()) or loaded is None:
        return loaded
    with torch.no_grad():
        value = float(loaded)
        return (live if taken.setdefault(id(live), value) == value else live.detach().clone()).fill_(value)
