"""Matrix routines on shards: every rank gathers a stack, runs the routine on it, and keeps its own part."""

from collections.abc import Callable

from torch import Tensor

from optdsl.runtime.launch.routines import RoutineLauncher
from optdsl.runtime.launch.torch_rounds import TorchRoundsLauncher
from optdsl.runtime.launch.work import Batch, Work
from optdsl.runtime.rule import Cut, GroupValues
from optdsl.runtime.sharding.exchange import gather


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
    """Runs a part that reads the whole tensor's sizes, and has no totals to wait for."""

    def __init__(self, work: Work) -> None:
        if any(work.holds(fold.guard) for each in work.variant.rounds for fold in each.folds):
            raise RuntimeError(
                f"{work.rule.name} both reduces and calls a matrix routine, which sharded parameters do not support"
            )
        super().__init__(work, one_by_one=False)

    def bind(self, batch: Batch) -> Callable[[], None]:
        rounds = self.bind_rounds(batch)

        def update() -> None:
            for _ in rounds:
                pass

        return update
