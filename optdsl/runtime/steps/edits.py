"""Notices that the user has written the weights between two methods, the second of which would overwrite them."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress, count, repeat
from operator import is_, is_not, methodcaller, ne, sub

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import local, local_tensors
from optdsl.runtime.plan.call import Command
from optdsl.runtime.plan.checksums import Checksums
from optdsl.runtime.plan.fingerprint import UNKNOWN
from optdsl.runtime.plan.inputs import Inputs, look_up
from optdsl.runtime.state.weights import clear_extra_bits

_NEVER_STEPPED = object()
_KEPT = "{}() keeps the new values, and drops the training weights that they replace"
_LOST = "{0}() puts the training weights over them: to keep such a change, make it after {0}()"


class Edits:
    """Finds writes to the weights that a method such as `eval()` has left, by their version counters and checksums.

    It takes both, because a counter misses a write to `.data`, and counts one that changes nothing.
    """

    def __init__(self, method: str, inputs: Inputs, checksums: Checksums | None) -> None:
        self._method, self._params, self._ids = method, inputs.params, inputs.ids
        self._versions = memory.versions(inputs.params)
        # Loading a checkpoint replaces the step counts, and the weights that are loaded with it are no edit.
        self._counts = list(map(methodcaller("get", "step", _NEVER_STEPPED), inputs.stored))
        self._stepped = list(compress(count(), map(is_not, self._counts, repeat(_NEVER_STEPPED))))
        stepped = list(map(self._params.__getitem__, self._stepped))
        self._take: Callable[[], Callable[[], list[int]]] = partial(checksums, stepped) if checksums else lambda: list
        self._checksums = self._take()

    def apply_to(self, inputs: Inputs) -> bool:
        """Whether the optimizer still has the state that these weights belong to, which loading replaces."""
        return any(self._live(inputs))

    def are_ruled_out(self, inputs: Inputs) -> bool:
        """Whether both the counters and the checksums show that the weights are as the method left them."""
        is_checked = bool(set(self._checksums()) - {UNKNOWN}) and self.apply_to(inputs)
        return is_checked and not (self._writes(inputs) or self._changed(inputs))

    def loaded(self, inputs: Inputs) -> list[Tensor]:
        """The parameters whose present values `respect` would keep."""
        writes = self._writes(inputs)
        return [self._params[at] for at in writes] if self._is_load(writes) and self._changed(inputs) else []

    def respect(self, method: str, inputs: Inputs) -> list[Command]:
        """The commands that follow a method which puts the training weights back. They keep any that were loaded since.

        A load writes every parameter, and once. Any other edit may be a cast, or a model that constrains its own
        weights in each forward pass, so the training weights return, and the user is told.
        """
        writes, changed = self._writes(inputs), self._changed(inputs)
        if (is_load := self._is_load(writes)) and changed:
            params = [self._params[at] for at in writes]
            keep = partial(_keep_loaded, params, list(map(Tensor.clone, local_tensors(params))), inputs)
            return [keep, partial(_warn, len(writes), self._method, _KEPT.format(method))]
        dropped = writes if is_load else changed
        return [partial(_warn, len(dropped), self._method, _LOST.format(method))] if dropped else []

    def _is_load(self, writes: dict[int, int]) -> bool:
        return 1 in writes.values() and len(writes) == len(self._stepped)

    def _writes(self, inputs: Inputs) -> dict[int, int]:
        """How often each parameter has been written, for those that have."""
        if (versions := memory.versions(self._params)) == self._versions:
            return {}
        counts = compress(enumerate(map(sub, versions, self._versions)), self._live(inputs))
        return {at: times for at, times in counts if times}

    def _changed(self, inputs: Inputs) -> set[int]:
        """The positions of the parameters whose checksums have changed."""
        if (new := self._take()()) == (old := self._checksums()):
            return set()
        differing = compress(zip(self._stepped, new, old, strict=True), map(ne, new, old))
        return {at for at, *sums in differing if UNKNOWN not in sums} & set(compress(count(), self._live(inputs)))

    def _live(self, inputs: Inputs) -> Iterable[bool]:
        """For each parameter, whether it still has the state that it had when the method ran."""
        states = inputs.stored if inputs.ids == self._ids else look_up(inputs.store.visible, self._params)
        return map(is_, map(methodcaller("get", "step"), states), self._counts)


def _keep_loaded(params: list[Tensor], values: list[Tensor], inputs: Inputs) -> None:
    torch._foreach_copy_(local_tensors(params), values)
    clear_extra_bits(look_up(inputs.store.visible, params))


def warn_if_edited(rule: Rule, method: str, inputs: Inputs) -> None:
    """Looks for edits where no `Edits` were noted, as in an optimizer that was loaded with its weights set aside.

    Where a method copies a state into the model, the weights should still equal that state, or the training weights.
    """
    siblings = (name for layer in rule.layers if method in layer.methods for name in layer.methods)
    sources = {name: {x for each in rule.methods[name].variants for x in each.copies} for name in siblings}
    if not (others := [name for name, copied in sources.items() if copied - sources[method]]):
        return
    edited = 0
    for at, (param, state) in enumerate(zip(inputs.params, inputs.stored, strict=True)):
        copies = [local(state[name]) for name in sources[others[0]] | sources[method] if name in state]
        if copies and memory.has_values(held := local(param).detach()):
            if copies[0].shape != held.shape:  # This rank has the state of only some rows.
                held = inputs.store.owners.placements_of(param, inputs.groups[inputs.group_of(at)]).weights.local(held)
            is_close = partial(torch.isclose, other=held, rtol=torch.finfo(held.dtype).eps, atol=0, equal_nan=True)
            edited += not any(is_close(each.to(held)).all() for each in copies)
    if edited:
        _warn(edited, others[0], _LOST.format(method))


def _warn(count: int, method: str, outcome: str) -> None:
    what = "1 parameter was" if count == 1 else f"{count} parameters were"
    warnings.warn(f"{what} written after {method}(). {outcome}", stacklevel=2)
