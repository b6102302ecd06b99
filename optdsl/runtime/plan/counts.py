"""Tells the host the step counts and hidden states, from which a matrix stage decides what work to skip."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch
from optdsl.runtime.model import memory

# The values of `step` and of hidden states, by name, with one for each parameter of a batch.
Numbers = Mapping[str, Sequence[float]]


class Counts:
    """Remembers what the last step left on a GPU, so that the host waits for it only if something else has written."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[tuple[int, int], float]] = {}

    def read(self, batch: Batch, name: str) -> list[float]:
        if not memory.has_values((tensors := batch.tensors[name])[0]):
            return [0.0] * len(tensors)
        known = [self._known.get((name, position), (None, 0.0)) for position in batch.positions.tolist()]
        if is_remote(tensors[0]) and [mark for mark, _ in known] == list(map(_mark, tensors)):
            return [value for _, value in known]
        return list(torch.stack(tensors).tolist())

    def advance(self, batch: Batch, before: Numbers) -> None:
        """Notes what an update has left: each `step` is one more, and each hidden state is 0."""
        for name, values in before.items():
            if is_remote((tensors := batch.tensors[name])[0]) and memory.has_values(tensors[0]):
                torch.autograd.graph.increment_version(tensors)  # Other stacks must notice what a kernel has written.
                for position, tensor, old in zip(batch.positions.tolist(), tensors, values, strict=True):
                    self._known[name, position] = _mark(tensor), old + 1 if name == "step" else 0.0


def is_remote(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _mark(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version
