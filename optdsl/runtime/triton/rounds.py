"""Runs the Triton kernels on shards, a round at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice

from optdsl.runtime.launch.work import Batch, Partials, merged
from optdsl.runtime.triton.launch import Launch
from optdsl.runtime.triton.launcher import TritonLauncher
from optdsl.runtime.triton.plan import Plan


class TritonRoundsLauncher(TritonLauncher):
    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        return merged(map(self._run_rounds, self.plans, self._launches(batch)))

    def _run_rounds(self, plan: Plan, launches: Sequence[Launch]) -> Iterator[Partials]:
        """The rounds of the pipeline for small matrices are the schedule's phases."""
        totals, end = plan.totals_in(launches[0].scratch), 0
        for each in self.work.variant.rounds:
            start, end = end, end + (each.phases if plan.is_small else 1)
            with self._on_device():
                for launch in launches:
                    if start <= launch.round < end:
                        launch.run()
            names = [
                reduction.name for reduction in each.reductions_of(plan.is_small) if self.work.holds(reduction.guard)
            ]
            yield dict(zip(names, islice(totals, len(names)), strict=True))
