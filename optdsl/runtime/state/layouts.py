"""Refuses a change of an option, such as a rank, that would give existing state another shape or basis."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optdsl.runtime.model.options import Group, flags_of, label_of, options_for, seen_as
from optdsl.runtime.model.rule import Rule, holds

_FREE_OF_VIEWS = ("element", "neuron", "tensor")  # The levels of the states whose shapes no view changes.


class Layouts:
    """Remembers the values of the deciding options that each parameter's state was made under."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._names = rule, deciding_options(rule)
        self._made_under: dict[int, dict[str, Any]] = {}  # By the parameter's id, so as not to keep it alive.

    def restart(self, groups: Sequence[Group]) -> None:
        """Takes the state to fit the groups as they are, as it does after loading."""
        self._made_under = {}
        self.check(groups, {})

    def check(self, groups: Sequence[Group], state: Mapping[Tensor, Any], start: int = 0) -> None:
        """Refuses a change before state is created, used or saved. `start` is the first parameter's position."""
        found, rule = {}, self._rule
        members = ((group, *each) for group in groups if self._names for each in enumerate(group["params"]))
        for position, (group, index, param) in enumerate(members, start):
            found[id(param)] = new = {name: group.get(name) for name in self._names}
            old = self._made_under.get(id(param), new)
            if not state.get(param) or old == new:
                continue
            label = label_of(group, index, position)
            if _layout(rule, group, param, label) != _layout(rule, {**group, **old}, param, label):
                changes = " and of ".join(f"{x} from {old[x]!r} to {new[x]!r}" for x in old if new[x] != old[x])
                raise ValueError(
                    f"{rule.name}: the change of {changes} would give the state of {label} another shape or basis. "
                    "Undo it, or start the group's state again with `del optimizer.state[param]` for each"
                )
        self._made_under |= found


def deciding_options(rule: Rule) -> list[str]:
    """The options that views and sizes are made of, and the limits on size under which a matrix is kept."""
    states = [state for variant in rule.variants for state in variant.states if state.is_kept]
    if all(state.level in _FREE_OF_VIEWS for state in states):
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
    flags, options = flags_of(rule, variant, group, seen), options_for(rule, group, seen)
    sizes = {
        state.name: state.sides and state.sides(options)
        for state in variant.states
        if state.is_kept and state.level not in _FREE_OF_VIEWS and holds(state.guard, flags)
    }
    steps = zip(seen.shapes, seen.shapes[1:], seen.transposes, strict=False)
    views = [(after, swaps) for before, after, swaps in steps if swaps or before != after]
    return (views, sizes) if sizes else None
