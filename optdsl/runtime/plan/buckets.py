"""A bucket: parameters that one back end updates together, and the check that their tensors haven't changed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from itertools import repeat
from operator import iadd, itemgetter, setitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import FIRST_ADDRESS, NUMBERS, STREAM, Batch, Ints
from optdsl.runtime.interrupts import for_each
from optdsl.runtime.model import sparse
from optdsl.runtime.model.options import is_capturing
from optdsl.runtime.model.rounding import mix
from optdsl.runtime.placements import local_tensors
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey
from optdsl.runtime.plan.members import Member
from optdsl.runtime.plan.scalars import ScalarTable

_BEYOND_ANY_OFFSET = 1 << 42  # A lower address may be only an offset into a storage that has been freed.

Picker = Callable[[list[Any]], list[Any]]
# A measure's terms by name, in the forms that its back end uses: vectors, a tensor for each parameter, and addresses.
_Terms = tuple[dict[str, Tensor], dict[str, list[Tensor]], dict[str, int]]
_NO_TERMS: _Terms = {}, {}, {}
_States = dict[str, list[Any]]  # For each name, a state for each member.


class Reading(NamedTuple):
    """Some members' tensors as they are now, with a row for each slot in use."""

    tensors: dict[str, list[Tensor]]
    table: Ints  # A row of all their addresses, and a row of their fingerprints.
    placings: list[list[Any]]  # How the tensors are placed, for each slot whose placement wraps them.

    def fingerprints(self) -> Ints:
        """The fingerprints by slot. A parameter's includes its address, as one that moves may overlap another."""
        addresses, fingerprints = self.table.reshape(2, len(self.tensors), -1).copy()
        fingerprints[1] ^= addresses[1]
        return fingerprints


def read(
    key: BucketKey, pick: Picker, inputs: Inputs, reader: fingerprint.Reader, spare: _States | None = None
) -> Reading | None:
    """Reads the picked members' tensors, or gives None if a state has gone or has another format or placement."""
    visible, placings = pick(inputs.visible), []
    tensors = {"step": visible, "param": pick(inputs.params), "grad": pick(inputs.grads)}
    if key.is_sparse:  # A sparse gradient has no fingerprint, so its parameter stands in for it.
        placings.append(list(map(sparse.outline, tensors["grad"])))
        tensors["grad"] = tensors["param"]
    renewed = _renewed(key, pick, inputs, {} if spare is None else spare) if key.mode_states else {}
    try:
        for name, get, is_hidden in key.stored:
            tensors[name] = renewed.get(name) or list(map(get, pick(inputs.hidden) if is_hidden else visible))
        for slot, placement in key.wrapped:
            if (facts := slot.open(placement, tensors)) is None:
                return None
            placings += facts
        for slot in key.owned:
            tensors[slot.name] = list(map(itemgetter(slot.name), visible))
            if slot.extra:
                if (opened := slot.format.open(tensors[slot.name])) is None:
                    return None
                tensors[slot.name], tensors[slot.extra.name] = opened
    except KeyError:
        return None
    # A hidden state outlives the one that it tracks, and means nothing while that is gone.
    for slot in key.states if renewed else ():
        if slot.state.tracks in renewed:
            slot.format.fill(tensors[slot.name], 1.0)
    flat: list[Tensor] = reduce(iadd, tensors.values(), [])
    table = reader(flat)
    # A fingerprint doesn't show that a view is lazily negated or conjugated.
    if key.is_addressed and any(map(Tensor.is_neg, tensors["grad"])):
        table[1].reshape(len(tensors), -1)[2] ^= list(map(Tensor.is_neg, tensors["grad"]))
    if key.is_addressed and key.slots.param.format.is_complex and table[1].all():
        table[1] ^= 2 * np.array(list(map(Tensor.is_conj, flat)))
    return Reading(tensors, table, placings)


def _renewed(key: BucketKey, pick: Picker, inputs: Inputs, spare: _States) -> _States:
    """Allocates the states that come and go with a mode, if no member has them, so that the bucket can stay.

    Pinning is slow. So a method that reads gradients, and is thus called in every step, keeps offloaded ones `spare`.
    """
    states = pick(inputs.visible)
    if is_capturing() or not all(map(key.mode_states.keys().isdisjoint, states)):
        return {}
    new, inputs.creates_state = {}, True
    for name, slot in key.mode_states.items():
        if name in spare:
            slot.format.fill(local_tensors(spare[name]), slot.state.fill)
        new[name] = spare.get(name) or slot.allocate(key.placements, pick(inputs.params), slot.state.fill)
        spare |= {name: new[name]} if key.rule.reads_grad and key.arrays.offloads(slot.state) else {}
        inputs.additions = [*inputs.additions, for_each(setitem, states, repeat(name), new[name])]
    return new


class Lanes(NamedTuple):
    """The members of a bucket that a call has selected. A lane is a member's index in its bucket."""

    lanes: Ints
    positions: Ints
    pick: Picker  # Takes their items from a list that has one for each parameter.
    rows: Ints  # Their rows in the table of scalars.
    distinct_rows: set[int]
    placings: list[list[Any]]
    spare: _States  # What `_renewed` keeps for these members.


class Bucket:
    """Checks and gathers members that run the same code. It holds no tensor, so state that is dropped is freed."""

    def __init__(self, key: BucketKey, members: Sequence[Member]) -> None:
        self.key = key
        self._positions = np.array([each.position for each in members])
        rows = {number: row for row, number in enumerate(sorted({each.group for each in members}))}
        self.groups: Ints = np.array(list(rows))  # The number of the group in each row of the scalars.
        self._rows, self._table = np.array([rows[each.group] for each in members]), ScalarTable(key, list(rows))
        columns = [*key.slots.all, *(slot.extra for slot in key.slots.all[1:] if key.slots.extras)]
        self._columns = {slot.name: column for column, slot in enumerate(columns, FIRST_ADDRESS) if slot}
        self._words = np.zeros((len(members), FIRST_ADDRESS + len(columns)), np.int64)
        self._words[:, NUMBERS] = self._rows * key.variant.number_count
        self._words[:, STREAM] = [each.stream for each in members]
        self._host_terms: dict[int, _Terms] = {}
        self.take(members)

    def take(self, members: Sequence[Member]) -> None:
        """Makes these its members, and expects their fingerprints from now on. They may differ in nothing else."""
        self.members, self._fingerprints = members, np.array([each.fingerprints for each in members]).T.copy()
        self._placings = list(map(list, zip(*(each.placings for each in members), strict=True)))
        # The last call's lanes, fingerprints, addresses and words. Most calls have the same ones.
        self._last: tuple[Lanes | None, object, object, Any] = None, None, None, None

    @cached_property
    def _reader(self) -> fingerprint.Reader:
        return fingerprint.reader(self.key.is_addressed)

    @cached_property
    def _columns_in_use(self) -> Ints:
        """For each slot that `read` finds and a back end takes, the column of its address among the words."""
        extras = (slot.extra for slot in self.key.states if slot.extra)
        names = ("step", "param", "grad", *(slot.name for slot in (*self.key.kept, *extras)))
        return np.array(list(map(self._columns.__getitem__, names)))

    def select(self, present: Any) -> Lanes | None:
        """The members whose positions are `present`, if any are."""
        if not len(lanes := present[self._positions].nonzero()[0]):
            return None
        positions, rows = self._positions[lanes], self._rows[lanes]
        placings = [picker(lanes.tolist())(each) for each in self._placings]
        return Lanes(lanes, positions, picker(positions.tolist()), rows, set(rows.tolist()), placings, {})

    def gather(self, inputs: Inputs, chosen: Lanes) -> Batch | list[int]:
        """The batch of the chosen members, or else the positions of those that must be assigned anew."""
        key = self.key
        is_current = self._table.refresh(inputs, chosen.distinct_rows)
        found = read(key, chosen.pick, inputs, self._reader, chosen.spare) if is_current else None
        if found is None or found.placings != chosen.placings:
            return list(chosen.positions.tolist())
        terms, term_tensors, term_addresses = self._terms(len(chosen.lanes)) if key.terms else _NO_TERMS
        # A parameter's address counts with the fingerprints. Those of the other slots may change freely.
        table, row = found.table.tobytes(), 8 * len(chosen.lanes)
        last_chosen, last_facts, last_addresses, words = self._last
        if (facts := table[row : 2 * row] + table[len(table) // 2 :]) != last_facts or chosen is not last_chosen:
            fingerprints, planned = found.fingerprints(), self._fingerprints.take(chosen.lanes, axis=1)
            if fingerprints.tobytes() != planned.tobytes():
                return list(chosen.positions[(fingerprints != planned).any(axis=0)].tolist())
        if (table, term_addresses) != last_addresses or chosen is not last_chosen:
            words = self._words_of(chosen.lanes, found, term_addresses)
            self._last = chosen, facts, (table, term_addresses), words
        if calls_key := key.rule.calls_key:  # Each call of a method draws from another stream.
            calls = np.array([mix(int(inputs.groups[number][calls_key])) for number in self.groups])
            (words := words.copy())[:, STREAM] ^= calls[chosen.rows]
        skip = inputs.skip if key.skips_on_device else None  # Otherwise the host reads it before the step runs.
        tensors = found.tensors | term_tensors
        if key.is_sparse:
            tensors["grad"] = [sparse.checked(inputs.grads[at], partial(inputs.label, at)) for at in chosen.positions]
        return Batch(chosen.lanes, chosen.positions, chosen.rows, words, tensors, self._table.scalars, skip, terms)

    def moved_to(self, copies: list[Tensor], batch: Batch) -> Batch:
        """The batch with copies in place of its parameters. `copies` has one for each position."""
        held = list(map(self.key.arrays.weights.local, map(copies.__getitem__, batch.positions.tolist())))
        words = batch.words.copy()
        if self.key.backend.is_kernel:
            if list(map(_layout, held)) != list(map(_layout, batch.tensors["param"])):
                raise RuntimeError("a parameter changed its shape, dtype or layout while it was being copied")
            words[:, self._columns["param"]] = list(map(Tensor.data_ptr, held))
        return batch._replace(words=words, tensors=batch.tensors | {"param": held})

    def _words_of(self, lanes: Ints, found: Reading, term_addresses: dict[str, int]) -> Ints:
        addresses, words = found.table[0].reshape(-1, len(lanes)), self._words.take(lanes, axis=0)
        if self.key.is_addressed and addresses.item(addresses.argmin()) < _BEYOND_ANY_OFFSET:
            _refuse_freed(found.tensors, addresses)
        words.T[self._columns_in_use] = addresses[: len(self._columns_in_use)]
        for name, start in term_addresses.items():
            words[:, self._columns[name]] = np.arange(start, start + 8 * len(lanes), 8)
        return words

    def _terms(self, count: int) -> _Terms:
        """The memory for a measure's terms. An empty tensor's term stays at the reduction's identity."""
        if found := self._host_terms.get(count):
            return found
        key = self.key
        full = partial(torch.full, dtype=torch.float64, device=key.device if key.scalars_on_device else "cpu")
        if key.settings.differentiable:  # Autograd needs tensors that are no views.
            return {}, {slot.name: [full((), slot.state.fill) for _ in range(count)] for slot in key.terms}, {}
        vectors = {slot.name: full((count,), slot.state.fill) for slot in key.terms}
        if not key.backend.is_kernel:
            return vectors, {name: list(vector.unbind()) for name, vector in vectors.items()}, {}
        found = vectors, {}, {name: vector.data_ptr() for name, vector in vectors.items()}
        # A kernel on the host writes every term before it returns, so the next call can use the same memory.
        self._host_terms = {} if key.scalars_on_device else {count: found}
        return found


def _layout(tensor: Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride() if tensor.numel() else None


def _refuse_freed(tensors: dict[str, list[Tensor]], addresses: Ints) -> None:
    """Refuses a view of a storage that has been freed. That storage is at address 0, so the view is at its offset."""
    if addresses.all() and not any(map(Tensor.storage_offset, reduce(iadd, tensors.values(), []))):
        return
    for (name, row), found in zip(tensors.items(), addresses, strict=True):
        offsets = np.array(list(map(Tensor.storage_offset, row))) * row[0].element_size()
        # An empty shard has no memory, and needs none.
        for place in np.flatnonzero((found <= offsets) & np.array(list(map(Tensor.numel, row)), bool)):
            what, shape = {"param": "data", "grad": "gradient"}.get(name, name), tuple(tensors["param"][place].shape)
            raise RuntimeError(f"the {what} of a parameter of shape {shape} has no memory: its storage has been freed")


def picker(places: list[int]) -> Picker:
    """The function that takes the items at these places, which rise, from a list."""
    if places[-1] - places[0] == len(places) - 1:
        return itemgetter(slice(places[0], places[-1] + 1))
    pick = itemgetter(*places)
    return lambda items: list(pick(items))
