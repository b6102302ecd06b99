"""A selection of the parameters, with all that a rule needs to run on them. Gathering runs no Python for each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, chain, compress, count, repeat
from operator import attrgetter, getitem, iadd, is_, is_not, itemgetter, sub
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from torch import Tensor

from optdsl.common.interface import GRAD_SCALE
from optdsl.runtime.formats import Slots
from optdsl.runtime.interrupts import Command
from optdsl.runtime.model.options import Group, label_of
from optdsl.runtime.model.settings import Settings
from optdsl.runtime.plan.groups import Groups
from optdsl.runtime.state.store import StateStore

Answer = TypeVar("Answer")

NO_STATE: Mapping[str, Any] = MappingProxyType({})
_PARAMS, _GRAD = itemgetter("params"), attrgetter("grad")


class Inputs:
    """The tensors of one call, held until it is over, so that another thread can't free one under a kernel.

    A position counts through the parameters of `groups`, the first of which is at `start` in the whole optimizer.
    The parameters that are selected are those with an entry in `grads`.
    """

    resolved: Groups
    # From a loss scaler and from clipping: what gradients are divided by, and a flag that nothing may change.
    grad_scale: float | Tensor | None = None
    skip: Tensor | None = None
    shared: Sequence[Mapping[str, Any]] = ()  # For each group, the shared values that the rule is given.
    waits = False  # Whether the call computes shared values or a norm, which on a GPU the host would have to wait for.
    are_all = True  # Whether `groups` hold all of the optimizer's parameters.
    are_partitions = False  # Whether each rank has its own flat part of the parameters.
    undoes = False  # Whether parameters that overlap take their turns backwards, to undo an earlier call.
    creates_state = False
    additions: Sequence[Command] = ()  # Commands that add a mode's states to parameters that already have others.
    postponed: list[Command] | None = None  # Collects the waits for offloaded state, if the caller runs them later.
    copies: list[Any] | None = None  # For each parameter, a copy that is read and written in its place.
    known_kinds: list[Hashable] | None = None
    _hidden: list[Any] | None = None

    def __init__(self, groups: Sequence[Group], store: StateStore, grads: list[Any] | None = None, start: int = 0):
        self.groups, self.store, self.start = list(groups), store, start
        members = list(map(_PARAMS, self.groups))
        self.params: list[Any] = reduce(iadd, members, [])
        self.ids, self.group_starts = list(map(id, self.params)), [0, *accumulate(map(len, members))]
        self.grads = list(map(_GRAD, self.params)) if grads is None else grads
        self.mask = bytes(map(is_not, self.grads, repeat(None)))
        # Each parameter's state: as the optimizer has it, and as this selection sees it. `propose` parts the two.
        self.stored = self.visible = look_up(store.visible, self.params)
        # State that has been allocated or converted for this call, by the parameter's id, until `commit`.
        self.uncommitted: dict[int, tuple[Tensor, Slots, dict[str, Tensor]]] = {}

    def copy(self, grads: list[Any] | None = None) -> Inputs:
        """A copy for another rule in the same call, with another selection if `grads` are given."""
        other = object.__new__(Inputs)
        other.__dict__ = self.__dict__.copy()
        other.visible, other._hidden, other.uncommitted, other.creates_state = self.stored, None, {}, False
        if grads is not None:
            other.grads, other.mask = grads, bytes(map(is_not, grads, repeat(None)))
        return other

    def only(self, wanted: Iterable[bool], grads: Sequence[Any]) -> Inputs:
        """A copy that selects the `wanted` parameters, with these gradients."""
        return self.copy(list(map(getitem, zip(repeat(None), grads), wanted)))

    @property
    def kinds(self) -> list[Hashable]:
        """For each parameter: the number of its group, its shape, and whether it has state."""
        if self.known_kinds is None:
            numbers = chain.from_iterable(map(repeat, count(), map(sub, self.group_starts[1:], self.group_starts)))
            self.known_kinds = list(zip(numbers, map(Tensor.size, self.params), map(bool, self.stored), strict=True))
        return self.known_kinds

    def by_kind(self, question: Hashable, answer: Callable[[int], Answer]) -> list[Answer]:
        """Gives `answer(position)` for each parameter. It asks once for each kind, until the options change."""
        answers: dict[Hashable, Answer] = self.resolved.remembered(_no_answers, question)
        try:
            return list(map(answers.__getitem__, self.kinds))
        except KeyError:
            answers |= {kind: answer(at) for kind, at in dict(zip(self.kinds, count())).items() if kind not in answers}
            return list(map(answers.__getitem__, self.kinds))

    @property
    def present(self) -> npt.NDArray[np.bool_]:
        """Which parameters are selected."""
        return np.frombuffer(self.mask, np.bool_)

    @property
    def positions(self) -> list[int]:
        """The positions of the selected parameters."""
        return list(compress(count(), self.mask))

    def has_gradients(self, number: int) -> bool:
        """Whether any parameter of a group is selected."""
        return 1 in self.mask[self.group_starts[number] : self.group_starts[number + 1]]

    def given_values(self, number: int) -> dict[str, Any]:
        """What the rule is given for a group beside its options: the gradients' scale, and the shared values."""
        return {GRAD_SCALE: self.grad_scale, **(self.shared[number] if self.shared else {})}

    def group_of(self, position: int) -> int:
        return bisect_right(self.group_starts, position) - 1

    def settings_of(self, position: int) -> Settings:
        """The settings that choose a parameter's formats."""
        number = self.group_of(position)
        settings: Settings = self.resolved.settings[number]
        index = position - self.group_starts[number]
        return settings.of_member(self.groups[number], index, self.params[position].numel())

    def label(self, position: int) -> str:
        number = self.group_of(position)
        return label_of(self.groups[number], position - self.group_starts[number], self.start + position)

    @property
    def hidden(self) -> list[Any]:
        """Each parameter's hidden states."""
        if self._hidden is None:
            self._hidden = look_up(self.store.hidden, self.params)
        return self._hidden

    def state_of(self, position: int) -> dict[str, Any]:
        """A parameter's visible and hidden states together, or what has been proposed in their place."""
        if entry := self.uncommitted.get(self.ids[position]):
            return entry[2]
        return self.store.read(self.params[position]) if self.stored[position] else {}

    def propose(self, position: int, slots: Slots, state: dict[str, Tensor], is_kept: bool) -> None:
        """Has this selection see other state for a parameter. If it `is_kept`, `commit` stores it."""
        if is_kept:
            self.uncommitted[self.ids[position]] = self.params[position], slots, state
        if self.visible is self.stored:
            self.visible = self.stored.copy()
        self.visible[position] = self.hidden[position] = state

    def commit(self) -> None:
        """Puts the proposed state in the optimizer."""
        for entry in self.uncommitted.values():
            self.store.write(*entry)
        self.store.drop_orphans()
        self.stored[:] = look_up(self.store.visible, self.params)


def _no_answers(options: object, question: Hashable) -> dict[Hashable, Any]:
    return {}


def look_up(states: Mapping[Tensor, Any], params: list[Any]) -> list[Any]:
    """Each parameter's entry in `states`, or `NO_STATE` where it has none."""
    if len(states) == len(params) and all(map(is_, states, params)):
        return list(states.values())
    # A tensor's hash is a Python function, so a few parameters are looked up by it, and many by their ids.
    if 8 * len(params) < len(states):
        return list(map(states.get, params, repeat(NO_STATE)))
    by_id = dict(zip(map(id, list(states)), list(states.values()), strict=True))
    return list(map(by_id.get, map(id, params), repeat(NO_STATE)))
