"""Checks sparse gradients, and takes them apart into indices and values. A row is a slice along axis 0."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.model import memory


class Entries(NamedTuple):
    """A gradient's distinct entries, each of which is an element, a row, or a slice of one."""

    indices: tuple[Tensor, ...]  # One for each leading axis, so that `param[indices]` has the shape of `values`.
    values: Tensor
    named: Tensor | None = None  # If rows were filled up with zeros: which values the gradient itself holds.


def outline(grad: Tensor) -> Hashable:
    """Stands in for the fingerprint of a sparse gradient, which has no strides."""
    return type(grad), grad.layout, grad.dtype, grad.device, grad.shape, grad.sparse_dim()


def lists_rows(grad: Tensor) -> bool:
    """Whether each index names one whole row, as in the gradient of an embedding."""
    return grad.layout == torch.sparse_coo and grad.sparse_dim() == 1


def checked(grad: Tensor, label: Callable[[], str]) -> Tensor:
    """Refuses a sparse gradient that would lead outside its parameter. By default, torch doesn't check that."""
    if grad.layout != torch.strided and (fault := _fault_of(grad := grad.to_sparse())):
        raise RuntimeError(f"the sparse gradient of {label()} has {fault}")
    return grad


def _fault_of(grad: Tensor) -> str | None:
    indices, values = grad._indices(), grad._values()
    depth, count = indices.shape
    if values.shape != (count, *grad.shape[depth:]):
        return f"values of shape {tuple(values.shape)}, which don't fit its {count} indices"
    if memory.lacks_memory(values):
        return "no memory: its storage has been freed"
    if not (indices.numel() and memory.has_values(indices)):
        return None
    for axis, size in enumerate(grad.shape[:depth]):
        low, high = map(int, torch.aminmax(indices[axis]))
        if low < 0 or high >= size:
            return f"the index {low if low < 0 else high}, which is out of range for axis {axis} of size {size}"
    return None


def entries_of(grad: Tensor, in_rows: bool) -> Entries:
    """Sums repeated indices. With `in_rows`, or without an index, it gives all of each row that has an entry."""
    grad = memory.coalesced(grad)
    indices, values = grad.indices(), grad.values()
    if not len(indices):  # It holds all of the tensor, or nothing. A 0-d tensor counts as one row.
        values = values.flatten(0, 1) if grad.ndim else values
        return Entries((torch.arange(len(values), device=grad.device),), values)
    if len(indices) == 1 or not in_rows:
        return Entries(tuple(indices), values)
    rows, places = torch.unique_consecutive(indices[0], return_inverse=True)
    filled, at = values.new_zeros(len(rows), *grad.shape[1:]), (places, *indices[1:])
    named = torch.zeros_like(filled, dtype=torch.bool)
    named[at] = True
    return Entries((rows,), filled.index_put(at, values), named)


def element_indices(entries: Entries, shape: torch.Size) -> Tensor:
    """The row-major index in the whole tensor of each of the entries' values."""
    starts = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(entries.indices))
    within = torch.arange(math.prod(entries.values.shape[1:]), device=entries.values.device)
    return torch.as_tensor(starts)[:, None] + within
