"""What the back ends share when they update only the rows of a sparse gradient."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.backends.base import FIRST_ADDRESS, Batch, Ints, Work
from optdsl.runtime.model.view import View


def with_rows(work: Work, views: list[View], count: int) -> Work:
    """The same work on `count` rows of each of these views. The sizes that a spec reads stay those of the whole."""
    parts = (replace(view, shape=(count, *view.shape[1:])) for view in views)
    return replace(work, views=[each.for_part(work.part, Seen((each.whole,))) for each in parts])


def words_with(words: Ints, indices: list[Tensor], values: list[Tensor], rows: int) -> Ints:
    """A batch's words for a kernel that takes `rows` rows at once, and finds them by these contiguous `indices`."""
    listed = [(each.data_ptr(), each.numel(), rows) for each in indices]
    words = np.concatenate([words, np.array(listed, np.int64)], axis=1)
    words[:, FIRST_ADDRESS + 2] = list(map(Tensor.data_ptr, values))
    return words


def start_states(work: Work, batch: Batch) -> None:
    """Gives each new state its first value in every row. The update gives it only to the rows that it touches."""
    assert work.variant.sparse
    firsts, tensors, param = work.variant.sparse.firsts, batch.tensors, work.slots.param
    for slot in (each for each in work.slots.states if each.name in firsts and each.name in tensors):
        tracker = next((each.name for each in work.variant.states if each.tracks == slot.name), None)
        for place, row in enumerate(batch.rows.tolist()):
            if not (tensors[tracker][place].item() if tracker else tensors["step"][place].item() == 0):
                continue
            if first := firsts[slot.name]:
                value = torch.as_tensor(first(batch.scalars.options[row]), dtype=work.slots.work, device=work.device)
            else:
                value = param.format.load(*batch.stored(param, place), work.slots.work)
            slot.format.store(*batch.stored(slot, place), value, None, slot.number)
