"""Copies parameters so that a plan treats each copy as it does the original, and so gives it the same bits."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import memory
from optdsl.runtime.model.grouping import grouped

_ALIGNMENT = 16  # The widest load of a kernel.


def copies_of(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """A copy of each parameter that has been initialized, with its strides and placement. Overlaps are kept too."""
    held = {x: dtensors.local(x).detach() for x in params if not torch.nn.parameter.is_lazy(x)}
    in_memory = [(x.device, x) for x in held.values() if x.numel() and memory.has_address(x)]
    parts: dict[Tensor, Tensor] = {}
    for tensors in grouped(each for each in in_memory if not memory.lacks_memory(each[1])).values():
        for run in _overlapping_runs(tensors):
            parts.update(zip(run, _copied_together(run), strict=True))
    return {param: _placed_like(param, parts[x] if x in parts else _clone(x)) for param, x in held.items()}


def _overlapping_runs(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Sorts tensors by address, and divides them wherever none reaches the next."""
    run, end = list[Tensor](), 0
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        if run and tensor.data_ptr() >= end:
            yield run
            run = []
        run.append(tensor)
        end = max(end, tensor.data_ptr() + memory.extent_of(tensor))
    yield run


def _copied_together(run: list[Tensor]) -> Iterator[Tensor]:
    """Copies tensors into one new stretch of memory, where they lie as they do in their own."""
    start = run[0].data_ptr() - run[0].data_ptr() % _ALIGNMENT
    size = max(each.data_ptr() + memory.extent_of(each) for each in run) - start
    storage = torch.empty(size, dtype=torch.uint8, device=run[0].device).untyped_storage()
    for each in run:
        offset, count = (each.data_ptr() - start) // each.itemsize, memory.extent_of(each) // each.itemsize
        copy = torch.empty(0, dtype=each.dtype, device=each.device)
        copy.set_(storage, offset, (count,), (1,)).copy_(each.as_strided((count,), (1,)))
        yield copy.set_(storage, offset, each.shape, each.stride())


def _clone(tensor: Tensor) -> Tensor:
    if memory.lacks_memory(tensor):
        raise RuntimeError(f"a parameter of shape {tuple(tensor.shape)} has no memory: its storage has been freed")
    return tensor.clone()


def _placed_like(param: Any, part: Tensor) -> Any:
    if not dtensors.is_dtensor(param):
        return part
    return dtensors.placed(part, param.shape, param.device_mesh, param.placements, param.stride())
