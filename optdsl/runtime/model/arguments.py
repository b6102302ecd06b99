"""Checks what a constructor or `add_param_group` is given, and makes plain values of it."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from optdsl.runtime.model.options import (
    Group,
    OptionTypeError,
    computed_defaults,
    flags_of,
    read_options,
    seen_as,
)
from optdsl.runtime.model.rule import Requirement, Rule
from optdsl.runtime.model.settings import Settings, capture_refusal, defaults_for, dtype_named
from optdsl.runtime.model.view import Shape

# These spell one choice, so a group that sets one of them inherits none.
_BACK_END = ("foreach", "fused", "backend")


def plain(value: Any) -> Any:
    """What `torch.load(weights_only=True)` takes, in place of NumPy's types. A list is copied."""
    if isinstance(value, np.generic | np.ndarray):
        return tuple(value.tolist()) if value.ndim == 1 else value.tolist()
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value


def make_plain(rule: Rule, group: dict[str, Any]) -> None:
    """Replaces the containers and numbers of configuration libraries."""
    for name in group.keys() & {*defaults_for(rule), *(option.name for option in rule.options)}:
        value = group[name].value if isinstance(group[name], Enum) else group[name]
        is_foreign = isinstance(value, Sequence) and not isinstance(value, str | list)
        group[name] = plain(tuple(value) if is_foreign else value)
    if "state_dtype" in group.keys() - rule.own_keys:
        group["state_dtype"] = dtype_named(group["state_dtype"])


def complete_group(rule: Rule, group: dict[str, Any], defaults: Group, earlier: Sequence[Group]) -> None:
    """What must come before the defaults are filled in."""
    for mode, first in rule.first_modes.items():
        group.setdefault(mode, earlier[0].get(mode, first) if earlier else first)
    choice = {name: default for name, default in defaults_for(rule).items() if name in _BACK_END}
    if not group.keys().isdisjoint(choice):
        group |= {name: default for name, default in choice.items() if name not in group}
    follow_aliases(rule, group, defaults)
    group |= computed_defaults(rule, group, defaults)
    make_plain(rule, group)


def follow_aliases(rule: Rule, group: dict[str, Any], defaults: Group) -> None:
    for alias in rule.aliases:
        if (
            alias.key in group
            and alias.option not in group
            and alias.applies(read_options(rule, {**defaults, **group}))
        ):
            group[alias.option] = group[alias.key]


def check(rule: Rule, group: Group, is_group: bool) -> None:
    """A broken requirement raises a ValueError that names the option, the rule and the value."""
    Settings.of(rule, group)
    for name, value in rule.pinned.items():
        if group[name] != value:
            raise OptionTypeError(f"{rule.name} fixes {name} at {value!r}, so it can't be {group[name]!r}")
    options = read_options(rule, {**rule.first_modes, **group})
    requirements = [each for each in rule.requirements if each.binds_groups or not is_group]
    for requirement in (each for each in requirements if not each.on_rank):
        if not requirement.holds(options):
            raise _broken(rule, requirement, options)
    # A lazy module's parameters have no shape yet. A step refuses a rank that has no rule.
    params = enumerate(group.get("params", ()))
    for shape, index in {tuple(x.shape): at for at, x in params if not torch.nn.parameter.is_lazy(x)}.items():
        which = f"parameter '{group['param_names'][index]}'" if "param_names" in group else "a parameter"
        for requirement in (each for each in requirements if each.before_views):
            _check_rank(rule, requirement, options, shape, f"{which} has shape {shape}")
        seen = seen_as(rule, group, group["params"][index], which)
        for requirement in (each for each in requirements if each.on_rank and not each.before_views):
            viewed = f", and is seen as {seen.shape}" * bool(seen.transposes)
            _check_rank(rule, requirement, options, seen.shape, f"{which} has shape {shape}{viewed}")
        variant = rule.variant_for(len(seen.shape)) if group.get("capturable") else None
        if variant and (stage := variant.stage_under(flags_of(rule, variant, group, seen))) and stage.reads_host:
            raise capture_refusal(rule)


def _check_rank(rule: Rule, requirement: Requirement, options: Mapping[str, Any], shape: Shape, fact: str) -> None:
    if not requirement.holds({**options, "ndim": float(len(shape))}):
        raise _broken(rule, requirement, options, fact)


def check_call(rule: Rule, groups: Sequence[Group]) -> None:
    """The requirements that open an update or a method."""
    for group in groups if rule.checks else ():
        options = read_options(rule, group, lambda _, value: value)
        for requirement in rule.checks:
            if requirement.holds(options) is False:  # A tensor is not read.
                raise RuntimeError(*_broken(rule, requirement, options).args)


def _broken(rule: Rule, requirement: Requirement, options: Mapping[str, Any], *more: str) -> ValueError:
    facts = " and ".join([*(rule.spelled(name, options) for name in requirement.fields), *more]) or "it fails"
    advice = f": {requirement.advice}" if requirement.advice else ""
    return ValueError(f"{rule.name} requires {requirement.text}, but {facts}{advice}")


def warn_of_near_misses(rule: Rule, group: Group, earlier: Sequence[Group]) -> None:
    """A group may hold keys of the user's own, but one that is close to an option's name is likely a slip."""
    names = [*(option.name for option in rule.options), *defaults_for(rule)]
    members = {field.name: option.name for option in rule.options for field in option.fields}
    followed = [alias.key for alias in rule.aliases if alias.key in group and alias.applies(read_options(rule, group))]
    for key in map(
        str, group.keys() - {*names, *followed, *(each.name for each in rule.shared), "params", "param_names"}
    ):
        close = difflib.get_close_matches(key.lower(), names, 1, cutoff=0.85)
        close += [name for name in names if name.endswith(f"_{key}") or sorted(name) == sorted(key)]
        meant = members.get(key) or next(iter(close), None)
        if meant and not any(key in each for each in earlier):
            warnings.warn(f"{rule.name} has no option '{key}', and ignores it: did you mean '{meant}'?", stacklevel=3)
