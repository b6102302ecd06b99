"""Checksums of tensors' values: the sums of their 16- or 32-bit words, the same on any device and in any order."""

from collections.abc import Callable
from functools import cached_property
from itertools import compress, repeat
from operator import getitem, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.placements import local_tensors
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.fingerprint import UNKNOWN

_SIZE = methodcaller("nbytes")
_CHUNK = 1 << 22  # torch sums integers by way of a copy in int64.


class Checksums:
    """Takes checksums with no Python for each tensor: in C where it can, and otherwise in torch operations."""

    @cached_property
    def _functions(self) -> tuple[fingerprint.Reader, fingerprint.Adder]:
        return fingerprint.functions()

    def __call__(self, params: list[Any]) -> Callable[[], list[int]]:
        """Starts the checksums, and gives a function that waits for them. A tensor without values gets UNKNOWN."""
        tensors, (read, add_up) = local_tensors(params), self._functions
        if any(map(Tensor.storage_offset, tensors)):  # A view of a storage that has been freed still has an address.
            has_memory = map(bool, map(_SIZE, map(Tensor.untyped_storage, tensors)))
            tensors = list(map(getitem, zip(repeat(torch.empty(0, device="cpu")), tensors), has_memory))
        if UNKNOWN not in (found := add_up(tensors)):
            return found.copy
        are_left = np.equal(found, UNKNOWN) & (read(tensors)[0] != 0)
        if not are_left.any():
            return found.copy
        sums = _sums_of(list(compress(tensors, are_left.tolist())))

        def wait() -> list[int]:
            np.place(whole := np.array(found), are_left, sums.tolist())
            return list(whole.tolist())

        return wait


def _sums_of(tensors: list[Tensor]) -> Tensor:
    """The checksums by torch's operations, on the first tensor's device."""
    # These are lazy, so that a tensor with gaps or in another order is copied only while it is summed.
    flat = map(Tensor.flatten, map(Tensor.contiguous, map(Tensor.resolve_neg, map(Tensor.detach, tensors))))
    dtypes = map({2: torch.int16}.get, map(Tensor.element_size, tensors), repeat(torch.int32))
    counts = np.array(list(map(Tensor.numel, tensors))) // _CHUNK + 1
    chunks = map(Tensor.chunk, map(Tensor.view, flat, dtypes), counts.tolist())
    sums = map(sum, map(map, repeat(torch.sum), chunks))
    return torch.stack(list(map(methodcaller("to", tensors[0].device), sums)))
