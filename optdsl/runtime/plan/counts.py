"""The host's knowledge of step counts and hidden states, by which a matrix stage skips work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optdsl.runtime.model import memory


class Counts:
    """On a GPU it remembers what the last step left, and waits for the device only if something else has written."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[tuple[int, int], float]] = {}

    def read(self, name: str, positions: Sequence[int], tensors: Sequence[Tensor]) -> list[float]:
        if not memory.has_values(tensors[0]):
            return [0.0] * len(tensors)
        known = [self._known.get((name, position), (None, 0.0)) for position in positions]
        if is_remote(tensors[0]) and [mark for mark, _ in known] == list(map(_mark, tensors)):
            return [value for _, value in known]
        return list(torch.stack(list(tensors)).tolist())

    def record(self, name: str, positions: Sequence[int], tensors: Sequence[Tensor], values: Sequence[float]) -> None:
        if is_remote(tensors[0]) and memory.has_values(tensors[0]):
            torch.autograd.graph.increment_version(tensors)  # Other plans must notice what a kernel has written.
            for position, tensor, value in zip(positions, tensors, values, strict=True):
                self._known[name, position] = _mark(tensor), value


def is_remote(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _mark(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version
