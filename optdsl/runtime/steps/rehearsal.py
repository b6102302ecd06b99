"""Finds the weights that a method would leave, by running its own stages on copies of all that it writes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.formats import weight_keys
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import copies_of, local, pinned
from optdsl.runtime.plan.call import Call, Plan
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state.store import StateStore
from optdsl.runtime.steps.nesting import SetAsideError
from optdsl.runtime.steps.plans import Plans


class Rehearsals:
    """Runs one optimizer's methods on copies. It keeps no weight and no array of state between calls."""

    def __init__(self, rule: Rule, plans: Plans) -> None:
        self._rule, self._plans = rule, plans
        self._hidden: dict[int, dict[str, Tensor]] = {}  # The last call's hidden states, by the parameters' ids.

    def weights_after(
        self, name: str, called: str, of: Call, run: Callable[[Plan, Call], None]
    ) -> dict[Tensor, Tensor]:
        """The weights that a method would leave. The call `of` has copies of the groups, and messages say `called`.

        Weights that another layer has set aside, as SAM does within a step, are first put back in the copies.
        """
        real, waiting = of.given, [name] * (name in self._rule.methods)
        pinned.wait_for_graphs(real.params)
        copies, store = copies_of(real.params), _shallow_copy(real.store)
        while waiting:
            call = replace(of, given=self._inputs_for(self._rule.methods[waiting[-1]], real, store))
            call.given.copies = copies
            try:
                run(self._plans.rehearsal(waiting[-1], called), call)
            except SetAsideError as error:
                if error.way_back in waiting:
                    raise
                waiting.append(error.way_back)
                continue
            spared = set(map(id, self._plans.aside.spared_by(waiting.pop(), call, real)))
            for param, copy in compress(zip(real.params, copies, strict=True), map(spared.__contains__, real.ids)):
                local(copy).detach().copy_(local(param).detach())
        self._hidden = {id(param): states for param, states in store.hidden.items()}
        return {param: copy.detach() for param, copy in zip(real.params, copies, strict=True) if copy is not None}

    def _inputs_for(self, method: Rule, real: Inputs, store: StateStore) -> Inputs:
        """The inputs of a call of `method`, in which every state that it may write is a copy."""
        written = {name for form in method.forms for part in form.parts for name in (*form.writes, *part.writes)}
        _copy([*store.visible.values(), *store.hidden.values()], written.union(weight_keys()))
        _copy(real.groups, {each.name for each in method.shared} if method.results else set())
        # A hidden state means nothing while the state that it tracks is gone, but a plan that lacks it is made anew.
        tracked = {x.name: x.tracks for form in method.forms for x in form.states if x.tracks in method.mode_states}
        for param, states in store.visible.items() if tracked else ():
            for name, left in self._hidden.get(id(param), {}).items():
                if name in tracked and tracked[name] not in states:
                    store.hidden.setdefault(param, {}).setdefault(name, left)
        return Inputs(real.groups, store, real.grads if method.reads_grad else [])


def _shallow_copy(store: StateStore) -> StateStore:
    def copied(states: Mapping[Any, Any]) -> dict[Tensor, Any]:
        return {param: dict(state) for param, state in states.items() if isinstance(param, Tensor) and state}

    return StateStore(copied(store.visible), copied(store.hidden), store.owners.copy())


@torch.no_grad()
def _copy(holders: Iterable[Any], names: set[str]) -> None:
    for holder in holders:
        for name in names.intersection(holder):
            if isinstance(holder[name], Tensor):
                holder[name] = holder[name].clone()
