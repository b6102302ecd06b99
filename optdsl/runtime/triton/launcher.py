"""Runs a bucket's step as Triton kernels, with no wait for the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.launch.work import Batch, Launcher, Work
from optdsl.runtime.options import is_capturing
from optdsl.runtime.triton import tiling
from optdsl.runtime.triton.device import INTERPRETED
from optdsl.runtime.triton.launch import Launch, current_stream
from optdsl.runtime.triton.pipeline import Pipelines
from optdsl.runtime.triton.plan import Plan
from optdsl.runtime.triton.upload import Queue, Resident, upload


class TritonLauncher(Launcher):
    can_skip = True

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        _check_device(work.device)
        self.plans = plans_for(work)
        self._addresses = b""
        self._numbers: Resident[Tensor] = Resident()

    def bind(self, batch: Batch) -> Callable[[], None]:
        launches = self._launches(batch)

        def update() -> None:
            with self._on_device():
                for launch in chain(*launches):
                    launch.run()

        return update

    def run(self, batch: Batch) -> None:
        self.bind(batch)()

    def _launches(self, batch: Batch) -> list[list[Launch]]:
        """Those of each plan."""
        with self._on_device():
            if (found := batch.survey.addresses.tobytes()) != self._addresses:
                # Forgotten first, in case only some of the plans come to point at the new ones.
                addresses, self._addresses = batch.addresses(self.work), b""
                for plan in self.plans:
                    plan.point_at(addresses)
                self._addresses = found
            queue = Queue(current_stream(self.work.device.index), is_capturing())
            numbers = self._numbers_of(batch, queue)
            return [plan.bind(numbers, queue) for plan in self.plans]

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, whichever holds the arguments."""
        return nullcontext() if INTERPRETED else torch.cuda.device(self.work.device.index)

    def _numbers_of(self, batch: Batch, queue: Queue) -> Tensor:
        """Those that are tensors are copied on the device, so that a graph's replay follows them."""
        values = (0.0 if batch.skip is None else batch.skip, *batch.values[len(self.work.flags) :])
        tensors = {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}
        known = np.array([0.0 if index in tensors else value for index, value in enumerate(values)], np.float64)
        if not tensors:
            return self._numbers.get(queue, known.tobytes(), lambda: upload(known, self.work.device))
        numbers = upload(known, self.work.device)
        for index, value in tensors.items():
            numbers[index].copy_(value.detach().reshape(()), non_blocking=True)
        return numbers


def _check_device(device: torch.device) -> None:
    if INTERPRETED and device.type != "cpu":
        raise RuntimeError("Triton's interpreter can't reach GPU tensors by address: unset TRITON_INTERPRET")
    if not INTERPRETED and device.type == "cpu":
        raise RuntimeError("for CPU tensors, TRITON_INTERPRET=1 must be set before Triton is imported")


def plans_for(work: Work) -> list[Plan]:
    """One plan for the batches of small matrices, and one for all other tensors."""
    pipelines: Pipelines = work.rule.module("triton_kernels").VARIANTS[work.variant.name]
    tile = tiling.by_matrix if work.variant.has_axes else tiling.flat
    general, small = {}, {}
    for index, sizes in enumerate(map(work.as_matrices, work.shapes)):
        if pipelines.small and work.allows_small_form(index) and (whole_matrices := tiling.of_small_matrices(sizes)):
            small[index] = whole_matrices
        else:
            general[index] = tile(sizes)
    shares = ((pipelines.general, general), (pipelines.small, small))
    return [Plan(work, pipeline, tilings, tilings is small) for pipeline, tilings in shares if pipeline and tilings]
