"""Keeps an option and its alias equal in a group that holds both, so that a write to either takes effect."""

from collections.abc import Sequence
from operator import is_
from typing import Any

from optdsl.runtime.model.options import Group, unread_options
from optdsl.runtime.model.rule import Alias, Rule

Groups = Sequence[dict[str, Any]]


class Aliases:
    """Remembers what each alias and its option last held, which is how a write to a plain dict is noticed."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._last: dict[tuple[int, str], tuple[Any, Any]] = {}

    def adopt(self, groups: Groups, start: int = 0) -> None:
        """Starts to follow the new or loaded groups from number `start`. Each alias takes its option's value."""
        for number, group in enumerate(groups[start:] if self._rule.aliases else (), start):
            for alias in self._rule.aliases:
                self._last.pop((number, alias.key), None)
                if alias.key in group and alias.option in group:
                    if self._applies(alias, group):
                        group[alias.key] = group[alias.option]
                    self._last[number, alias.key] = group[alias.key], group[alias.option]

    def follow(self, groups: Groups, copies: Groups = ()) -> None:
        """Copies a write to the other key of its pair, in `copies` too. If both keys were written, the alias wins."""
        for alias in self._rule.aliases:
            for number, group in enumerate(groups):
                if alias.key not in group or alias.option not in group:
                    self._last.pop((number, alias.key), None)
                    continue
                last, held = self._last.get((number, alias.key)), (group[alias.key], group[alias.option])
                if last and all(map(is_, last, held)):
                    continue
                if self._applies(alias, group):
                    held = (held[1] if last and _is_same(last[0], held[0]) else held[0],) * 2
                    for each in (group, *copies[number : number + 1]):
                        each[alias.key], each[alias.option] = held
                self._last[number, alias.key] = held

    def followed(self, groups: Sequence[Group]) -> Groups:
        """Copies of the groups as `follow` would leave them. The groups and this record stay as they are."""
        other, copies = Aliases(self._rule), list(map(dict, groups))
        other._last = self._last.copy()
        other.follow(copies)
        return copies

    def _applies(self, alias: Alias, group: dict[str, Any]) -> bool:
        """Whether an alias is in force. Aliased values are not read, so a refused one can be fixed by either key."""
        passed_on = {name for each in self._rule.aliases for name in (each.key, each.option)}
        stand_ins = {each.name: each.default for each in self._rule.options if each.name in passed_on}
        return bool(alias.applies(unread_options(self._rule, group | stand_ins)))


def _is_same(old: Any, new: Any) -> bool:
    """Whether a value is unchanged. Tensors are compared by identity, since reading one could wait for a device."""
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (isinstance(old, int | float | str) and isinstance(new, int | float | str) and old == new)
