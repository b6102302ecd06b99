"""What earlier versions saved in a checkpoint, where that differs from what is saved now."""

import tomllib
from functools import cache
from typing import Any

from optdsl.common import resources
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((resources.folder("specs") / "released_keys.toml").read_text(encoding="utf-8"))


@cache
def keys_by_rule(kind: str) -> dict[str, frozenset[str]]:
    """The "options" or the "states" that each bundled rule saved before checkpoints named their rule."""
    return {name: frozenset(keys[kind]) for name, keys in _table()["rules"].items()}


def wrappers_lost_by(rule: Rule, group: Group) -> list[str]:
    """The bundled wrappers that a group without a rule's name was saved under, and that `rule` lacks."""
    return [name for name, key in _table()["wrappers"].items() if key in group and key not in rule.own_keys]


def is_left_out(value: Any) -> bool:
    """Whether this is the empty dict that stood for a key if `torch.distributed.checkpoint` asked before any step."""
    return isinstance(value, dict) and not value


def without_left_out(rule: Rule, saved: Group) -> dict[str, Any]:
    ours = {*rule.own_keys, *defaults_for(rule)}
    return {key: value for key, value in saved.items() if not (key in ours and is_left_out(value))}


def add_former_values(rule: Rule, group: dict[str, Any]) -> None:
    """Gives a group that is older than some options the values under which the rule acts as it did then."""
    for values in rule.formerly:
        if not values.keys() <= group.keys():
            group |= values  # Any keys of these names were the user's own, and had no effect.
