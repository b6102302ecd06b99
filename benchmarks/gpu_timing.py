"""What only a GPU has: the time that a step takes from it, apart from the host's."""

import math
import statistics
from functools import cache

import torch

from optdsl.tools.timing import Step

_ROUNDS = 9


class Copier:
    """Copies a gibibyte, which moves bytes as fast as any code can."""

    def __init__(self, device: str) -> None:
        self._source, self._target = (torch.rand(1 << 28, device=device) for _ in range(2))
        self._seconds = self._between_events(self._copy, 1, lambda: None)
        self.bytes_per_second = 2 * self._source.nbytes / self._seconds

    def queued_seconds(self, step: Step, alone: float, before: Step) -> float:
        """What `step` adds to a queue that the host runs ahead of, as in training. `alone` is its whole time."""
        return self._between_events(step, math.ceil(2 * alone / self._seconds), before)

    def _copy(self) -> None:
        self._target.copy_(self._source)

    def _between_events(self, step: Step, copies_ahead: int, before: Step) -> float:
        times = []
        for _ in range(_ROUNDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before()
            for _ in range(copies_ahead):
                self._copy()
            start.record()
            step()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return float(statistics.median(times))


copier = cache(Copier)
