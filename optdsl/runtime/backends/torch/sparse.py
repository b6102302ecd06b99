"""A sparse gradient: the rows that it names are gathered if the rule leaves the rest alone, or else it is filled in."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch, Work


def update_sparse(work: Work, batch: Batch, place: int, tensors: list[Any], update: Callable[..., None]) -> None:
    """Has `update`, which takes a dense gradient, apply a sparse one. `tensors` is as `update_one` takes it."""
    variant, row = work.variant, batch.rows[place]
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
        update(list((held | {"grad": grad.to_dense()}).values()))
        return
    for slot in late:
        if next((held[each.name] for each in variant.states if each.tracks == slot.name), held["step"] == 0):
            slot.format.fill([held[slot.name]], float(getattr(batch.scalars.values[row], str(slot.state.first))))
    rows = tuple(grad.indices())
    names = "param", *(each.name for each in full_size), *(each.name for each in work.slots.extras)
    gathered = {name: held[name][rows] for name in names if held[name] is not None}
    index = _element_indices(grad) if work.reads_index else None
    update(list((held | gathered | {"grad": grad.values()}).values()), index)
    for name, values in gathered.items():
        held[name].index_put_(rows, values)


def _element_indices(grad: Tensor) -> Tensor:
    """The row-major index in the whole tensor of each value of a coalesced gradient."""
    starts = sum(index * math.prod(grad.shape[axis + 1 :]) for axis, index in enumerate(grad.indices()))
    within = torch.arange(math.prod(grad.shape[grad.sparse_dim() :]), device=grad.device)
    return torch.as_tensor(starts, device=grad.device)[:, None] + within
