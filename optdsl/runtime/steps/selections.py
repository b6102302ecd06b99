"""The stages that choose the parameters on which the next rule runs."""

from functools import cache
from itertools import compress, count
from operator import and_, attrgetter, gt

import torch

from optdsl.runtime.model.options import seen_as
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Call
from optdsl.runtime.steps.methods import changes_nothing, has_work


def idle(root: Rule, call: Call) -> None:
    """Selects the parameters that have state but no gradient, in a step that updates others."""
    given, call.selected = call.given, None
    if 0 in given.mask and (1 in given.mask or call.partition) and not call.is_skipped:
        is_idle = list(map(gt, map(bool, given.stored), given.mask))
        # A method may have left a count of 0 and the low bits of a weight, but none of the rule's states.
        for at in list(compress(count(), map(and_, is_idle, map(root.state_names.isdisjoint, given.stored)))):
            is_idle[at] = len(given.stored[at]) == 1 or bool(given.stored[at].get("step", 1) > 0)
        call.selected = given.only(is_idle, given.params)
        call.selected.shared = ()


def of_method(rule: Rule, call: Call) -> None:
    """Selects the parameters that a method can serve, unless it has nothing to do."""
    given, call.selected = call.given, None
    if rule.results or given.resolved.remembered(has_work, rule):
        if rule.reads_grad:
            call.selected = given.copy()
        else:  # Each parameter stands in for the gradient that nothing reads.
            usable = list(map(_is_usable, map(type, given.params), map(attrgetter("dtype"), given.params)))
            call.selected = given.copy(given.params) if all(usable) else given.only(usable, given.params)
        call.selected.skip = None


@cache
def _is_usable(cls: type, dtype: torch.dtype) -> bool:
    is_lazy = issubclass(cls, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))
    return (dtype.is_floating_point or dtype.is_complex) and not is_lazy


def changed_by(rule: Rule, call: Call) -> None:
    """Narrows the selection to the parameters that a method or the `idle` block would change, each taken once."""
    if (inputs := call.selected) is None:
        return

    def changes(position: int) -> bool:
        number, has_state = inputs.group_of(position), bool(inputs.stored[position])
        try:
            seen = seen_as(rule, inputs.groups[number], inputs.params[position], "it")
        except (RuntimeError, ValueError):  # Planning refuses it, if it is selected.
            return True
        variant = rule.variant_for(len(seen.shape))
        return not (variant and changes_nothing(rule, variant, has_state, inputs.resolved.options[number], seen))

    wanted = call.given.by_kind((changed_by, rule), changes)
    # A parameter that is listed twice has one state, and a second run would overwrite what the first saved there.
    if len(set(inputs.ids)) < len(inputs.ids):
        last_listings = set(dict(zip(inputs.ids, count())).values())
        wanted = list(map(and_, wanted, map(last_listings.__contains__, count())))
    if not all(wanted):
        call.selected = inputs.only(wanted, inputs.grads)
