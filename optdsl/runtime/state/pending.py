"""Tells a state that a checkpoint has lost from one that its run had yet to create.

A parameter that has been stepped may still wait for a state: after an option is switched on, or a wrapper is added.
Its saved state then has the key `PENDING`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, flags_of
from optdsl.runtime.model.rule import Rule, State, Variant, holds
from optdsl.runtime.state.origin import Origin

PENDING = "optdsl_pending"


def is_unstepped(step: Any) -> bool:
    """Whether a saved `step` is 0, or is a tensor that has no values."""
    return not (memory.has_values(step) and bool(step.any())) if isinstance(step, Tensor) else bool(step == 0)


def lacking(rule: Rule, variant: Variant, group: Group, seen: Seen, state: Mapping[str, Any]) -> list[State]:
    """The states that the rule keeps under the group's options, and that `state` has no value for."""
    absent = [each for each in variant.states if each.is_kept and not each.tracks and state.get(each.name) is None]
    flags = flags_of(rule, variant, group, seen) if any(each.guard for each in absent) else {}
    return [each for each in absent if holds(each.guard, flags)]


def refuse_lost(
    rule: Rule, variant: Variant, group: Group, seen: Seen, saved: Mapping[str, Any], label: str, origin: Origin
) -> None:
    """Refuses the saved state of a stepped parameter if it lacks something that its run must have had."""
    starting = {
        name for layer in (rule.layers[1:] if PENDING in saved else origin.new_wrappers) for name in layer.states
    }
    for state in lacking(rule, variant, group, seen, saved):
        # In torch's checkpoints, and in those of earlier releases, None stands for a state that is yet to be created.
        is_none = state.name in saved and not (origin.is_named or state.follows_mode)
        if state.name in starting or (state.guard and (PENDING in saved or is_none)):
            continue
        switches = " or ".join(state.guard_fields)
        advice = (
            f" If {switches} was changed just before saving, undo that in its 'param_groups', and redo it after loading"
        )
        raise StateError(
            f"the checkpoint's state of {label} has been stepped, but lacks '{state.name}', on which {rule.name} "
            f"depends: it is damaged, or another optimizer's.{advice * (bool(switches) and not state.follows_mode)}"
        )
