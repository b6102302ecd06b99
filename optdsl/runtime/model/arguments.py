"""Checks what a constructor or `add_param_group` is given, and makes plain values of it."""

import difflib
import warnings
from collections.abc import KeysView, Sequence
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
import torch

from optdsl.common.settings import SETTINGS
from optdsl.runtime.model.options import (
    Group,
    OptionTypeError,
    computed_defaults,
    flags_of,
    options_for,
    read_options,
    seen_as,
)
from optdsl.runtime.model.rule import Options, Requirement, Rule
from optdsl.runtime.model.settings import Settings, capture_refusal, defaults_for, dtype_named, setting_of

# These settings all choose the back end, so a group that sets one of them inherits none.
_BACK_END = ("foreach", "fused", "backend")
_PLAIN_TYPES = frozenset([float, int, bool, str, type(None)])


def plain(value: Any) -> Any:
    """Replaces NumPy's types with those that `torch.load(weights_only=True)` takes. A list is copied."""
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) not in _PLAIN_TYPES and isinstance(value, np.generic | np.ndarray):
        return tuple(value.tolist()) if value.ndim == 1 else value.tolist()
    return value


@cache
def _argument_names(rule: Rule) -> KeysView[str]:
    return dict.fromkeys([*(option.name for option in rule.options), *defaults_for(rule)]).keys()


def _in_own_containers(value: Any) -> Any:
    """Makes a tuple of each sequence that is no list, at any depth."""
    if not isinstance(value, (tuple, Sequence)) or isinstance(value, str):
        return value
    return (list if isinstance(value, list) else tuple)(map(_in_own_containers, value))


def make_plain(rule: Rule, group: dict[str, Any]) -> None:
    """Replaces the containers, enums and numbers of configuration libraries, among a group's options and settings."""
    for name, value in group.items():
        if type(value) not in _PLAIN_TYPES and name in _argument_names(rule):
            group[name] = plain(_in_own_containers(value.value if isinstance(value, Enum) else value))
    if group.get("state_dtype") is not None and "state_dtype" in defaults_for(rule):
        group["state_dtype"] = dtype_named(group["state_dtype"])


def complete_group(rule: Rule, group: dict[str, Any], defaults: Group, earlier: Sequence[Group]) -> None:
    """Gives a new group the values that don't come straight from `defaults`. Call it before torch fills those in."""
    for mode, first in rule.first_modes.items():
        group.setdefault(mode, earlier[0].get(mode, first) if earlier else first)
    if group.keys() & _BACK_END & defaults_for(rule).keys():
        group |= {name: value for name, value in defaults_for(rule).items() if name in _BACK_END and name not in group}
    follow_aliases(rule, group, defaults)
    group |= computed_defaults(rule, group, defaults)
    make_plain(rule, group)


def follow_aliases(rule: Rule, group: dict[str, Any], defaults: Group) -> None:
    """Gives a group each option that it holds only under an alias."""
    for alias in rule.aliases:
        is_alone = alias.key in group and alias.option not in group
        if is_alone and alias.applies(read_options(rule, {**defaults, **group})):
            group[alias.option] = group[alias.key]


def check(rule: Rule, group: Group, is_group: bool) -> None:
    """Refuses a group, or a constructor's defaults, with an error that names the argument and its value."""
    settings = Settings.of(rule, group)
    for name, value in rule.pinned.items():
        if group[name] != value:
            raise OptionTypeError(f"{rule.name} fixes {name} at {value!r}, so it can't be {group[name]!r}")
    options, on_rank = read_options(rule, {**rule.first_modes, **group}), []
    for requirement in rule.requirements:
        if is_group and not requirement.binds_groups:
            continue
        if requirement.on_rank:
            on_rank.append(requirement)
        elif not requirement.holds(options):
            raise broken(rule, requirement, options)
    if is_group and (on_rank or rule.views or settings.capturable):
        _check_shapes(rule, group, options, on_rank, settings)


def _check_shapes(rule: Rule, group: Group, options: Options, on_rank: list[Requirement], settings: Settings) -> None:
    """Refuses a parameter that doesn't fit the views or the requirements on rank, or whose step can't be captured."""

    def check_rank(before_views: bool, rank: int, fact: str) -> None:
        for requirement in on_rank:
            if requirement.before_views == before_views and not requirement.holds({**options, "ndim": float(rank)}):
                raise broken(rule, requirement, options, fact)

    # A lazy module's parameters have no shape yet. A step refuses a rank that has no rule.
    params = enumerate(group["params"])
    for shape, index in {tuple(x.shape): at for at, x in params if not torch.nn.parameter.is_lazy(x)}.items():
        which = f"parameter '{group['param_names'][index]}'" if "param_names" in group else "a parameter"
        check_rank(True, len(shape), fact := f"{which} has shape {shape}")
        seen = seen_as(rule, group, group["params"][index], which)
        check_rank(False, len(seen.shape), fact + f", and is seen as {seen.shape}" * bool(seen.transposes))
        variant = rule.variant_for(len(seen.shape)) if settings.capturable else None
        if variant and (stage := variant.stage_under(flags_of(rule, variant, group, seen))) and stage.reads_host:
            raise capture_refusal(rule)


def broken(rule: Rule, requirement: Requirement, options: Options, *more: str) -> ValueError:
    """The error for a requirement that fails. It gives the values of its options, and the facts in `more`."""
    facts = " and ".join([*(rule.spelled(name, options) for name in requirement.fields), *more]) or "it fails"
    advice = f": {requirement.advice}" if requirement.advice else ""
    return ValueError(f"{rule.name} requires {requirement.text}, but {facts}{advice}")


def check_kept_names(rule: Rule, groups: Sequence[Group]) -> None:
    """Refuses a name in `keep_32bit` that no parameter has."""
    if kept := {name for group in groups for name in setting_of(rule, group, "keep_32bit")}:
        names = [name for group in groups for name in group.get("param_names", ())]
        if unknown := sorted(kept.difference(names)):
            advice = f"one is {names[0]!r}" if names else "pass model.named_parameters()"
            raise ValueError(f"keep_32bit has {unknown[0]!r}, which is the name of no parameter here: {advice}")


def warn_of_idle_wrappers(rule: Rule, groups: Sequence[Group]) -> None:
    """Gives each of the rule's warnings that applies to all the parameters, such as that a wrapper has no effect."""
    texts = {text for variant in rule.variants for text in variant.notices}
    params = [(group, param) for group in groups if texts for param in group["params"]]
    for group, param in params:
        if not texts or torch.nn.parameter.is_lazy(param):
            return
        seen = seen_as(rule, group, param, "a parameter")
        notices = variant.notices if (variant := rule.variant_for(len(seen.shape))) else {}
        options = options_for(rule, group, seen) | {"lr": 1.0}  # A schedule may start from 0.
        texts = {text for text in texts & notices.keys() if notices[text](options) is True}
    for text in sorted(texts) if params else ():
        warnings.warn(text, stacklevel=5)  # The line that calls the generated constructor.


def warn_of_near_misses(rule: Rule, group: Group, earlier: Sequence[Group]) -> None:
    """Warns of a key that is close to an argument's name, and so more likely a slip than a key of the user's own."""
    names = _argument_names(rule)
    if not (unknown := group.keys() - names - rule.own_keys - {"params", "param_names"}):
        return
    members = {field.name: option.name for option in rule.options for field in option.fields}
    followed = {alias.key for alias in rule.aliases if alias.key in group and alias.applies(read_options(rule, group))}
    for key in map(str, unknown - followed):
        close = difflib.get_close_matches(key.lower(), names, 1, cutoff=0.85)
        close += [name for name in names if name.endswith(f"_{key}") or sorted(name) == sorted(key)]
        meant = members.get(key) or next(iter(close), None)
        if any(key in each for each in earlier):
            continue
        if key in SETTINGS:  # The only settings that are not a group's keys are the constructor's own.
            warnings.warn(f"{rule.name} ignores a group's '{key}': pass it to the constructor", stacklevel=4)
        elif meant:
            warnings.warn(f"{rule.name} has no option '{key}', and ignores it: did you mean '{meant}'?", stacklevel=4)
