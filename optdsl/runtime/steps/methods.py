"""Calls a spec's methods, such as `eval()`."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from optdsl.common.interface import OWN_SHAPE, SHAPE
from optdsl.common.views import Seen
from optdsl.runtime.execute import Executor
from optdsl.runtime.model.arguments import check_call
from optdsl.runtime.model.options import Group, given_names, max_grad_norm_of, seen_as, unread_options
from optdsl.runtime.model.rule import Options, Rule, Variant
from optdsl.runtime.model.slots import FLOAT32_EPS, FLOAT64_EPS
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state import modes
from optdsl.runtime.steps.edits import Edits, warn_if_edited
from optdsl.runtime.steps.nesting import Move, Nesting, modes_after
from optdsl.runtime.steps.sharing import Live, run_with_totals


class Methods:
    """Calls one optimizer's methods, and watches the weights that a call has put in the model for a while."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._nesting = executor, Nesting(executor.rule)
        self._edits: Edits | None = None

    def call(self, name: str, inputs: Inputs, live: Live) -> None:
        root, rule = self._executor.rule, self._executor.rule.methods[name]
        check_call(rule, groups := inputs.groups)
        options = [unread_options(rule, group) for group in groups]
        has_work = _has_work(rule, options)
        move = self._nesting.checked_move(name, options) if has_work and rule.writes_weights else None
        overwrites = move is Move.BACK and rule.copies_to_weights
        edits = self._edits if overwrites and self._edits and self._edits.is_of(inputs) else None
        if overwrites and edits is None:
            warn_if_edited(root, name, inputs)
        with edits.respected(name, inputs) if edits else nullcontext():
            if has_work or rule.results:
                self._run(rule, inputs, live, undoes=move is Move.BACK)
            self._set_modes(rule, options, inputs, live)
            count_call(rule, live)
        if move is not None:
            torch.clear_autocast_cache()  # An open autocast block keeps its casts of the old weights.
        if move is Move.AWAY and any(each.copies_to_weights for each in root.methods.values()):
            self._edits = Edits(name, inputs.again(), is_in_every_step=name in root.probe)
        elif move is Move.BACK:
            self._edits = None

    def way_back(self, inputs: Inputs, loaded: Sequence[Group]) -> str | None:
        """The method that leads from the live modes to those of `loaded`, if the model is as the last one left it."""
        for name, rule in self._executor.rule.methods.items() if self._edits else ():
            new = modes_after(rule, options := unread_options(rule, inputs.groups[0])).items()
            leads_there = new <= loaded[0].items() and not new <= options.items()
            if leads_there and rule.copies_to_weights and self._edits and self._edits.are_certainly_none(inputs):
                return name
        return None

    def _run(self, rule: Rule, inputs: Inputs, live: Live, undoes: bool) -> None:
        root = self._executor.rule
        inputs.waits = bool(max_grad_norm_of(root, inputs.groups)) or root.shares_values
        if not rule.reads_grad:
            # Rounding to nearest keeps repeated calls from making the weights drift.
            groups = [{**group, "rounding": "nearest"} for group in inputs.groups]
            inputs = inputs.again(list(map(_as_grad, inputs.params)), groups)
        run_block(self._executor, rule, inputs, live, undoes)

    def _set_modes(self, rule: Rule, options: Sequence[Options], inputs: Inputs, live: Live) -> None:
        for known, group, copy in zip(options, live, inputs.groups, strict=True):
            if not (new := modes_after(rule, known)).items() <= known.items():
                self._executor.interrupts.defer()
                group.update(new)
                cast(dict[str, Any], copy).update(new)
                modes.drop_others(self._executor.rule, group, inputs.store)


def moves_weights(rule: Rule, groups: Sequence[Group]) -> bool:
    """Whether a call of a method may change a parameter. It rests on options and modes alone, so ranks agree."""
    return rule.writes_weights and _has_work(rule, [unread_options(rule, group) for group in groups])


def run_block(executor: Executor, rule: Rule, inputs: Inputs, live: Live, undoes: bool = False) -> None:
    """Runs a method or the `idle` block, once on each parameter that it would change."""
    known: dict[Hashable, bool] = {}

    def changes(position: int, has_state: bool) -> bool:
        param, number = inputs.params[position], inputs.group_of(position)
        if (key := (number, param.shape, has_state)) not in known:
            seen = seen_as(rule, inputs.groups[number], param, inputs.label(position))
            options, variant = unread_options(rule, inputs.groups[number]), rule.variant_for(len(seen.shape))
            known[key] = variant is None or not _changes_nothing(rule, variant, has_state, options, seen)
        return known[key]

    # A parameter that is listed twice has one state, and a second run would overwrite what the first saved there.
    last_listing = {each: position for position, each in enumerate(inputs.ids)}
    grads = [
        grad if grad is not None and last_listing[inputs.ids[at]] == at and changes(at, bool(state)) else None
        for at, (grad, state) in enumerate(zip(inputs.grads, inputs.visible, strict=True))
    ]
    (changed := inputs.again(grads)).undoes = undoes
    run_with_totals(executor, rule, inputs.again(), changed, live)


def count_call(rule: Rule, live: Live) -> None:
    """The count is part of the stream from which a method's next call draws its noise."""
    if (key := rule.calls_key) is not None:
        for group in live:
            group[key] += 1


def _has_work(rule: Rule, options: Sequence[Options]) -> bool:
    """Whether a method may change a parameter or its state, of any rank, under some group's options."""
    try:
        return not all(
            _changes_nothing(rule, variant, True, each, None) for each in options for variant in rule.variants
        )
    except KeyError:  # The answer depends on the shape.
        return True


def _changes_nothing(rule: Rule, variant: Variant, has_state: bool, options: Options, seen: Seen | None) -> bool:
    """Whether a method leaves a parameter and its state as they are, whatever their dtype."""
    facts = given_names(rule, 0.0, seen or Seen(((),)))
    known = {**options, **{name: x for name, x in facts.items() if seen or name not in (SHAPE, OWN_SHAPE, "ndim")}}
    test = variant.changes_nothing[has_state]
    return all(test(known | {"machine_eps": eps}) is True for eps in (FLOAT32_EPS, FLOAT64_EPS))


def _as_grad(param: Tensor) -> Tensor | None:
    """A parameter stands in for a gradient that nothing reads."""
    is_usable = (param.is_floating_point() or param.is_complex()) and not torch.nn.parameter.is_lazy(param)
    return param if is_usable else None
