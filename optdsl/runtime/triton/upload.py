"""Copies a step's tables to the device, without waiting for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from optdsl.runtime.options import is_capturing

# A graph copies from these at every replay, and nothing tells us when it is destroyed.
_read_by_graphs: list[Tensor] = []


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Takes over `values`. Each call has its own memory on both sides, so none overwrites what another reads.

    torch hands out pinned memory again only once the copy from it has finished. Under capture the device's
    side comes from the graph's pool, and lives as long as the graph.
    """
    host = torch.from_numpy(values)
    if device.type == "cpu":
        return host
    pinned = host.pin_memory()
    if is_capturing():
        _read_by_graphs.append(pinned)
    return pinned.to(device, non_blocking=True)
