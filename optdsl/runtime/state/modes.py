"""States that exist only while a condition on a mode holds."""

from torch import Tensor

from optdsl.runtime.model.options import Group, flags_of, seen_as
from optdsl.runtime.model.rule import Rule, holds


def states_in_force(rule: Rule, group: Group, param: Tensor) -> list[str]:
    variant = rule.variant_for(len((seen := seen_as(rule, group, param, "a parameter")).shape))
    if variant is None or not (states := [state for state in variant.states if state.follows_mode]):
        return []
    flags = flags_of(rule, variant, group, seen)
    return [state.name for state in states if holds(state.guard, flags) is not False]
