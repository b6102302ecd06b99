"""Runs torch operations on shards, a round at a time. Between rounds, only rows, columns and scalars are held."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch, Partials, Run
from optdsl.runtime.backends.torch.common import TorchBackend

# The new value of each slot that a round stores, by name.
Stores = dict[str, Any]


class Shards:
    """A chunk's tensors in one step, as generated code sees them."""

    def __init__(self, backend: TorchBackend, batch: Batch, chunk: list[int], step: Tensor) -> None:
        self._backend, self._batch, self._chunk, self.step = backend, batch, chunk, step
        work = backend.work
        self.slots = {slot.name: slot for slot in work.slots.all}
        # What earlier rounds have left for later ones.
        self.kept: dict[str, Any] = {}
        # Without memory of their own: the shapes of the whole tensors, and of the shards, in the working dtype.
        one = torch.empty((), dtype=work.slots.work, device=work.device)
        views = [work.views[lane] for lane in batch.lanes[chunk].tolist()]
        self.wholes, self.like = [one.expand(view.whole) for view in views], [one.expand(view.shape) for view in views]

    def load(self, name: str) -> Any:
        """A slot in the working dtype, or None for a state that is not in use."""
        if self.slots[name].state.source:
            return self._backend.indexed_chunk(self._batch, self.slots[name], self._chunk, self.step, self.like)
        if name not in self._batch.tensors:
            return None
        if self.slots[name].level == "tensor":
            return torch.stack([self._batch.tensors[name][place] for place in self._chunk])
        return self._backend.load(self._batch, self.slots[name], self._chunk)

    def totals(self, name: str) -> Sequence[Tensor]:
        """A flat view of each parameter's totals of one reduction."""
        if not isinstance(self.kept[name], Tensor):
            self.kept[name] = [each.contiguous() for each in self.kept[name]]
        return [each.view(-1) for each in self.kept[name]]


def in_rounds(backend: TorchBackend, batch: Batch, chunks: list[list[int]]) -> Run:
    """Runs a part on chunks of one group each, pausing after each round with the totals that it has left."""
    work, counted = backend.work, backend.counted(batch)
    running = [(chunk, Shards(backend, batch, chunk, torch.stack([counted[at] for at in chunk]))) for chunk in chunks]
    for at, each in enumerate(work.part.rounds):
        function = getattr(work.rule.module("sharded"), f"{work.part.name}_round_{at}")
        for chunk, shards in running:
            with backend.unless_skipped(batch, chunk):
                stores = function(batch.scalars.values[batch.rows[chunk[0]]], shards.step, shards)
                backend.store_chunk(
                    batch, chunk, shards.step, zip(map(shards.slots.__getitem__, stores), stores.values(), strict=True)
                )
        yield [
            Partials(number, np.array(chunk), shards.totals(reduction.name))
            for number, reduction in each.in_use(work.flags)
            for chunk, shards in running
        ]
