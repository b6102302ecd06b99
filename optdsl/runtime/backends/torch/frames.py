"""Gives generated torch code its full-size arrays in the shape of its part's frame, and takes the results back."""

from torch import Tensor

from optdsl.common.views import Seen, by_neuron
from optdsl.runtime.backends.base import Work


def into_frame(work: Work, lane: int, array: Tensor) -> Tensor:
    """The array as the part sees it. That is a copy only if its memory allows no view."""
    seen = _seen(work, lane, array)
    framed: Tensor = seen.of(array.reshape(seen.shapes[0]))
    return framed


def out_of_frame(work: Work, lane: int, value: Tensor, stored: Tensor) -> Tensor:
    """A result in the shape of the tensor that stores it."""
    seen = _seen(work, lane, stored)
    result: Tensor = seen.undo(value.expand(seen.shape)).reshape(stored.shape)
    if 1 not in stored.shape or work.differentiable:
        return result
    # It may be the stored memory itself. torch then refuses the copy unless all strides agree, even idle ones.
    strides = zip(stored.shape, result.stride(), stored.stride(), strict=True)
    return result.as_strided(stored.shape, [idle if size == 1 else own for size, own, idle in strides])


def _seen(work: Work, lane: int, like: Tensor) -> Seen:
    """The shapes of the part's frame. Neurons are counted in `like`, which may hold only a sparse gradient's rows."""
    return by_neuron(tuple(like.shape)) if work.part.frame == "neurons" else work.views[lane].frame.held
