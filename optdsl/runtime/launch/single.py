"""Runs the single-tensor back end: its eager, capturable and general forms."""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.storage import Storage, store_scalar
from optdsl.runtime.launch.work import Batch, Launcher, Work
from optdsl.runtime.rounding import Noise
from optdsl.runtime.rule import GroupValues


class SingleLauncher(Launcher):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._storage = Storage(work)
        # The general form works out of place, and selects on every condition that could be a tensor.
        self._general = work.differentiable or None in work.flags
        self._eager = not (self._general or work.capturable)
        suffix = "_capturable" if work.capturable and not self._general else ""
        module = work.rule.module("general" if self._general else "single")
        self._update = getattr(module, f"update_{work.variant.name}{suffix}")

    def run(self, batch: Batch) -> None:
        if self._eager and self._storage.is_direct and not self._storage.scalars:
            self._run_directly(batch)
            return
        for at, step in enumerate(batch.steps):
            tensors = [slot and slot[at] for slot in batch.slots]
            self.update_one(batch.values, step, tensors, self.work.streams[at], self.work.indices(at))

    def _run_directly(self, batch: Batch) -> None:
        """The usual case, with the least Python for each tensor."""
        for step, *tensors in zip(batch.steps, *(slot or repeat(None) for slot in batch.slots), strict=False):
            count = step.item() + 1
            param, _, *states = tensors
            for stored, value in zip((param, *states), self._update(batch.values, count, *tensors), strict=True):
                if value is not stored and stored is not None:
                    stored.copy_(value)
            step.fill_(count)

    def update_one(
        self, values: GroupValues, step: Tensor, tensors: list[Any], stream: int, index: Tensor | None = None
    ) -> None:
        storage = self._storage
        # Not every operator on a GPU takes scalars that are tensors on the host.
        count = step.item() + 1 if self._eager else step.detach().to(self.work.device) + 1
        views = [
            tensor if tensor is None or at in storage.scalars else storage.view(at, tensor)
            for at, tensor in enumerate(tensors)
        ]
        arguments = [self._argument(at, views) for at in range(len(views))]
        param, *states = self._update(values, count, *arguments)
        noise = Noise(stream, count, index) if self.work.stochastic else None
        storage.store(0, views[0], param, noise)
        for at, value in enumerate(states, 2):
            if views[at] is None or value is views[at]:
                continue
            if at in storage.scalars:
                store_scalar(views[at], value)
            else:
                storage.store(at, views[at], value, noise)
        store_scalar(step, count)

    def _argument(self, at: int, views: list[Any]) -> Any:
        view = views[at]
        if view is None:
            # The general form may compute a side that reads a state which does not exist, and then drop it.
            return torch.zeros_like(views[0], dtype=self.work.precision.work) if self._general else None
        if at in self._storage.scalars:
            return view.item() if self._eager else view.to(self.work.device, copy=True)
        loaded = self._storage.load(view)
        # Autograd keeps the old values, and one result may be another's old value, so the stores must spare them.
        return loaded.clone() if self._general and loaded is view and at != 1 else loaded
