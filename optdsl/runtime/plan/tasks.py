"""The tasks that apply a rule to its buckets: kernels, and reductions across ranks. Their order is decided here."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress, count, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import Batch, Ints, Partials, Work
from optdsl.runtime.distributed import exchange
from optdsl.runtime.distributed.transfer import Pending
from optdsl.runtime.interrupts import Native
from optdsl.runtime.model.rule import Part
from optdsl.runtime.model.view import Peers
from optdsl.runtime.plan.agreement import Agreement
from optdsl.runtime.plan.buckets import Bucket
from optdsl.runtime.plan.call import Command, autograd_if
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.stacks import Buffer, Stack


class Progress:
    """What the tasks of one rule share in one call."""

    def __init__(self, inputs: Inputs, batches: dict[Bucket, Batch], arrangement: Any) -> None:
        self.inputs, self.batches, self.arrangement = inputs, batches, arrangement
        self.buffers: dict[Buffer, Tensor] = {}
        self.runs: dict[Job, Iterator[list[exchange.Totals]] | None] = {}
        self.totals: list[exchange.Totals] = []  # Those that wait for other ranks.
        self.stacks: dict[Hashable, Any] = {}  # What each was bound to.
        self.transfers: dict[Hashable, Pending] = {}  # Those that are under way.

    def buffer(self, name: Buffer) -> Tensor:
        """The scratch memory of this name, which all stacks share. It lasts for the call."""
        if name not in self.buffers:
            self.buffers[name] = torch.empty(self.arrangement.buffer_sizes[name], device=name[1], dtype=name[2])
        return self.buffers[name]


class Task(Protocol):
    def bind(self, progress: Progress) -> list[Command]:
        """Gives the commands for this call. It may refuse, and writes nothing."""


class Job:
    """The task that runs one part of the rule on a bucket, or on one of its stacks. It is listed for each round."""

    def __init__(self, bucket: Bucket, part: Part, stack: Stack | None = None) -> None:
        self.bucket, self._stack, key = bucket, stack, bucket.key
        views = [member.view for member in (stack or bucket).members]
        forms = key.capturable, key.settings.differentiable, key.pauses
        self._work = Work(key.rule, key.variant, part, key.device, key.slots, key.flags, *forms, views)
        self.backend = key.backend(self._work)

    @property
    def tasks(self) -> list[Task]:
        return [self] * (len(self._work.part.rounds) if self._work.pauses else 1)

    def bind(self, progress: Progress) -> list[Command]:
        """The commands that run it on this call's tensors, to its next pause or its end."""
        if self not in progress.runs:
            batch = progress.batches.get(self.bucket)
            batch = self._stack.batch(batch, progress.buffer) if batch and self._stack else batch
            if batch and not (self._work.pauses or self._work.differentiable):
                return self.backend.commands(batch)
            progress.runs[self] = batch and map(partial(self._totals, batch), count(), self.backend.bind(batch))
        return [partial(self._advance, run, progress.totals)] if (run := progress.runs[self]) else []

    def _advance(self, run: Iterator[list[exchange.Totals]], totals: list[exchange.Totals]) -> None:
        with autograd_if(self._work.differentiable):
            totals += next(run)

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


class PublishTask:
    """Makes the new weights known: to autograd, which can't see a kernel's writes, and to their placement."""

    def bind(self, progress: Progress) -> list[Command]:
        commands: list[Command] = []
        for bucket, batch in progress.batches.items():
            if "param" in (key := bucket.key).variant.last.writes:
                if key.route.backend.is_kernel:
                    commands.append(Native(torch._C._increment_version, batch.tensors["param"]))
                if (weights := key.arrays.weights).opens:
                    params = map(progress.inputs.params.__getitem__, batch.positions.tolist())
                    commands.append(partial(weights.after_write, params))
        return commands


@dataclass(frozen=True)
class ReductionTask:
    """Completes all the totals that earlier tasks have left. The first of a step also checks the `agreement`."""

    agreement: Agreement | None = None

    def bind(self, progress: Progress) -> list[Command]:
        return [partial(self._complete, progress)]

    def _complete(self, progress: Progress) -> None:
        try:
            exchange.complete(progress.totals, self.agreement.openings(progress.inputs) if self.agreement else {})
        except exchange.DisagreementError:
            for bucket, batch in progress.batches.items():
                if bucket.key.pauses and bucket.key.rule.advances and not bucket.key.stage:
                    torch._foreach_sub_(batch.tensors["step"], 1.0)
            raise
        progress.totals.clear()


def in_order(tasks: Mapping[Bucket, Sequence[Task]], agreement: Agreement | None) -> list[Task]:
    """Buckets of shards go round by round, sharing their collectives. The others then run to their ends."""
    waiting = {bucket: each for bucket, each in tasks.items() if bucket.key.pauses and not bucket.key.stage}
    alone = (each for bucket, each in tasks.items() if bucket not in waiting)
    together = list(side_by_side(list(waiting.values()), pause=True))
    if agreement:
        pauses = [at for at, task in enumerate(together) if isinstance(task, ReductionTask)]
        at = pauses[agreement.round] if agreement.round < len(pauses) else len(together)
        together[at : at + 1] = [ReductionTask(agreement)]
    return [*together, *chain(*alone)]


def side_by_side(jobs: Sequence[Sequence[Task]], pause: bool) -> Iterator[Task]:
    for tasks in zip_longest(*jobs):
        yield from filter(None, tasks)
        yield from [ReductionTask()] * pause
