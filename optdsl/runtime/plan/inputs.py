"""All that one step is given. It is gathered by `map`, which runs no Python for each tensor."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE
from optdsl.runtime.model.options import Group, label_of
from optdsl.runtime.model.slots import Slots
from optdsl.runtime.state.store import StateStore


class Inputs:
    """It holds every tensor until the step is over, so none is freed under a kernel by another thread.

    A position counts through the parameters of `groups`, the first of which is at `start` in the whole optimizer.
    """

    # What gradients are divided by, and what is nonzero if nothing may change: from GradScaler, and from clipping.
    grad_scale: float | Tensor | None = None
    skip: Tensor | None = None
    shared: Sequence[Mapping[str, Any]] = ()  # For each group, the shared values that the rule is given.
    waits = False  # Whether those depend on what the device is still computing.
    are_partitions = False  # Whether the rule has been told that each rank has its own flat part of the parameters.
    is_traced = False  # Whether compiled code is calling, which may hold the groups' tensors.
    undoes = False  # Whether parameters that overlap take their turns backwards, to undo an earlier call.

    def __init__(self, groups: Sequence[Group], store: StateStore, grads: list[Any] | None = None, start: int = 0):
        self.groups, self.store, self.start = list(groups), store, start
        members = list(map(itemgetter("params"), groups))
        self.params: list[Any] = list(chain.from_iterable(members))
        self.grads = list(map(attrgetter("grad"), self.params)) if grads is None else grads
        self.ids, self.group_starts = list(map(id, self.params)), list(accumulate(map(len, members), initial=0))
        self.present = np.frombuffer(bytes(map(is_not, self.grads, repeat(None))), np.bool_)
        # State that has been allocated or converted for this step, by the parameter's id. No one sees it yet.
        self.staged: dict[int, tuple[Tensor, Slots, dict[str, Tensor]]] = {}
        self.creates_state = False

    def again(self, grads: list[Any] | None = None, groups: Sequence[Group] | None = None) -> Inputs:
        """For another rule in the same step."""
        other = Inputs(self.groups if groups is None else groups, self.store, self.grads if grads is None else grads)
        other.grad_scale, other.skip, other.waits = self.grad_scale, self.skip, self.waits
        other.are_partitions, other.is_traced = self.are_partitions, self.is_traced
        return other

    def givens(self, number: int) -> dict[str, Any]:
        return {GRAD_SCALE: self.grad_scale, **(self.shared[number] if self.shared else {})}

    def group_of(self, position: int) -> int:
        return bisect_right(self.group_starts, position) - 1

    def label(self, position: int) -> str:
        number = self.group_of(position)
        return label_of(self.groups[number], position - self.group_starts[number], self.start + position)

    @cached_property
    def visible(self) -> list[Any]:
        """Each parameter's state."""
        return self._look_up(self.store.visible)

    @cached_property
    def hidden(self) -> list[Any]:
        return self._look_up(self.store.hidden)

    def _look_up(self, states: Mapping[Tensor, Any]) -> list[Any]:
        if len(states) == len(self.params) and all(map(is_, states, self.params)):
            return list(states.values())
        # A tensor's hash is a Python function, so a few parameters are looked up by it, and many by their ids.
        if 8 * len(self.params) < len(states):
            return list(map(states.get, self.params, repeat({})))
        by_id = dict(zip(map(id, list(states)), list(states.values()), strict=True))
        return list(map(by_id.get, self.ids, repeat({})))

    def state_of(self, position: int) -> dict[str, Any]:
        staged = self.staged.get(self.ids[position])
        return staged[2] if staged else self.store.read(self.params[position])

    def stage(self, position: int, slots: Slots, state: dict[str, Tensor], is_kept: bool) -> None:
        if is_kept:
            self.staged[self.ids[position]] = self.params[position], slots, state
        self.visible[position] = self.hidden[position] = state

    def commit(self) -> None:
        """Puts the staged state in the optimizer."""
        for staged in self.staged.values():
            self.store.write(*staged)
        if self.staged:
            self.store.drop_orphans()
