"""Finds the weights that a method would leave, by running its own stages on copies of all that it writes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.formats import weight_keys
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import copies_of, local, pinned
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.state.store import StateStore


class StandIns:
    """Groups and a store like an optimizer's, with copies of its parameters. They share the state that is only read."""

    def __init__(self, real: Inputs) -> None:
        self._real = real
        pinned.wait_for_graphs(real.params)
        self.copies = copies = copies_of(real.params)
        self.groups = [{**group, "params": [copies.get(x, x) for x in group["params"]]} for group in real.groups]
        visible, hidden, owners = real.store
        self.store = StateStore(
            {copies[param]: dict(visible[param]) for param in copies if param in visible},
            {copies[param]: dict(hidden[param]) for param in copies if param in hidden},
            owners.for_copies(copies),
        )
        self._written: set[str] = set()

    def inputs_for(self, method: Rule) -> Inputs:
        """The inputs of a call of `method`, in which every tensor that it may write is a copy."""
        names = {name for form in method.forms for part in form.parts for name in (*form.writes, *part.writes)}
        names.update(weight_keys(), (each.name for form in method.forms for each in form.states if each.tracks))
        _copy([*self.store.visible.values(), *self.store.hidden.values()], names - self._written)
        _copy(self.groups, {each.name for each in method.shared} if method.results else set())
        self._written |= names
        return Inputs(self.groups, self.store, self._real.grads if method.reads_grad else [])

    def reset(self, params: Iterable[Tensor]) -> None:
        """Gives the copies of these parameters the originals' values again."""
        for param in params:
            local(self.copies[param]).detach().copy_(local(param).detach())


@torch.no_grad()
def _copy(holders: Sequence[dict[str, Any]], names: set[str]) -> None:
    for holder in holders:
        holder |= {name: holder[name].clone() for name in names if isinstance(holder.get(name), Tensor)}
