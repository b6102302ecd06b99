"""What runs in a step, and in a call of a method. Nothing is written until all that may refuse has been measured."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from optdsl.common.interface import IDLE
from optdsl.common.views import Seen
from optdsl.runtime.execute import Executor
from optdsl.runtime.model.arguments import check_call
from optdsl.runtime.model.options import Group, given_names, max_grad_norm_of, seen_as, unread_options
from optdsl.runtime.model.rule import Rule, Variant
from optdsl.runtime.model.slots import FLOAT32_EPS, FLOAT64_EPS, REMAINDER
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import modes
from optdsl.runtime.steps.clipping import Clipping, clip
from optdsl.runtime.steps.sharing import Sharing

# The optimizer's own groups. Those of the inputs may be copies, with the options that compiled code has.
Live = Sequence[dict[str, Any]]


def take_step(executor: Executor, clipping: Clipping, inputs: Inputs, live: Live) -> None:
    rule = executor.rule
    limit = max_grad_norm_of(rule, inputs.groups)
    check_call(rule, inputs.groups)
    inputs.waits = bool(limit or rule.shared or rule.measures)
    if rule.steps_each_alone and not limit:
        executor.run(rule, inputs)
        return
    for name in rule.opening:
        (unskipped := inputs.again()).skip = None
        call_method(executor, name, unskipped, live)
    norm = clip(executor, inputs, limit) if limit else None
    is_done = _run(executor, rule, inputs, inputs, live)
    if is_done and IDLE in rule.methods and inputs.present.any() and not inputs.present.all():
        states = zip(inputs.present, inputs.again().visible, strict=True)
        idle = (not present and _has_begun(state) for present, state in states)
        grads = [param if is_idle else None for param, is_idle in zip(inputs.params, idle, strict=True)]
        _run_method(executor, rule.methods[IDLE], inputs.again(grads), live)
    if norm is not None:
        clipping.record(norm)


def call_method(executor: Executor, name: str, inputs: Inputs, live: Live) -> None:
    root, rule = executor.rule, executor.rule.methods[name]
    check_call(rule, groups := inputs.groups)
    options = [unread_options(rule, group) for group in groups]
    if rule.results or not all(_is_idle(rule, each) for each in options):
        inputs.waits = bool(max_grad_norm_of(root, inputs.groups) or root.shared or root.measures)
        _run_method(
            executor, rule, inputs if rule.reads_grad else inputs.again(list(map(_as_grad, inputs.params))), live
        )
    for known, group, copy in zip(options, live, groups, strict=True):
        new = {key: bool(value) for key, value in rule.modes(known).items()} if rule.modes else {}
        if any(known[key] != value for key, value in new.items()):
            group.update(new)
            cast(dict[str, Any], copy).update(new)
            modes.drop_others(root, group, inputs.store)


def would_change_a_mode(rule: Rule, groups: Sequence[Group]) -> bool:
    known = [unread_options(rule, group) for group in groups[:1]]
    return not rule.modes or any(not rule.modes(each).items() <= each.items() for each in known)


def _run(executor: Executor, rule: Rule, measured: Inputs, changed: Inputs, live: Live) -> bool:
    """False if the host has found the step skipped."""
    if not (rule.measures or rule.given or rule.results):
        return executor.run(rule, changed) is not None
    sharing = Sharing(executor, rule, measured)
    if not sharing.measure() or executor.run(rule, sharing.inputs_for(rule, changed)) is None:
        return False
    sharing.store(live)
    return True


def _run_method(executor: Executor, rule: Rule, inputs: Inputs, live: Live) -> None:
    """It rounds to nearest, and leaves out the parameters that it would not change."""
    groups = [{**group, "rounding": "nearest"} for group in inputs.groups]

    known: dict[Hashable, bool] = {}

    def changes(position: int, has_state: bool) -> bool:
        param, number = inputs.params[position], inputs.group_of(position)
        if (key := (number, param.shape, has_state)) not in known:
            seen = seen_as(rule, groups[number], param, inputs.label(position))
            options, variant = unread_options(rule, groups[number]), rule.variant_for(len(seen.shape))
            known[key] = variant is None or not _changes_nothing(rule, variant, has_state, options, seen)
        return known[key]

    grads = [
        grad if grad is not None and changes(at, bool(state)) else None
        for at, (grad, state) in enumerate(zip(inputs.grads, inputs.visible, strict=True))
    ]
    _run(executor, rule, inputs.again(groups=groups), inputs.again(grads, groups), live)


def _has_begun(state: dict[str, Any]) -> bool:
    """A method that only moves an exact weight leaves its low bits in the state, which is none of the rule's."""
    return bool(state["step"] > 0 if state.keys() == {"step", REMAINDER} else state)


def _is_idle(rule: Rule, options: dict[str, Any]) -> bool:
    """For parameters of any rank."""
    return all(
        not (each.reads_ndim or each.reads_shape) and _changes_nothing(rule, each, True, options, Seen(((),)))
        for each in rule.variants
    )


def _changes_nothing(rule: Rule, variant: Variant, has_state: bool, options: dict[str, Any], seen: Seen) -> bool:
    """For parameters of any dtype."""
    test = variant.changes_nothing[has_state]
    return all(test(options | given_names(rule, eps, seen)) is True for eps in (FLOAT32_EPS, FLOAT64_EPS))


def _as_grad(param: Tensor) -> Tensor | None:
    """A parameter stands in for a gradient that nothing reads."""
    is_usable = (param.is_floating_point() or param.is_complex()) and not torch.nn.parameter.is_lazy(param)
    return param if is_usable else None
