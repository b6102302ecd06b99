"""A bucket: parameters that one back end updates together, and the check that they still are as planned."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import iadd, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import FIRST_ADDRESS, NUMBERS, STREAM, Batch, Ints
from optdsl.runtime.model.rounding import mix
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import BucketKey, Member
from optdsl.runtime.plan.scalars import ScalarTable

_BEYOND_ANY_OFFSET = 1 << 42


class Reading(NamedTuple):
    """Some members' tensors as they are now. Each of these has a row for each slot in use."""

    tensors: dict[str, list[Tensor]]
    addresses: Ints
    fingerprints: Ints
    placings: list[list[Any]]  # Only for the slots whose placements open.


def read(key: BucketKey, positions: list[int], inputs: Inputs, reader: fingerprint.Reader) -> Reading | None:
    """None if a state has gone, or is no longer in its format and placement."""
    pick, placings = _picker(positions), []
    visible = pick(inputs.visible)
    tensors = {"step": visible, "param": pick(inputs.params), "grad": pick(inputs.grads)}
    try:
        for slot in (key.slots.step, *key.kept):
            tensors[slot.name] = list(map(itemgetter(slot.name), pick(inputs.hidden) if slot.is_hidden else visible))
    except KeyError:
        return None
    for slot, placement in key.wrapped:
        if (facts := slot.open(placement, tensors)) is None:
            return None
        placings += facts
    try:
        tensors |= {slot.name: list(map(itemgetter(slot.name), visible)) for slot in key.owned}
    except KeyError:
        return None
    flat: list[Tensor] = reduce(iadd, tensors.values(), [])
    addresses, fingerprints = reader(flat).reshape(2, len(tensors), -1)
    # A parameter that has moved may have come to overlap another.
    fingerprints[1] ^= addresses[1]
    if key.is_addressed and any(negated := list(map(Tensor.is_neg, tensors["grad"]))):
        fingerprints[2] ^= negated
    if key.is_addressed and key.slots.param.format.is_complex and fingerprints.all():
        fingerprints ^= 2 * np.reshape(list(map(Tensor.is_conj, flat)), fingerprints.shape)
    return Reading(tensors, addresses, fingerprints, placings)


class Bucket:
    """It holds no tensor of the user's, so state that is moved or dropped between steps is really freed."""

    def __init__(self, key: BucketKey, members: Sequence[Member]) -> None:
        self.key, self.members = key, members
        self.positions = np.array([each.position for each in members])
        groups, self._rows = np.unique([each.group for each in members], return_inverse=True)
        columns = [*key.slots.all, *(slot.extra for slot in key.slots.all[1:] if key.slots.extras)]
        self._words = np.zeros((len(members), FIRST_ADDRESS + len(columns)), np.int64)
        self._words[:, NUMBERS] = self._rows * key.variant.number_count
        self._words[:, STREAM] = [each.stream for each in members]
        self.groups: Ints = groups  # The number of the group in each row of the scalars.
        self._table = ScalarTable(key, groups.tolist())
        self._fingerprints = np.array([each.fingerprints for each in members], np.int64).T.copy()
        self._placings = list(map(list, zip(*(each.placings for each in members), strict=True)))
        in_use = (key.slots.step, key.slots.param, key.slots.grad, *key.kept, *(x.extra for x in key.states if x.extra))
        self._slots_in_use = np.array([FIRST_ADDRESS + columns.index(slot) for slot in in_use])
        self._checked_addresses = b""

    @cached_property
    def _reader(self) -> fingerprint.Reader:
        return fingerprint.reader(self.key.is_addressed)

    def gather(self, inputs: Inputs, lanes: Ints) -> Batch | list[int]:
        """The batch of the members at `lanes`, or else the positions of those that have to be planned again."""
        positions, rows = self.positions[lanes], self._rows[lanes]
        listed: list[int] = positions.tolist()
        with torch.set_grad_enabled(self.key.settings.differentiable):
            found = read(self.key, listed, inputs, self._reader) if self._table.refresh(inputs, rows) else None
        if found is None or found.placings != [_picker(lanes.tolist())(each) for each in self._placings]:
            return listed
        if found.fingerprints.tobytes() != (expected := self._fingerprints.take(lanes, axis=1)).tobytes():
            return list(positions[(found.fingerprints != expected).any(axis=0)].tolist())
        if self.key.is_addressed:
            self._refuse_freed(found)
        words = self._words.take(lanes, axis=0)
        if calls_key := self.key.rule.calls_key:  # Each call of a method draws from another stream.
            words[:, STREAM] ^= np.array([mix(int(inputs.groups[each][calls_key])) for each in self.groups])[rows]
        words.T[self._slots_in_use] = found.addresses[: len(self._slots_in_use)]
        skip = inputs.skip if self.key.skips_on_device else None  # Otherwise the host reads it before the step runs.
        batch = Batch(lanes, positions, rows, words, found.tensors, self._table.scalars, skip, {})
        return self._with_terms(batch) if self.key.terms else batch

    def _with_terms(self, batch: Batch) -> Batch:
        """They last for one step. An empty tensor's stay at the reduction's identity."""
        key, count = self.key, len(batch.lanes)
        device = key.device if key.scalars_on_device else "cpu"
        full = partial(torch.full, dtype=torch.float64, device=device)
        for slot in key.terms:
            if key.settings.differentiable:  # Autograd needs tensors that are no views.
                batch.tensors[slot.name] = [full((), slot.state.fill) for _ in range(count)]
                continue
            row = batch.terms[slot.name] = full((count,), slot.state.fill)
            if key.backend.is_kernel:
                batch.words[:, FIRST_ADDRESS + key.slots.all.index(slot)] = row.data_ptr() + 8 * np.arange(count)
            else:
                batch.tensors[slot.name] = list(row.unbind())
        return batch

    def _refuse_freed(self, found: Reading) -> None:
        """A freed storage is at address 0, so a view of it is at its own offset."""
        if found.addresses.min() >= _BEYOND_ANY_OFFSET or found.addresses.tobytes() == self._checked_addresses:
            return
        for (name, tensors), addresses in zip(found.tensors.items(), found.addresses, strict=True):
            offsets = np.array(list(map(Tensor.storage_offset, tensors))) * tensors[0].element_size()
            # An empty shard has no memory, and needs none.
            for place in np.flatnonzero((addresses <= offsets) & np.array(list(map(Tensor.numel, tensors)), bool)):
                what, shape = {"param": "data", "grad": "gradient"}.get(name, name), found.tensors["param"][place].shape
                raise RuntimeError(
                    f"the {what} of a parameter of shape {tuple(shape)} has no memory: its storage has been freed"
                )
        self._checked_addresses = found.addresses.tobytes()


def _picker(places: list[int]) -> Callable[[list[Any]], list[Any]]:
    """`places` rise."""
    if places[-1] - places[0] == len(places) - 1:
        return itemgetter(slice(places[0], places[-1] + 1))
    return lambda items: list(itemgetter(*places)(items))
