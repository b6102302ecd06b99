"""The table through which kernels find their tensors: an entry of int64 words for each view."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import FIRST_ADDRESS, Batch, Ints, Work
from optdsl.runtime.model.view import Axes, as_matrices

# An entry starts with the sizes of the walk, those of the whole tensor, which a spec means by its sizes, and the
# row-major index of the view's first element in the whole tensor.
BATCH, ROWS, COLUMNS, WHOLE_BATCH, WHOLE_ROWS, WHOLE_COLUMNS, FIRST = range(7)
# Next come where each of the walk's `Axes` starts in the list of axes, or 0, and a word for the back end's own use.
PARAM_AXES, GRAD_AXES, INDEX_AXES, SPARE = range(7, 11)
# A sparse gradient's walk has no axes. In their place, each step writes the address of its indices, their number, and
# the number of rows that the sizes of the walk stand for.
INDICES, LISTED, WALKED = range(PARAM_AXES, SPARE)
# From here to the last slot, each step writes `Batch.words`.
GROUP, STREAM, STEP = range(11, 14)
# Generated code numbers the rest from 0: the addresses of the other slots and of any buffers, then `param.shape[i]`.
# If any slot has an extra, the addresses of those come last.
FIELDS = 14


def entries_of(work: Work, lanes: Sequence[int], fields: int) -> tuple[Ints, Ints]:
    """Makes the entries, with 0 for what a step writes, and the list of axes, in which a size of 0 ends each `Axes`."""
    starts: dict[Axes, int] = {(): 0}
    axes, entries, blank = [(0, 0)], [], [0] * (FIELDS - SPARE + fields)
    extras = [0] * (len(work.slots.all) - 1 if work.slots.extras else 0)
    for lane in lanes:
        view, walk = work.views[lane], work.walks[lane]
        for each in (maps := (walk.param, walk.grad, walk.row_major)):
            if each not in starts:
                starts[each] = len(axes)
                axes += [*each, (0, 0)]
        sides = [view.whole[axis] for axis in work.part.shape_axes]
        sizes = *walk.sizes, *as_matrices(view.reframed.whole.shape if view.reframed else view.whole)
        entries.append([*sizes, view.first_index, *map(starts.get, maps), *blank, *sides, *extras])
    return np.array(entries, np.int64), np.array(axes, np.int64)


def write_words(entries: Ints, rows: Ints | slice, words: Ints, work: Work) -> None:
    """Copies a batch's words into these rows of the table."""
    usual = FIRST_ADDRESS + len(work.slots.all)
    if work.in_rows:
        words, entries[rows, INDICES:SPARE] = words[:, : INDICES - SPARE], words[:, INDICES - SPARE :]
    entries[rows, GROUP : GROUP + usual] = words[:, :usual]
    if extras := words.shape[1] - usual:
        entries[rows, -extras:] = words[:, usual:]


def places_of(lanes: Ints, work: Work, batch: Batch) -> Ints:
    """Where each of `lanes` is in the batch, or -1 for one that has no gradient."""
    places = np.full(len(work.views), -1)
    places[batch.lanes] = np.arange(len(batch.lanes))
    return places[lanes]


def views_in(scratch: Tensor, starts: Ints, counts: Ints, dtype: torch.dtype) -> Sequence[Tensor]:
    """Views of scratch memory: for each `i`, `counts[i]` values of `dtype` from byte `starts[i]`."""
    bounds = np.stack([starts // dtype.itemsize, starts // dtype.itemsize + counts], axis=1)
    return scratch.view(dtype).tensor_split(bounds.ravel().tolist())[1::2]
