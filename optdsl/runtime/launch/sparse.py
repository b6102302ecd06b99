"""Runs the single-tensor back end on sparse gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.single import SingleLauncher
from optdsl.runtime.launch.work import Batch
from optdsl.runtime.state import fill


class SparseLauncher(SingleLauncher):
    """Gathers the rows that a gradient names, if the rule leaves the rest alone, and otherwise fills it in."""

    def run(self, batch: Batch) -> None:
        states = enumerate(self.work.variant.states, 2)
        full_size = {at: state for at, state in states if state.level == "element" and batch.slots[at]}
        late = {at: state for at, state in full_size.items() if state.starts_late}
        # A rule that reads the parameter's size would read that of the gathered rows.
        is_blind = self.work.variant.is_elementwise
        gathers = is_blind and batch.only_named_rows and all(state.first for state in late.values())
        for at, step in enumerate(batch.steps):
            tensors: list[Any] = [slot and slot[at] for slot in batch.slots]
            grad = tensors[1].to_sparse().coalesce()
            if not gathers or not grad.sparse_dim():
                tensors[1] = grad.to_dense()
                self.update_one(batch.values, step, tensors, self.work.streams[at])
                continue
            for position, state in late.items():
                if self._is_new(state.name, step, tensors):
                    fill(tensors[position], float(getattr(batch.values, str(state.first))))
            rows = tuple(grad.indices())
            gathered = [each[rows] if slot in (0, *full_size) else each for slot, each in enumerate(tensors)]
            gathered[1] = grad.values()
            index = _element_indices(grad) if self.work.stochastic else None
            self.update_one(batch.values, step, gathered, self.work.streams[at], index)
            for position in (0, *full_size):
                tensors[position].index_put_(rows, gathered[position])

    def _is_new(self, name: str, step: Tensor, tensors: list[Any]) -> bool:
        markers = [at for at, state in enumerate(self.work.variant.states, 2) if state.marks == name]
        return bool(tensors[markers[0]] if markers else step == 0)


def _element_indices(grad: Tensor) -> Tensor:
    """The row-major index in the whole tensor of each value of a coalesced gradient."""
    starts = sum(index * math.prod(grad.shape[axis + 1 :]) for axis, index in enumerate(grad.indices()))
    within = torch.arange(math.prod(grad.shape[grad.sparse_dim() :]), device=grad.device)
    return torch.as_tensor(starts, device=grad.device)[:, None] + within
