"""The stages of a plan: kernels, and reductions across ranks. Their order is decided here."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, compress, count, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch, Ints, Partials, Work
from optdsl.runtime.distributed import exchange
from optdsl.runtime.distributed.transfer import Pending
from optdsl.runtime.model.rule import Part
from optdsl.runtime.model.view import Peers
from optdsl.runtime.plan.agreement import Agreement
from optdsl.runtime.plan.buckets import Bucket
from optdsl.runtime.plan.call import Command
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import Member

_AS_IT_IS = nullcontext()


def autograd_if(is_differentiable: bool) -> AbstractContextManager[None]:
    """Switches autograd on for a differentiable part of a call. The executor has it off."""
    return torch.enable_grad() if is_differentiable else _AS_IT_IS  # type: ignore[no-untyped-call]


@dataclass
class Step:
    """What the stages of one step share."""

    inputs: Inputs
    batches: dict[Bucket, Batch]  # Of the buckets that have something to do.
    buffer_sizes: Mapping[Hashable, int]
    buffers: dict[Hashable, Tensor] = field(default_factory=dict)
    runs: dict[Job, Iterator[list[exchange.Totals]] | None] = field(default_factory=dict)
    totals: list[exchange.Totals] = field(default_factory=list)  # Those that wait for other ranks.
    stacks: dict[Hashable, Any] = field(default_factory=dict)  # What each was bound to.
    transfers: dict[Hashable, Pending] = field(default_factory=dict)  # Those that are under way.


class Stage(Protocol):
    def bind(self, step: Step) -> Command | None:
        """It may refuse, and writes nothing. The command, if there is anything to do, runs after earlier stages'."""


class Selection(Protocol):
    @property
    def members(self) -> Sequence[Member]: ...

    def batch(self, step: Step) -> Batch | None: ...


class Job:
    """One part of the rule, on a bucket or on one of its stacks."""

    def __init__(self, bucket: Bucket, part: Part, stack: Selection | None = None) -> None:
        self.bucket, self._stack, key = bucket, stack, bucket.key
        views = [member.view for member in (stack or bucket).members]
        forms = key.capturable, key.settings.differentiable, key.pauses
        self._work = Work(key.rule, key.variant, part, key.device, key.slots, key.flags, *forms, views)
        self.backend = key.backend(self._work)

    @property
    def stages(self) -> list[Stage]:
        return [KernelStage(self)] * (len(self._work.part.rounds) if self._work.pauses else 1)

    def bind(self, step: Step) -> Iterator[list[exchange.Totals]] | None:
        # Autograd refuses to write to a view that was made while it was off.
        with autograd_if(self._work.differentiable):
            batch = self._stack.batch(step) if self._stack else step.batches.get(self.bucket)
        return batch and map(partial(self._totals, batch), count(), self.backend.bind(batch))

    def _totals(self, batch: Batch, at: int, results: list[Partials]) -> list[exchange.Totals]:
        """Those of a round's results that other ranks have a part of."""
        totals = []
        for number, places, values in results:
            operator = self._work.part.rounds[at].reductions[number].operator
            for peers, lanes in self._peers[at][number].items():
                if (chosen := lanes[batch.lanes[places]]).any():
                    shared = list(compress(values, chosen.tolist()))
                    totals.append(exchange.Totals(batch.positions[places[chosen]], number, operator, peers, shared))
        return totals

    @cached_property
    def _peers(self) -> list[list[dict[tuple[Peers, ...], Ints]]]:
        """For each reduction of each round: which views combine their totals with which ranks."""

        def masks(peers: list[tuple[Peers, ...]]) -> dict[tuple[Peers, ...], Ints]:
            return {some: np.array([each == some for each in peers]) for some in dict.fromkeys(peers) if some}

        views, rounds = self._work.views, self._work.part.rounds
        return [[masks([view.peers_for(each) for view in views]) for each in one.reductions] for one in rounds]


@dataclass(frozen=True)
class KernelStage:
    """Runs a job on its back end, to its next pause or its end."""

    job: Job

    def bind(self, step: Step) -> Command | None:
        if self.job not in step.runs:
            step.runs[self.job] = self.job.bind(step)
        run = step.runs[self.job]
        return None if run is None else partial(self._advance, run, step.totals)

    def _advance(self, run: Iterator[list[exchange.Totals]], totals: list[exchange.Totals]) -> None:
        with autograd_if(self.job.bucket.key.settings.differentiable):
            totals += next(run)


@dataclass(frozen=True)
class ReductionStage:
    """Completes all the totals that earlier stages have left. The first of a step also checks the `agreement`."""

    agreement: Agreement | None = None

    def bind(self, step: Step) -> Command | None:
        return partial(self._complete, step)

    def _complete(self, step: Step) -> None:
        try:
            exchange.complete(step.totals, self.agreement.openings(step.inputs) if self.agreement else {})
        except exchange.DisagreementError:
            for bucket, batch in step.batches.items():
                if bucket.key.pauses and bucket.key.rule.advances and not bucket.key.stage:
                    torch._foreach_sub_(batch.tensors["step"], 1.0)
            raise
        step.totals.clear()


def in_order(stages: Mapping[Bucket, Sequence[Stage]], agreement: Agreement | None) -> list[Stage]:
    """Buckets of shards go round by round, sharing their collectives. The others then run to their ends."""
    waiting = {bucket: each for bucket, each in stages.items() if bucket.key.pauses and not bucket.key.stage}
    alone = (each for bucket, each in stages.items() if bucket not in waiting)
    together = list(side_by_side(list(waiting.values()), pause=True))
    if agreement:
        pauses = [at for at, stage in enumerate(together) if isinstance(stage, ReductionStage)]
        at = pauses[agreement.round] if agreement.round < len(pauses) else len(together)
        together[at : at + 1] = [ReductionStage(agreement)]
    return [*together, *chain(*alone)]


def side_by_side(jobs: Sequence[Sequence[Stage]], pause: bool) -> Iterator[Stage]:
    for stages in zip_longest(*jobs):
        yield from filter(None, stages)
        yield from [ReductionStage()] * pause
