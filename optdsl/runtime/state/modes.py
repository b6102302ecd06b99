"""States that exist only while a condition on a mode holds."""

from torch import Tensor

from optdsl.runtime.model.options import Group, given_names, read_options
from optdsl.runtime.model.rule import Rule, holds
from optdsl.runtime.state.store import StateStore


def states_in_force(rule: Rule, group: Group, param: Tensor) -> list[str]:
    variant = rule.variant_for(param.ndim)
    if variant is None or not (states := [state for state in variant.states if state.follows_mode]):
        return []
    values = variant.group_values(read_options(rule, group) | given_names(rule, 0.0, param.ndim))
    return [state.name for state in states if holds(state.guard, dict(zip(variant.flags, values, strict=False)))]


def drop_others(rule: Rule, group: Group, store: StateStore) -> None:
    states = [state for variant in rule.variants for state in variant.states]
    names = {state.name for state in states if state.follows_mode}
    for param in group["params"] if names else ():
        if held := names.intersection(store.visible.get(param, ())):
            for name in held.difference(states_in_force(rule, group, param)):
                del store.visible[param][name]
                for tracker in (state.name for state in states if state.tracks == name):
                    store.hidden.get(param, {}).pop(tracker, None)
