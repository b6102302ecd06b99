"""The Triton back end for sparse gradients. Its kernels walk the values, and find the other slots by the indices."""

import numpy as np

from optdsl.runtime.backends import rows
from optdsl.runtime.backends.base import Backend, Batch, Run, Work
from optdsl.runtime.backends.triton.backend import TritonBackend
from optdsl.runtime.model import memory

# Launches are laid out for a power of two of rows, so that few layouts serve all steps. This many fill every tile.
_FEWEST_ROWS = 256


class TritonRowsBackend(Backend):
    name, device_type, takes = TritonBackend.name, TritonBackend.device_type, TritonBackend.takes
    is_kernel = reads_on_device = True

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._laid_out: dict[tuple[int, int], TritonBackend] = {}  # By a tensor's lane, and a number of rows.

    def bind(self, batch: Batch) -> Run:
        listings = [rows.Listing.of(memory.coalesced(grad)) for grad in batch.tensors["grad"]]
        runs = []
        for at, lane in enumerate(batch.lanes.tolist()):
            view, own = self.work.views[lane], slice(at, at + 1)
            count = min(max(1 << (len(listings[at].indices) - 1).bit_length(), _FEWEST_ROWS), view.shape[0])
            if (lane, count) not in self._laid_out:
                self._laid_out[lane, count] = TritonBackend(rows.with_rows(self.work, [view], count))
            words = rows.words_with(batch.words[own], listings[own], count)
            alone = batch._replace(lanes=np.zeros(1, np.int64), rows=batch.rows[own], words=words)
            runs.append(self._laid_out[lane, count].bind(alone))
        return self._run(batch, runs, listings)

    def _run(self, batch: Batch, runs: list[Run], held: list[rows.Listing]) -> Run:
        """Writes the step. The kernels find the `held` gradients by their addresses."""
        rows.start_states(self.work, batch)
        for run in runs:
            next(run)
        yield []
