"""The single-tensor back end. It also serves what no other can: autograd, sparse gradients and empty tensors."""

import math
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch, Run
from optdsl.runtime.backends.torch import ops
from optdsl.runtime.backends.torch.common import TorchBackend
from optdsl.runtime.backends.torch.frames import into_frame
from optdsl.runtime.formats import Slot


class SingleBackend(TorchBackend):
    name = "single"

    def bind(self, batch: Batch) -> Run:
        work = self.work
        if work.pauses:
            return self.in_rounds(batch, [[place] for place in range(len(batch.lanes))])
        # The general form works out of place, and selects on every condition that could be a tensor.
        self._general = work.differentiable or None in work.flags.values()
        self._eager = not (self._general or work.capturable)
        suffix = "_capturable" if work.capturable and not self._general else ""
        module = work.rule.module("general" if self._general else "single")
        self._update = getattr(module, f"update_{work.part.name}{suffix}")
        return self._run(batch)

    def _run(self, batch: Batch) -> Run:
        slots = self.work.slots
        columns = [batch.tensors.get(slot.name, repeat(None)) for slot in (*slots.all, *slots.extras)]
        rows = zip(map(batch.scalars.values.__getitem__, batch.rows.tolist()), *columns, strict=False)
        if 0 in self.work.views[0].whole:
            for place, (values, step, _, _, *states) in enumerate(rows if self.work.part.advances else ()):
                with self.unless_skipped(batch, [place]):
                    self._count_only(values, step, states)
        elif batch.tensors["grad"][0].layout != torch.strided:
            for place, (_, *tensors) in enumerate(rows):
                self._update_sparse(batch, place, tensors)
        elif self._eager and self._is_usual:
            for values, step, param, grad, *states in rows:
                count = step.item() + 1
                results = self._update(values, count, param, grad, *states)
                for stored, value in zip((param, *states), results, strict=True):
                    if value is not stored and stored is not None:
                        stored.copy_(value)
                step.fill_(count)
        else:
            for place, (_, *tensors) in enumerate(rows):
                with self.unless_skipped(batch, [place]):
                    self.update_one(batch, place, tensors)
        yield []

    @cached_property
    def _is_usual(self) -> bool:
        """Whether an update needs no conversion, scalar state or scratch, and so can take the shortest loop."""
        slots = self.work.slots
        has_extras = slots.matrices or any(slot.level == "tensor" or slot.state.source for slot in slots.states)
        return self.is_direct and self.work.part.advances and not has_extras

    def update_one(self, batch: Batch, place: int, tensors: list[Any], index: Tensor | None = None) -> None:
        """Updates one parameter, or the elements at `index`. `tensors` has one, or None, for each slot and extra."""
        slots, step = self.work.slots.all, tensors[0]
        # Not every operator on a GPU takes scalars that are tensors on the host.
        count = step.item() + 1 if self._eager else step.detach().to(self.work.device) + 1
        stored = [
            (slot, tensor if tensor is None or slot.level == "tensor" else slot.as_argument(tensor))
            for slot, tensor in zip((*slots, *self.work.slots.extras), tensors, strict=True)
        ]
        extras = {slot.name: stored.pop()[1] for slot in reversed(slots) if slot.extra}
        arguments = [self._argument(slot, each, extras.get(slot.name), like=stored[1][1]) for slot, each in stored[1:]]
        for at, slot in enumerate(slots[1:] if self.work.variant.reads_index else ()):
            if (values := self.indexed(batch, slot, place, count, stored[1][1], index)) is not None:
                arguments[at] = values
        for at, (slot, tensor) in enumerate(stored[1:] if self.work.part.frame else ()):
            if arguments[at] is not None and (slot.level == "element" or tensor is None):
                arguments[at] = into_frame(self.work, batch.lanes[place], arguments[at])
        results = self._update(batch.scalars.values[batch.rows[place]], count, *arguments)
        noise = self.noise(batch, place, count, stored[2][1], index) if self.work.stochastic else None
        for (slot, tensor), value in zip((stored[1], *stored[3:], stored[0]), (*results, count), strict=True):
            if tensor is None or value is tensor or slot.name not in self.written:
                continue
            if isinstance(value, Tensor):
                self.store(batch.lanes[place], slot, tensor, extras.get(slot.name), value, noise)
            else:
                tensor.fill_(value)

    def _argument(self, slot: Slot, tensor: Tensor | None, extra: Tensor | None, like: Tensor) -> Any:
        if tensor is None:
            # The general form may compute a side that reads a state which does not exist, and then drop it.
            return torch.zeros_like(like, dtype=self.work.slots.work) if self._general else None
        if slot.level == "tensor":
            return tensor.item() if self._eager else tensor.to(self.work.device, copy=True)
        loaded = slot.format.load(tensor, extra, self.work.slots.work)
        # Autograd keeps the old values, and one result may be another's old value, so the stores must spare them.
        return loaded.clone() if self._general and loaded is tensor and slot.name != "grad" else loaded

    def _update_sparse(self, batch: Batch, place: int, tensors: list[Any]) -> None:
        """Updates just the rows that a sparse gradient names if the rule spares the rest, or else makes it dense."""
        work, variant, row = self.work, self.work.variant, batch.rows[place]
        held = dict(zip((slot.name for slot in (*work.slots.all, *work.slots.extras)), tensors, strict=True))
        grad = held["grad"].to_sparse().coalesce()
        full_size = [slot for slot in work.slots.states if slot.level == "element" and held[slot.name] is not None]
        late = [slot for slot in full_size if slot.state.starts_late]
        spares_rows = variant.only_named_rows_change and variant.only_named_rows_change(batch.scalars.options[row])
        # A rule that reads the parameter's size would read that of the gathered rows.
        if not (
            spares_rows
            and variant.is_elementwise_under(work.flags)
            and all(slot.state.first and not slot.format.opens for slot in late)
            and grad.sparse_dim()
            and not (work.slots.block > 1 and (late or grad.sparse_dim() > 1))  # Only whole slices hold whole blocks.
        ):
            self.update_one(batch, place, list((held | {"grad": grad.to_dense()}).values()))
            return
        for slot in late:
            if next((held[each.name] for each in variant.states if each.tracks == slot.name), held["step"] == 0):
                slot.format.fill([held[slot.name]], float(getattr(batch.scalars.values[row], str(slot.state.first))))
        rows = tuple(grad.indices())
        names = "param", *(each.name for each in full_size), *(each.name for each in work.slots.extras)
        gathered = {name: held[name][rows] for name in names if held[name] is not None}
        index = _element_indices(grad) if work.reads_index else None
        self.update_one(batch, place, list((held | gathered | {"grad": grad.values()}).values()), index)
        for name, values in gathered.items():
            held[name].index_put_(rows, values)

    def _count_only(self, values: Any, step: Tensor, states: list[Any]) -> None:
        """Steps a tensor without elements: it counts, and gives the smaller states their first values."""
        for state, tensor in zip((slot.state for slot in self.work.slots.states), states, strict=False):
            if tensor is not None and state.first and state.level != "element":
                tensor.copy_(torch.where(step == 0, ops.tensor(getattr(values, state.first), tensor), tensor))
        step.add_(1.0)


def _element_indices(grad: Tensor) -> Tensor:
    """The row-major index in the whole tensor of each value of a coalesced gradient."""
    starts = sum(index * math.prod(grad.shape[axis + 1 :]) for axis, index in enumerate(grad.indices()))
    within = torch.arange(math.prod(grad.shape[grad.sparse_dim() :]), device=grad.device)
    return torch.as_tensor(starts, device=grad.device)[:, None] + within
