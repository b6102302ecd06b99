"""Refuses a change of an option, such as a rank, that would give existing state another shape or basis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from optdsl.runtime.model.options import Group, flags_of, given_names, label_of, seen_as, unread_options
from optdsl.runtime.model.rule import Rule, holds


class Layouts:
    """Remembers the values of the deciding options that each parameter's state was made under."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._names = rule, _deciding_options(rule)
        self._made_under: dict[int, dict[str, Any]] = {}  # By the parameter's id, so as not to keep it alive.

    def restart(self, groups: Sequence[Group]) -> None:
        """Takes the state to fit the groups as they are, as it does after loading."""
        self._made_under = {id(param): self._values(group) for param, group, _ in self._members(groups)}

    def check(self, groups: Sequence[Group], state: Mapping[Tensor, Any], start: int = 0) -> None:
        """Refuses a change before state is created, used or saved. `start` is the first parameter's position."""
        found = {}
        for param, group, label in self._members(groups, start):
            found[id(param)] = new = self._values(group)
            old = self._made_under.get(id(param), new)
            if state.get(param) and old != new:
                self._compare(param, label, group, old)
        self._made_under |= found

    def _members(self, groups: Sequence[Group], start: int = 0) -> Iterator[tuple[Tensor, Group, str]]:
        places = ((group, index) for group in groups if self._names for index in range(len(group["params"])))
        for position, (group, index) in enumerate(places, start):
            yield group["params"][index], group, label_of(group, index, position)

    def _values(self, group: Group) -> dict[str, Any]:
        return {name: group.get(name) for name in self._names}

    def _compare(self, param: Tensor, label: str, group: Group, old: Mapping[str, Any]) -> None:
        if _layout(self._rule, group, param, label) != _layout(self._rule, {**group, **old}, param, label):
            changes = (f"{name} from {was!r} to {group[name]!r}" for name, was in old.items() if group[name] != was)
            raise ValueError(
                f"{self._rule.name}: the change of {' and of '.join(changes)} would give the state of {label} another "
                "shape or basis. Undo it, or start the group's state again with `del optimizer.state[param]` for each"
            )


def _deciding_options(rule: Rule) -> list[str]:
    """The options that views and sizes are made of, and the limits on size under which a matrix is kept."""
    states = [state for variant in rule.variants for state in variant.states if state.is_kept]
    if all(state.level in ("element", "tensor") for state in states):
        return []
    limits = {name for state in states if state.level == "shaped" for name in state.guard_fields}
    return [
        option.name
        for option in rule.options
        if option.name in rule.fixed
        or any(each.name in rule.fixed or (each.kind == "int" and each.name in limits) for each in option.fields)
    ]


def _layout(rule: Rule, group: Group, param: Tensor, label: str) -> Any:
    """The view, and the sizes of the states that depend on it. Full-size state lies as the parameter itself does."""
    seen = seen_as(rule, group, param, label)
    variant = rule.variant_serving(seen, label)
    flags, options = flags_of(rule, variant, group, seen), unread_options(rule, group) | given_names(rule, 0.0, seen)
    sizes = {
        state.name: state.sides and state.sides(options)
        for state in variant.states
        if state.is_kept and state.level not in ("element", "tensor") and holds(state.guard, flags)
    }
    return (_steps_of(seen.shapes, seen.transposes), sizes) if sizes else None


def _steps_of(shapes: Sequence[tuple[int, ...]], transposes: Sequence[bool]) -> list[Any]:
    """The views, less those that change nothing."""
    steps = zip(shapes, shapes[1:], transposes, strict=False)
    return [(after, swaps) for before, after, swaps in steps if swaps or before != after]
