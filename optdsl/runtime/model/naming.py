"""Gives each named parameter a group of its own, for a rule that chooses options by name."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from optdsl.runtime.model.rule import Rule


def split_by_name(rule: Rule, group: Any) -> list[Any]:
    """The groups that stand for a new one. It stays whole if it has no names, or sets all that names would choose."""
    if not isinstance(group, dict) or not any(each.words and each.option not in group for each in rule.defaults):
        return [group]
    params = group.get("params")
    if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
        return [group]
    params = group["params"] = list(params)
    names = group.get("param_names", ())
    named = list(zip(names, params, strict=True)) if len(names) == len(params) else params
    if not named or not all(isinstance(each, tuple) and isinstance(each[0], str) for each in named):
        return [group]
    return [{"name": name.lower(), **group, "params": [param], "param_names": [name]} for name, param in named]
