"""Copies a step's tables to the device, without waiting for it."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from optdsl.runtime.model.options import is_capturing

Value = TypeVar("Value")

# Pinned tensors that are kept for ever: a graph copies from them at every replay, and its end can't be observed.
_read_by_graphs: list[Tensor] = []


class Queue(NamedTuple):
    """Where a step's work goes."""

    stream: int
    is_captured: bool


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies `values` to the device without waiting. The caller must not write to them afterwards.

    Each call has its own memory on both sides. torch reuses pinned memory only once the copy from it has finished, and
    under capture the device's side comes from the graph's pool, which lives as long as the graph.
    """
    host = torch.from_numpy(values)
    if device.type == "cpu":
        return host
    pinned = host.pin_memory()
    if is_capturing():
        _read_by_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)


class Resident(Generic[Value]):
    """An upload that later steps use again, until its key or their stream changes. Kernels only read it."""

    def __init__(self) -> None:
        self._held: tuple[Hashable, Value] | None = None

    def get(self, queue: Queue, key: Hashable, make: Callable[[], Value]) -> Value:
        # A graph may outlive what is held here, and what it captures is not copied until it is replayed.
        if queue.is_captured:
            return make()
        if self._held is None or self._held[0] != (queue.stream, key):
            self._held = (queue.stream, key), make()
        return self._held[1]
