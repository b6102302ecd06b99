"""Matrix routines on shards: every rank gathers a stack, runs the routine on it, and keeps its own part."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from optdsl.runtime.launch.routines import RoutineLauncher
from optdsl.runtime.launch.torch_rounds import TorchRoundsLauncher
from optdsl.runtime.launch.work import Batch, Work
from optdsl.runtime.rule import Cut, GroupValues
from optdsl.runtime.sharding.exchange import Rounds, gather, peers_by_reduction, run_together, totals_of


class GatheringLauncher(RoutineLauncher):
    def __init__(self, work: Work) -> None:
        super().__init__(work, _PartLauncher, [None] * len(work.shapes), one_by_one=False)

    def _apply(self, cut: Cut, stack: Tensor, values: GroupValues, members: list[int]) -> None:
        shards = [self.work.shards[member] for member in members]
        wholes = gather(stack, shards)
        super()._apply(cut, wholes, values, members)
        for shard, whole, part in zip(shards, wholes, stack, strict=True):
            part.copy_(shard.cut_from(whole))


class _PartLauncher(TorchRoundsLauncher):
    """Runs a part for one stack. It exchanges its own totals, since the routine that follows can't wait."""

    def __init__(self, work: Work) -> None:
        super().__init__(work, one_by_one=False)
        self._peers = peers_by_reduction(work.variant, work.shards)

    def bind(self, batch: Batch) -> Callable[[], None]:
        return partial(run_together, [self._rounds(batch)])

    def _rounds(self, batch: Batch) -> Rounds:
        for each, partials in zip(self.work.variant.rounds, self.bind_rounds(batch), strict=True):
            yield totals_of(each, partials, range(len(self.work.shards)), self._peers)
