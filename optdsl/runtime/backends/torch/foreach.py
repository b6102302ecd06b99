"""The foreach back end: `torch._foreach_*` on a chunk of parameters at a time."""

from typing import Any

import torch

from optdsl.runtime.backends.base import Batch, Run
from optdsl.runtime.backends.torch.common import TorchBackend
from optdsl.runtime.model.rule import GroupValues


class ForeachBackend(TorchBackend):
    name = "foreach"

    def bind(self, batch: Batch) -> Run:
        work = self.work
        if work.pauses:
            return self.in_rounds(batch, [chunk for _, chunk in self.chunks(batch, batch.rows.tolist())])
        suffix = "_capturable" if work.capturable else ""
        self._update = getattr(work.rule.module("foreach"), f"update_{work.part.name}{suffix}")
        return self._run(batch)

    def _run(self, batch: Batch) -> Run:
        work, rows = self.work, batch.rows.tolist()
        scalars = {"step": self.counted(batch)} | {
            slot.name: batch.tensors[slot.name]
            for slot in work.slots.states
            if slot.level == "tensor" and slot.name in batch.tensors and (slot.state.is_read or not work.part.advances)
        }
        if work.capturable:
            for row, chunk in self.chunks(batch, rows):
                stacked = {name: torch.stack([each[place] for place in chunk]) for name, each in scalars.items()}
                with self.unless_skipped(batch, chunk):
                    self._update_chunk(batch, chunk, batch.scalars.values[row], stacked)
        else:
            # Parameters that agree in their group, step and scalar state share all that is computed from those.
            keys = zip(rows, *(torch.stack(each).tolist() for each in scalars.values()), strict=True)
            for (row, *key), chunk in self.chunks(batch, keys):
                self._update_chunk(batch, chunk, batch.scalars.values[row], dict(zip(scalars, key, strict=True)))
        yield []

    def _update_chunk(self, batch: Batch, chunk: list[int], values: GroupValues, scalars: dict[str, Any]) -> None:
        slots, arguments, in_place = self.work.slots, list[Any](), {}
        for slot in slots.all:
            if slot.level == "tensor":
                arguments.append(scalars.get(slot.name))
                continue
            arguments.append(self.load(batch, slot, chunk, scalars["step"]))
            if self.is_in_place(slot):
                in_place[slot.name] = arguments[-1]
        results = zip((slots.param, *slots.all[3:]), self._update(values, *arguments), strict=True)
        moved = [(slot, result) for slot, result in results if result is not in_place.get(slot.name)]
        self.store_chunk(batch, chunk, scalars["step"], moved)
