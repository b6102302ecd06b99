"""A bucket of DTensors. Its launcher sees only their local tensors, and where those lie in the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.assignment import Treatment
from optdsl.runtime.buckets import Bucket, Update
from optdsl.runtime.launch.c_rounds import CRoundsLauncher
from optdsl.runtime.launch.routines import variant_of, without_matrices
from optdsl.runtime.launch.torch_rounds import TorchRoundsLauncher
from optdsl.runtime.launch.work import Batch, Launcher, Work
from optdsl.runtime.routing import is_plain
from optdsl.runtime.sharding import dtensors
from optdsl.runtime.sharding.exchange import Rounds, peers_by_reduction, totals_of
from optdsl.runtime.sharding.routines import GatheringLauncher

_PLACING = attrgetter("shape", "placements", "device_mesh")


class ShardedBucket(Bucket):
    def __init__(self, treatment: Treatment, indices: list[int], params: Sequence[Tensor], first_position: int) -> None:
        self._shards = [dtensors.shard_of(params[index], f"parameter {first_position + index}") for index in indices]
        self._positions = [first_position + index for index in indices]
        self._arrays = {0, 1, *(at for at, each in enumerate(treatment.variant.states, 2) if each.level != "tensor")}
        super().__init__(treatment, indices, params, first_position)
        self._peers = peers_by_reduction(treatment.variant, self._shards)
        # An empty shard's address is null, and stays so.
        self._addressed = all(is_plain(dtensors.local(params[index])) for index in indices)

    def _launcher_for(self, work: Work, params: list[Tensor]) -> Launcher:
        shards = tuple(shard.as_pairs() if work.precision.is_complex else shard for shard in self._shards)
        work = replace(work, shapes=tuple(shard.shape for shard in shards), shards=shards)
        backend = self.treatment.route.backend
        if not self.treatment.in_rounds:
            return super()._launcher_for(work, dtensors.locals_of(params))
        if self.treatment.gathers:
            return GatheringLauncher(work)
        if work.variant.cuts:
            work = replace(work, variant=variant_of(work.variant))
        if backend == "c":
            return CRoundsLauncher(work)
        if backend == "triton":
            # Imported here because Triton is slow to import, and absent on macOS and Windows.
            from optdsl.runtime.triton.rounds import TritonRoundsLauncher

            return TritonRoundsLauncher(work)
        return TorchRoundsLauncher(work, one_by_one=backend == "single")

    def _unwrap(self, slots: list[Any]) -> tuple[list[Any], list[Any]]:
        wrapped = {at: slot for at, slot in enumerate(slots) if slot is not None and at in self._arrays}
        placing = [list(map(_PLACING, slot)) for slot in wrapped.values()]
        return [dtensors.locals_of(slot) if at in wrapped else slot for at, slot in enumerate(slots)], placing

    def _update(self, batch: Batch, params: list[Tensor]) -> Update:
        # Autograd may have saved either a DTensor or its local tensor.
        changed = [*params, *(batch.slots[0] or ())]
        if not self.treatment.in_rounds or self.treatment.gathers:
            return super()._update(batch, changed)
        batch = without_matrices(batch, self.treatment.variant)
        # Ranks must make the same collectives whatever their back ends, so all of them read `skip` on the host.
        rounds = self._launcher.bind_rounds(replace(batch, skip=None))

        def update() -> Rounds:
            if batch.skip is not None and batch.skip.item():
                return
            for each, partials in zip(self.treatment.variant.rounds, rounds, strict=True):
                yield totals_of(each, partials, self._positions, self._peers)
            torch.autograd.graph.increment_version(changed)

        return update
