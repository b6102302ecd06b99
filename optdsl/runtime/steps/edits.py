"""Notices that the user has written the weights between two methods, the second of which would overwrite them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, methodcaller, sub

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import memory
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.slots import REMAINDER
from optdsl.runtime.plan.inputs import Inputs

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 22  # A sum of integers makes a copy in int64.


class Edits:
    """The weights as a method such as `eval()` has left them, known by their version counters and their checksums.

    A counter misses a write to `.data`, and counts one that changes nothing. A checksum takes a pass over the weights,
    which is too much for a method that is called in every step.
    """

    def __init__(self, method: str, inputs: Inputs, is_in_every_step: bool) -> None:
        self._method, self._params, self._versions = method, inputs.params, _versions(inputs.params)
        # Loading a checkpoint replaces these, and the weights that are loaded with it are no edit.
        self._counts = list(map(methodcaller("get", "step"), inputs.visible))
        stepped = () if is_in_every_step else (at for at, count in enumerate(self._counts) if count is not None)
        self._checksums = {at: each for at in stepped if (each := _checksum(self._params[at])) is not None}

    def is_of(self, inputs: Inputs) -> bool:
        """False once a checkpoint has been loaded."""
        return any(self._is_live(at, inputs) for at in range(len(self._params)))

    def are_certainly_none(self, inputs: Inputs) -> bool:
        """Whether both the counters and the checksums show that the weights are as the method left them."""
        return bool(self._checksums) and self.is_of(inputs) and not (self._writes(inputs) or self._changed(inputs))

    @contextmanager
    def respected(self, method: str, inputs: Inputs) -> Iterator[None]:
        """Around a method that puts the training weights back. Weights that have been loaded since stay instead.

        A load writes every parameter, and once. Any other edit may be a cast, or a model that constrains its own
        weights in each forward pass, so the training weights return, and the user is told.
        """
        writes, changed = self._writes(inputs), self._changed(inputs)
        is_load = 1 in writes.values() and len(writes) == sum(count is not None for count in self._counts)
        loaded = {at: dtensors.local(self._params[at]).detach().clone() for at in writes if is_load and changed}
        yield
        with torch.no_grad():
            for at, value in loaded.items():
                dtensors.local(self._params[at]).copy_(value)
                if (remainder := inputs.store.visible[self._params[at]].get(REMAINDER)) is not None:
                    dtensors.local(remainder).zero_()
        if loaded:
            outcome = f"{method}() keeps the new values, and drops the training weights that they replace"
            _warn(len(loaded), self._method, outcome)
        elif dropped := writes if is_load else changed:
            _warn(len(dropped), self._method, _overwritten_by(method))

    def _writes(self, inputs: Inputs) -> dict[int, int]:
        """How often each parameter has been written, for those that have."""
        if (versions := _versions(self._params)) == self._versions:
            return {}
        counts = enumerate(map(sub, versions, self._versions))
        return {at: count for at, count in counts if count and self._is_live(at, inputs)}

    def _changed(self, inputs: Inputs) -> set[int]:
        pairs = ((at, _checksum(self._params[at])) for at in self._checksums if self._is_live(at, inputs))
        differs = {at: new != self._checksums[at].to(new.device) for at, new in pairs if new is not None}
        if not differs:
            return set()
        device = next(iter(differs.values())).device
        found = torch.stack([each.to(device) for each in differs.values()]).tolist()
        return {at for at, is_changed in zip(differs, found, strict=True) if is_changed}

    def _is_live(self, at: int, inputs: Inputs) -> bool:
        count = self._counts[at]
        return count is not None and inputs.store.visible.get(self._params[at], {}).get("step") is count


def warn_if_edited(rule: Rule, method: str, inputs: Inputs) -> None:
    """For an optimizer that was loaded with its weights set aside, and so has not seen what the model held then.

    Where a method copies a state into the model, the weights should still equal that state, or the training weights.
    """
    siblings = (name for layer in rule.layers if method in layer.methods for name in layer.methods)
    sources = {name: {x for each in rule.methods[name].variants for x in each.copies} for name in siblings}
    if not (others := [name for name, copied in sources.items() if copied - sources[method]]):
        return
    edited = 0
    for param, state in zip(inputs.params, inputs.visible, strict=True):
        copies = [dtensors.local(state[name]) for name in sources[others[0]] | sources[method] if name in state]
        if copies and memory.has_values(held := dtensors.local(param).detach()):
            last_place = torch.finfo(held.dtype).eps
            edited += not any(
                torch.isclose(each.to(held), held, last_place, 0, equal_nan=True).all() for each in copies
            )
    if edited:
        _warn(edited, others[0], _overwritten_by(method))


def _overwritten_by(method: str) -> str:
    return f"{method}() puts the training weights over them: to keep such a change, make it after {method}()"


def _warn(count: int, method: str, outcome: str) -> None:
    what = "1 parameter was" if count == 1 else f"{count} parameters were"
    warnings.warn(f"{what} written after {method}(). {outcome}", stacklevel=2)


def _versions(params: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), params))
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return [0 if each.is_inference() else each._version for each in params]


def _checksum(param: Tensor) -> Tensor | None:
    """The sum of its elements' bits, which is the same on any device and in any order."""
    if not memory.has_address(held := dtensors.local(param)) or not memory.has_values(held):
        return None
    held = held.detach().resolve_neg()
    reals = torch.view_as_real(held) if held.is_complex() else held
    first, *others = (each.sum() for each in reals.reshape(-1).view(_INTEGERS[reals.element_size()]).split(_CHUNK))
    total: Tensor = sum(others, first)
    return total
