"""What the back ends made of torch operations share: chunks, and moving values in and out of slots."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.base import STREAM, Backend, Batch
from optdsl.runtime.model.rounding import Noise
from optdsl.runtime.model.slots import Slot

# A CPU gains from a chunk that stays in its cache, and a GPU from few launches.
CPU_CHUNK_ELEMENTS = 1 << 18
GPU_CHUNK_ELEMENTS = 1 << 25


class TorchBackend(Backend):
    @cached_property
    def is_direct(self) -> bool:
        """Whether generated code can take every array just as it is stored, which saves a pass over small tensors."""
        slots = self.work.slots
        arrays = (slot for slot in slots.all if slot.level != "tensor")
        as_stored = all(slot.format.tensor_dtype == slots.work and slot.squeezed_axis is None for slot in arrays)
        return as_stored and all(view.shape for view in self.work.views)

    @cached_property
    def written(self) -> set[str]:
        """The slots that the part may change."""
        slots = self.work.slots
        return {slot.name for slot in slots.all if (slot in slots.matrices) != self.work.part.is_last}

    def counted(self, batch: Batch) -> list[Tensor]:
        """Each parameter's step, with this one included."""
        if not self.work.part.is_last:
            return list(torch._foreach_add(batch.tensors["step"], 1.0))
        torch._foreach_add_(batch.tensors["step"], 1.0)
        return batch.tensors["step"]

    def chunks(self, batch: Batch, keys: Iterable[Any]) -> Iterator[tuple[Any, list[int]]]:
        """The places in the batch that share a key, a few at a time so that temporaries stay bounded."""
        limit = CPU_CHUNK_ELEMENTS if self.work.device.type == "cpu" else GPU_CHUNK_ELEMENTS
        filling: dict[Any, list[int]] = {}
        totals: dict[Any, int] = {}
        for place, (key, size) in enumerate(zip(keys, map(self._sizes.__getitem__, batch.lanes.tolist()), strict=True)):
            if key in filling and totals[key] + size > limit:
                yield key, filling.pop(key)
                totals[key] = 0
            filling.setdefault(key, []).append(place)
            totals[key] = totals.get(key, 0) + size
        yield from filling.items()

    @cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(view.shape) for view in self.work.views]

    def noise(self, batch: Batch, place: int, step: float | Tensor, index: Tensor | None = None) -> Noise | None:
        if not self.work.stochastic:
            return None
        index = self.work.views[batch.lanes[place]].indices(self.work.device) if index is None else index
        return Noise(int(batch.words[place, STREAM]), step, index)

    def store_chunk(self, batch: Batch, chunk: list[int], step: Any, results: Iterable[tuple[Slot, Any]]) -> None:
        """A scalar, such as `step`, is one value for the whole chunk or a vector."""
        arrays = []
        for slot, values in results:
            if slot.name not in batch.tensors or slot.name not in self.written:
                continue
            stored = [batch.tensors[slot.name][place] for place in chunk]
            if slot.level != "tensor":
                arrays.append((slot, stored, values))
                continue
            if not isinstance(values, Tensor):
                values = torch.full((), values, dtype=torch.float64, device=stored[0].device)
            torch._foreach_copy_(stored, values.unbind() if values.ndim else [values] * len(chunk))
        rounds = self.work.stochastic and any(slot.level == "element" for slot, _, _ in arrays)
        for at, place in enumerate(chunk if arrays else ()):
            noise = self.noise(batch, place, step[at] if isinstance(step, Tensor) else step) if rounds else None
            for slot, stored, values in arrays:
                if values[at] is not stored[at]:
                    slot.format.store(slot.as_argument(stored[at]), values[at], noise, slot.number)
