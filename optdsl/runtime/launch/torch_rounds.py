"""Runs torch operations on shards, a round at a time. Between rounds, only rows, columns and scalars are held."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.foreach import chunks, store_scalars
from optdsl.runtime.launch.storage import Storage
from optdsl.runtime.launch.work import Batch, Launcher, Partials, Work
from optdsl.runtime.rounding import Noise

# The new value of each slot that a round stores, by name.
Stores = dict[str, Any]


class Shards:
    """A chunk's tensors in one step, as generated code sees them."""

    def __init__(self, work: Work, storage: Storage, batch: Batch, members: list[int]) -> None:
        self._work, self._storage, self._members = work, storage, members
        names = ["param", "grad", *(state.name for state in work.variant.states)]
        self._positions = {name: at for at, name in enumerate(names)}
        self._slots = [slot and [slot[each] for each in members] for slot in batch.slots]
        self.steps = torch.stack([batch.steps[each] for each in members])
        # What earlier rounds have left for later ones.
        self.kept: dict[str, Any] = {}
        # Without memory of their own: the shapes of the whole tensors, and of the shards, in the working dtype.
        one = torch.empty((), dtype=work.precision.work, device=work.device)
        self.wholes = [one.expand(work.whole(each)) for each in members]
        self.like = [one.expand(work.shapes[each]) for each in members]

    def load(self, name: str) -> Any:
        """A slot in the working dtype, or None for a state that is not in use."""
        at = self._positions[name]
        if (slot := self._slots[at]) is None:
            return None
        if at in self._storage.scalars:
            return torch.stack(slot)
        return [self._storage.load(self._storage.view(at, tensor)) for tensor in slot]

    def totals(self, reduction: str) -> Iterator[tuple[int, Tensor]]:
        """Each member's. Those that are scalars lie in one vector, and these are views of it."""
        return zip(self._members, self.kept[reduction], strict=True)

    def store(self, stores: Stores) -> None:
        arrays = []
        for name, values in stores.items():
            at = self._positions[name]
            if (slot := self._slots[at]) is not None and at in self._storage.scalars:
                store_scalars(slot, values)
            elif slot is not None:
                arrays.append((at, slot, values))
        work = self._work
        rounds = work.stochastic and any(at in work.rounding_slots for at, _, _ in arrays)
        for place, member in enumerate(self._members):
            noise = Noise(work.streams[member], self.steps[place], work.indices(member)) if rounds else None
            for at, slot, values in arrays:
                self._storage.store(at, self._storage.view(at, slot[place]), values[place], noise)


class TorchRoundsLauncher(Launcher):
    """It serves both torch back ends: the single-tensor one has chunks of one tensor."""

    def __init__(self, work: Work, one_by_one: bool) -> None:
        super().__init__(work)
        self._storage = Storage(work)
        members = range(len(work.shapes))
        self._chunks = [[each] for each in members] if one_by_one else list(chunks(work, members))
        module, variant = work.rule.module("sharded"), work.variant
        self._functions = [getattr(module, f"{variant.name}_round_{at}") for at in range(len(variant.rounds))]

    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        torch._foreach_add_(batch.steps, 1.0)
        each_chunk = [Shards(self.work, self._storage, batch, members) for members in self._chunks]
        for function, each in zip(self._functions, self.work.variant.rounds, strict=True):
            for shards in each_chunk:
                shards.store(function(batch.values, shards.steps, shards))
            yield {
                reduction.name: {
                    member: total for shards in each_chunk for member, total in shards.totals(reduction.name)
                }
                for reduction in each.reductions
                if self.work.holds(reduction.guard)
            }
