"""Copies parameters so that a plan which was made for them can run on the copies, and give the same bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model import memory
from optdsl.runtime.model.grouping import grouped

_ALIGNMENT = 16  # The widest load of a kernel.


def copies_of(params: Sequence[Tensor]) -> list[Any]:
    """A copy of each parameter, with its strides, its overlaps and its placement. A lazy one has None."""
    held = {id(x): dtensors.local(x).detach() for x in params if not torch.nn.parameter.is_lazy(x)}
    for lacking in filter(memory.lacks_memory, held.values()):
        raise RuntimeError(f"a parameter of shape {tuple(lacking.shape)} has no memory: its storage has been freed")
    shared, parts = memory.overlapping(held, list(held.values())), dict[int, Tensor]()
    odd = [(x.device, x) for key, x in held.items() if key in shared or not _is_kept_by_clone(x)]
    for tensors in grouped(odd).values():
        for run in _overlapping_runs(tensors):
            parts.update(zip(map(id, run), _copied_together(run), strict=True))
    copies = {key: parts[id(x)] if id(x) in parts else x.clone() for key, x in held.items()}
    return [_placed_like(param, copies.get(id(param))) for param in params]


def _is_kept_by_clone(tensor: Tensor) -> bool:
    """Whether a clone lies in memory as the tensor does, as far as a back end can tell."""
    if not (tensor.numel() and memory.has_address(tensor)):
        return True
    return (tensor.is_contiguous() or memory.is_dense(tensor)) and not tensor.data_ptr() % _ALIGNMENT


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


def _placed_like(param: Any, part: Any) -> Any:
    if not dtensors.is_dtensor(param):
        return part
    return dtensors.placed(part, param.shape, param.device_mesh, param.placements, param.stride())
