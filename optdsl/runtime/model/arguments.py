"""Checks what a constructor or `add_param_group` is given, and makes plain values of it."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from optdsl.runtime.model.options import Group, OptionTypeError, read_options
from optdsl.runtime.model.rule import Requirement, Rule
from optdsl.runtime.model.settings import CHOICE_DEFAULTS, DEFAULTS, Settings


def plain(value: Any) -> Any:
    """What `torch.load(weights_only=True)` takes, in place of NumPy's types. A list is copied."""
    if isinstance(value, np.generic | np.ndarray):
        return tuple(value.tolist()) if value.ndim == 1 else value.tolist()
    return type(value)(map(plain, value)) if type(value) in (tuple, list) else value


def make_plain(rule: Rule, group: dict[str, Any]) -> None:
    """Replaces the containers and numbers of configuration libraries."""
    for name in group.keys() & {*DEFAULTS, *(option.name for option in rule.options_in_groups)}:
        value = group[name].value if isinstance(group[name], Enum) else group[name]
        is_foreign = isinstance(value, Sequence) and not isinstance(value, str | list)
        group[name] = plain(tuple(value) if is_foreign else value)
    if "state_dtype" in group:
        group["state_dtype"] = Settings.of({"state_dtype": group["state_dtype"]}).state_dtype


def complete_group(rule: Rule, group: dict[str, Any], defaults: Group) -> None:
    """What must come before the defaults are filled in."""
    if not group.keys().isdisjoint(CHOICE_DEFAULTS):
        group |= {name: default for name, default in CHOICE_DEFAULTS.items() if name not in group}
    for alias in rule.aliases:
        is_set = alias.key in group and group[alias.key] is not defaults.get(alias.key)
        if is_set and alias.option not in group and alias.applies(read_options(rule, {**defaults, **group})):
            group[alias.option] = group[alias.key]
    make_plain(rule, group)


def check(rule: Rule, group: Group, is_group: bool) -> None:
    """A broken requirement raises a ValueError that names the option, the rule and the value."""
    Settings.of(group)
    for name, value in rule.pinned.items():
        if group[name] != value:
            raise OptionTypeError(f"{rule.name} fixes {name} at {value!r}, so it can't be {group[name]!r}")
    options = read_options(rule, group)
    # A lazy module's parameters have no shape yet. A step refuses a rank that has no rule.
    params = enumerate(group.get("params", ()))
    ranks = {param.ndim: index for index, param in params if not torch.nn.parameter.is_lazy(param)}
    for requirement in (each for each in rule.requirements if each.binds_groups or not is_group):
        if not requirement.on_rank and not requirement.holds(options):
            raise _broken(rule, requirement, options)
        for rank, index in ranks.items() if requirement.on_rank else ():
            if not requirement.holds({**options, "ndim": float(rank)}):
                which = f"parameter '{group['param_names'][index]}'" if "param_names" in group else "a parameter"
                raise _broken(rule, requirement, options, f"{which} has shape {tuple(group['params'][index].shape)}")


def _broken(rule: Rule, requirement: Requirement, options: Mapping[str, Any], *more: str) -> ValueError:
    facts = [rule.spelled(name, options) for name in requirement.fields]
    return ValueError(f"{rule.name} requires {requirement.text}, but {' and '.join([*facts, *more]) or 'it fails'}")


def warn_of_near_misses(rule: Rule, group: Group, earlier: Sequence[Group]) -> None:
    """A group may hold keys of the user's own, but one that is close to an option's name is likely a slip."""
    names = [*(option.name for option in rule.options_in_groups), *DEFAULTS]
    members = {field.name: option.name for option in rule.options for field in option.fields}
    followed = [alias.key for alias in rule.aliases if alias.key in group and alias.applies(read_options(rule, group))]
    for key in map(str, group.keys() - {*names, *followed, "params", "param_names"}):
        close = difflib.get_close_matches(key.lower(), names, 1, cutoff=0.85)
        close += [name for name in names if name.endswith(f"_{key}") or sorted(name) == sorted(key)]
        meant = members.get(key) or next(iter(close), None)
        if meant and not any(key in each for each in earlier):
            warnings.warn(f"{rule.name} has no option '{key}', and ignores it: did you mean '{meant}'?", stacklevel=3)
