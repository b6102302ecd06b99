"""Notices that the user has written the weights between two methods, the second of which would overwrite them."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, methodcaller

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import memory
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

    @contextmanager
    def respected(self, method: str, inputs: Inputs) -> Iterator[None]:
        """Around a method that puts the training weights back. Weights that have been loaded since stay instead.

        Where only one of the two signs shows, the model may just have been cast, or have constrained its own weights.
        The training weights then return, and the user is told.
        """
        written, changed = self._written(inputs), self._changed(inputs)
        loaded = {at: dtensors.local(self._params[at]).detach().clone() for at in written & changed}
        yield
        with torch.no_grad():
            for at, value in loaded.items():
                dtensors.local(self._params[at]).copy_(value)
                if (remainder := inputs.store.visible[self._params[at]].get(REMAINDER)) is not None:
                    dtensors.local(remainder).zero_()
        if loaded:
            self._warn(
                len(loaded), f"{method}() keeps the new values, and drops the training weights that they replace"
            )
        if dropped := (changed | (written - self._checksums.keys())) - loaded.keys():
            self._warn(
                len(dropped), f"{method}() has overwritten them: to keep such a change, make it after {method}()"
            )

    def _written(self, inputs: Inputs) -> set[int]:
        if (versions := _versions(self._params)) == self._versions:
            return set()
        return {
            at for at, version in enumerate(versions) if version != self._versions[at] and self._is_live(at, inputs)
        }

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

    def _warn(self, count: int, outcome: str) -> None:
        what = "1 parameter was" if count == 1 else f"{count} parameters were"
        warnings.warn(f"{what} written after {self._method}(). {outcome}", stacklevel=2)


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
