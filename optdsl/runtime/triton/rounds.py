"""Runs the Triton kernels on shards, a round at a time."""

from collections.abc import Iterator, Sequence

from optdsl.runtime.launch.work import Batch, Partials
from optdsl.runtime.triton.launch import Launch
from optdsl.runtime.triton.launcher import TritonLauncher


class TritonRoundsLauncher(TritonLauncher):
    takes_small_form = False

    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        return self._run_rounds(self._launches(batch))

    def _run_rounds(self, launches: Sequence[Launch]) -> Iterator[Partials]:
        (plan,) = self.plans
        for number, each in enumerate(self.work.variant.rounds):
            with self._on_device():
                for launch in launches:
                    if launch.round == number:
                        launch.run()
            names = [fold.name for fold in each.folds if self.work.holds(fold.guard)]
            yield dict(zip(names, plan.totals_in(launches[0].scratch, number), strict=True))
