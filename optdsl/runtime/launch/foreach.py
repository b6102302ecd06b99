"""Runs the foreach back end, a chunk of parameters at a time so that its temporaries stay bounded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.storage import Storage
from optdsl.runtime.launch.work import Batch, Launcher, Work
from optdsl.runtime.rounding import Noise

# A CPU gains from a chunk that stays in its cache, and a GPU from few launches.
CPU_CHUNK_ELEMENTS = 1 << 18
GPU_CHUNK_ELEMENTS = 1 << 25


class ForeachLauncher(Launcher):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._storage = Storage(work)
        suffix = "_capturable" if work.capturable else ""
        self._update = getattr(work.rule.module("foreach"), f"update_{work.variant.name}{suffix}")

    def run(self, batch: Batch) -> None:
        torch._foreach_add_(batch.steps, 1.0)
        # The step comes first, in place of a position.
        scalars = {-1: batch.steps} | {
            at: slot
            for at in self._storage.scalars
            if (slot := batch.slots[at]) is not None and self.work.variant.states[at - 2].is_read
        }
        if self.work.capturable:
            for chunk in chunks(self.work, range(len(batch.steps))):
                stacked = {at: torch.stack([slot[each] for each in chunk]) for at, slot in scalars.items()}
                self._update_chunk(batch, chunk, stacked)
            return
        # Parameters that agree in their step and scalar state share all that is computed from those.
        alike: dict[tuple[float, ...], list[int]] = defaultdict(list)
        for each, key in enumerate(zip(*(torch.stack(slot).tolist() for slot in scalars.values()), strict=True)):
            alike[key].append(each)
        for key, members in alike.items():
            for chunk in chunks(self.work, members):
                self._update_chunk(batch, chunk, dict(zip(scalars, key, strict=True)))

    def _update_chunk(self, batch: Batch, chunk: list[int], scalars: dict[int, Any]) -> None:
        storage, step = self._storage, scalars[-1]
        views = {
            at: [slot[each] if storage.is_direct else storage.view(at, slot[each]) for each in chunk]
            for at, slot in enumerate(batch.slots)
            if slot is not None and at not in storage.scalars
        }
        loaded = views if storage.is_direct else {at: list(map(storage.load, each)) for at, each in views.items()}
        arguments = [loaded[at] if at in views else scalars.get(at) for at in range(len(batch.slots))]
        param, *states = self._update(batch.values, step, *arguments)
        results = {0: param, **dict(enumerate(states, 2))}
        arrays = [at for at in results if at in views and results[at] is not views[at]]
        for place, each in enumerate(chunk if arrays else ()):
            count = step[place] if self.work.stochastic and self.work.capturable else step
            noise = Noise(self.work.streams[each], count, self.work.indices(each)) if self.work.stochastic else None
            for at in arrays:
                storage.store(at, views[at][place], results[at][place], noise)
        for at in storage.scalars:
            if (slot := batch.slots[at]) is not None:
                store_scalars([slot[each] for each in chunk], results[at])


def chunks(work: Work, members: Iterable[int]) -> Iterator[list[int]]:
    limit = CPU_CHUNK_ELEMENTS if work.device.type == "cpu" else GPU_CHUNK_ELEMENTS
    chunk: list[int] = []
    total, sizes = 0, work.sizes
    for each in members:
        if chunk and total + sizes[each] > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(each)
        total += sizes[each]
    yield chunk


def store_scalars(states: list[Tensor], value: Any) -> None:
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=torch.float64, device=states[0].device)
    torch._foreach_copy_(states, value.unbind() if value.ndim else [value] * len(states))
