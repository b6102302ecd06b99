"""States that exist only while a condition on a mode holds."""

from torch import Tensor

from optdsl.runtime.model.options import Group, flags_of, seen_as
from optdsl.runtime.model.rule import Rule, holds
from optdsl.runtime.state.store import StateStore


def states_in_force(rule: Rule, group: Group, param: Tensor) -> list[str]:
    variant = rule.variant_for(len((seen := seen_as(rule, group, param, "a parameter")).shape))
    if variant is None or not (states := [state for state in variant.states if state.follows_mode]):
        return []
    flags = flags_of(rule, variant, group, seen)
    return [state.name for state in states if holds(state.guard, flags) is not False]


def drop_others(rule: Rule, group: Group, store: StateStore) -> None:
    states = [state for variant in rule.variants for state in variant.states]
    names = {state.name for state in states if state.follows_mode}
    for param in group["params"] if names else ():
        if held := names.intersection(store.visible.get(param, ())):
            for name in held.difference(states_in_force(rule, group, param)):
                del store.visible[param][name]
                for tracker in (state.name for state in states if state.tracks == name):
                    store.hidden.get(param, {}).pop(tracker, None)
