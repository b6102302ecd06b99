"""The stages of a plan: kernels, reductions across ranks, and matrix routines. Their order is decided here."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, compress, count, zip_longest
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.backends.base import FIRST_ADDRESS, Batch, Ints, Partials, Work
from optdsl.runtime.distributed import exchange
from optdsl.runtime.model.rule import Part, RoutineCall
from optdsl.runtime.model.view import Peers
from optdsl.runtime.plan.agreement import Agreement
from optdsl.runtime.plan.buckets import Bucket
from optdsl.runtime.plan.inputs import Inputs

# The most elements in a stack, unless one parameter alone has more.
CPU_STACK_ELEMENTS = 1 << 22
GPU_STACK_ELEMENTS = 1 << 25

Command = Callable[[], object]


@dataclass
class Step:
    """What the stages of one step share."""

    inputs: Inputs
    batches: dict[Bucket, Batch]  # Of the buckets that have something to do.
    buffer_sizes: Mapping[Hashable, int]
    buffers: dict[Hashable, Tensor] = field(default_factory=dict)
    runs: dict[Job, Iterator[list[exchange.Totals]] | None] = field(default_factory=dict)
    totals: list[exchange.Totals] = field(default_factory=list)  # Those that wait for other ranks.


class Stage(Protocol):
    def bind(self, step: Step) -> Command | None:
        """It may refuse, and writes nothing. The command, if there is anything to do, runs after earlier stages'."""


@dataclass(frozen=True)
class Stack:
    """The parameters of a bucket, from the `start`th that has a gradient, that go through its routines together."""

    bucket: Bucket
    start: int
    count: int

    @property
    def buffer_sizes(self) -> dict[Hashable, int]:
        """Stacks run one after another, so they share their memory."""
        key, size = self.bucket.key, self.count * math.prod(self.bucket.members[0].view.shape)
        return {(call.slot, key.device, key.slots.work): size for call in key.calls}

    def length(self, step: Step) -> int:
        return min(self.count, len(step.batches[self.bucket].lanes) - self.start) if self.bucket in step.batches else 0

    def matrices(self, step: Step, slot: str) -> Tensor:
        """Each lies in memory as its parameter does."""
        key, view, number = self.bucket.key, self.bucket.members[0].view, self.length(step)
        if (name := (slot, key.device, key.slots.work)) not in step.buffers:
            step.buffers[name] = torch.empty(step.buffer_sizes[name], dtype=key.slots.work, device=key.device)
        stack = step.buffers[name][: number * math.prod(view.shape)].view(number, *view.shape)
        return stack.as_strided(stack.shape, (stack.stride(0), *view.strides)) if view.strides else stack

    def batch(self, step: Step) -> Batch | None:
        key, whole, taken = self.bucket.key, step.batches.get(self.bucket), slice(self.start, self.start + self.count)
        if whole is None or not len(words := whole.words[taken].copy()):
            return None
        tensors = {name: each[taken] for name, each in whole.tensors.items()}
        for at, slot in enumerate(key.slots.all, FIRST_ADDRESS):
            if any(call.slot == slot.name for call in key.calls):
                tensors[slot.name] = list(map(self.matrices(step, slot.name).__getitem__, range(len(words))))
                words[:, at] = list(map(Tensor.data_ptr, tensors[slot.name])) if key.backend.is_kernel else 0
        lanes, positions, rows = np.arange(len(words)), whole.positions[taken], whole.rows[taken]
        return whole._replace(lanes=lanes, positions=positions, rows=rows, words=words, tensors=tensors)


class Job:
    """One part of the rule, on a bucket or on one of its stacks."""

    def __init__(self, bucket: Bucket, part: Part, stack: Stack | None = None) -> None:
        self.bucket, self._stack, key = bucket, stack, bucket.key
        views = [member.view for member in bucket.members[: stack.count if stack else None]]
        forms = key.capturable, key.settings.differentiable, key.pauses
        self._work = Work(key.rule, key.variant, part, key.device, key.slots, key.flags, *forms, views)
        self.backend = key.backend(self._work)

    @property
    def stages(self) -> list[Stage]:
        return [KernelStage(self)] * (len(self._work.part.rounds) if self._work.pauses else 1)

    def bind(self, step: Step) -> Iterator[list[exchange.Totals]] | None:
        # Autograd refuses to write to a view that was made while it was off.
        with torch.enable_grad() if self._work.differentiable else nullcontext():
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
        with torch.enable_grad() if self.job.bucket.key.settings.differentiable else nullcontext():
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
                if bucket.key.pauses and bucket.key.rule.advances and not bucket.key.calls:
                    torch._foreach_sub_(batch.tensors["step"], 1.0)
            raise
        step.totals.clear()


@dataclass(frozen=True)
class RoutineStage:
    """Replaces a stack of matrices with a routine's result. Every rank gathers shards, and keeps its own part."""

    stack: Stack
    call: RoutineCall

    def bind(self, step: Step) -> Command | None:
        return partial(self._apply, step) if self.stack.length(step) > 0 else None

    def _apply(self, step: Step) -> None:
        bucket = self.stack.bucket
        key, view, device = bucket.key, bucket.members[0].view, bucket.key.device.type
        with (
            torch.set_grad_enabled(key.settings.differentiable),
            torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext(),
        ):
            stack = self.stack.matrices(step, self.call.slot)
            # The routine gets a copy, which it or autograd may hold on to.
            wholes = exchange.gather(stack, view) if view.splits else stack.clone(memory_format=torch.contiguous_format)
            arguments = (getattr(step.batches[bucket].scalars.values[0], name) for name in self.call.arguments)
            result = getattr(key.rule.module("routines"), self.call.routine)(wholes.flatten(0, -3), *arguments)
            stack.copy_(view.part_of(result.unflatten(0, wholes.shape[:-2])))


def stages_of(bucket: Bucket) -> list[Stage]:
    """Making them changes no tensor, and starts to build any C kernels that they need."""
    key, members, stages = bucket.key, len(bucket.members), []
    if not key.calls:
        return Job(bucket, key.variant.last).stages
    limit = CPU_STACK_ELEMENTS if key.device.type == "cpu" else GPU_STACK_ELEMENTS
    most = max(1, limit // math.prod(bucket.members[0].view.whole))
    for stack in (Stack(bucket, start, min(most, members - start)) for start in range(0, members, most)):
        # A stack exchanges its own totals, since the next one needs its memory.
        for call in key.calls:
            stages += [*_together([Job(bucket, call.before, stack).stages], key.pauses), RoutineStage(stack, call)]
        stages += _together([Job(bucket, key.variant.last, stack).stages], key.pauses)
    return stages


def in_order(stages: Mapping[Bucket, Sequence[Stage]], agreement: Agreement | None) -> list[Stage]:
    """Buckets of shards go round by round, sharing their collectives. The others then run to their ends."""
    waiting = {bucket: each for bucket, each in stages.items() if bucket.key.pauses and not bucket.key.calls}
    alone = (each for bucket, each in stages.items() if bucket not in waiting)
    together = list(_together(list(waiting.values()), pause=True))
    if agreement:
        pauses = [at for at, stage in enumerate(together) if isinstance(stage, ReductionStage)]
        at = pauses[agreement.round] if agreement.round < len(pauses) else len(together)
        together[at : at + 1] = [ReductionStage(agreement)]
    return [*together, *chain(*alone)]


def _together(jobs: Sequence[Sequence[Stage]], pause: bool) -> Iterator[Stage]:
    for stages in zip_longest(*jobs):
        yield from filter(None, stages)
        yield from [ReductionStage()] * pause
