"""Arranges a rule's parameters in buckets. Each call checks their tensors, and plans again those that have changed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from optdsl.runtime.backends.base import Batch
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import is_capturing
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.placements import Placements
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.agreement import agreement_of
from optdsl.runtime.plan.buckets import Bucket, Lanes, picker, read
from optdsl.runtime.plan.call import autograd_if
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey
from optdsl.runtime.plan.members import Member, assign, sharing_memory
from optdsl.runtime.plan.stacks import Buffer
from optdsl.runtime.plan.tasks import PublishTask, Task, in_order
from optdsl.runtime.plan.waves import StackTask, joint_tasks, tasks_of
from optdsl.runtime.state.allocation import Allocator, new_states

_FEW = 1024


class Arrangement:
    """The buckets of the parameters that have been selected so far, and their tasks in order."""

    def __init__(
        self, rule: Rule, inputs: Inputs, members: Mapping[int, Member], earlier: Arrangement | None = None
    ) -> None:
        """Takes over the buckets of an `earlier` arrangement that have stayed the same."""
        self._outline, self.members = _outline(inputs), members
        self._overlapping = sharing_memory(inputs, members)
        known = {bucket.key: (bucket, tasks) for bucket, tasks in earlier._tasks.items()} if earlier else {}
        self._tasks: dict[Bucket, list[Task]] = {}
        for key, alike in _by_key(map(members.__getitem__, sorted(members))).items():
            bucket, tasks = known.get(key, (None, []))
            if bucket is None or list(map(id, bucket.members)) != list(map(id, alike)):
                tasks = tasks_of(bucket := Bucket(key, alike))
            self._tasks[bucket] = tasks
        agreement = agreement_of(rule, inputs)
        turns = dict(reversed(self._tasks.items())) if inputs.undoes and self._overlapping else self._tasks
        self.tasks = [*in_order(turns, agreement), *joint_tasks(self._tasks), PublishTask()]
        self.communicates = agreement is not None
        # If a bucket does without a state, it can't tell when that appears, and so serves one call only.
        self.lasts = not any(bucket.key.lacks_state for bucket in self._tasks)
        # Whether it holds little memory, and none on a device.
        self.is_light = len(members) <= _FEW and all(bucket.key.is_on_host for bucket in self._tasks)
        self.buffer_sizes: dict[Buffer, int] = {}
        for stack in (stack for task in self.tasks if isinstance(task, StackTask) for stack in task.stacks):
            for name in stack.buffers.values():
                self.buffer_sizes[name] = max(stack.end, self.buffer_sizes.get(name, 0))
        # The last call's mask, with the lanes that it selects, and the positions that it selects in no bucket.
        self._last: tuple[bytes | None, list[tuple[Bucket, Lanes]], list[int]] = None, [], []

    def gather(self, inputs: Inputs) -> tuple[dict[Bucket, Batch], list[int]]:
        """The checked tensors of each bucket that has any selected, and the positions that must be planned again."""
        if inputs.mask != self._last[0]:
            present = inputs.present
            selected = [(bucket, lanes) for bucket in self._tasks if (lanes := bucket.select(present))]
            unplanned = inputs.positions if len(self.members) < len(inputs.params) else []
            self._last = inputs.mask, selected, list(filterfalse(self.members.__contains__, unplanned))
        batches, stale, inputs.additions = {}, self._last[2].copy(), []
        if self._overlapping:
            shared = sharing_memory(inputs, contested := [at for at in self._overlapping if inputs.mask[at]])
            stale += [at for at in contested if self.members[at].shares_memory != (at in shared)]
        for bucket, lanes in self._last[1]:
            if isinstance(found := bucket.gather(inputs, lanes), Batch):
                batches[bucket] = found
            else:
                stale += found
        return batches, stale

    def hand_over(self, members: Mapping[int, Member]) -> None:
        """Has the buckets of an arrangement that nobody uses take on other members, if those equal its own."""
        for bucket in self._tasks if members == self.members else ():
            bucket.take([members[each.position] for each in bucket.members])

    def serves(self, inputs: Inputs) -> bool:
        """Whether the parameters are the same ones, in the same groups."""
        return self._outline == _outline(inputs)

    def unmoved(self, inputs: Inputs) -> dict[int, Member]:
        """The members that are still at their positions, and in their groups."""
        kind, ids, _ = self._outline
        same = (at for at, (old, new) in enumerate(zip(ids, inputs.ids, strict=False)) if old == new)
        kept = (self.members[at] for at in same if at in self.members and kind == _outline(inputs)[0])
        return {each.position: each for each in kept if each.group == inputs.group_of(each.position)}


def planned(rule: Rule, inputs: Inputs, stale: list[int], failures: Collection[Hashable]) -> dict[int, Member]:
    """New members for the `stale` positions. The state that they need is staged in `inputs`."""
    shared, members = sharing_memory(inputs, inputs.positions), {}
    # Each listing of a parameter that is listed twice must find the same state.
    assigned = list(assign(rule, inputs, sorted({*stale, *shared}), shared, failures))
    stage_state(inputs, assigned)
    for key, alike in _by_key(assigned).items():
        found = read(key, picker([each.position for each in alike]), inputs, fingerprint.reader(key.is_addressed))
        assert found is not None
        for at, (member, fingerprints) in enumerate(zip(alike, found.fingerprints().T.tolist(), strict=True)):
            member.fingerprints, member.placings = fingerprints, [each[at] for each in found.placings]
            members[member.position] = member
    return members


def stage_state(inputs: Inputs, members: Sequence[Member]) -> None:
    """Allocates and converts the state that these members need. It is not yet put in the optimizer."""
    is_captured, first = is_capturing(), _first_states(inputs, members)
    for member in members:
        position, key, old = member.position, member.key, inputs.state_of(member.position)
        if old:
            allocator = Allocator(inputs.params[position], inputs.label(position), key.slots, member.placements)
            with autograd_if(key.settings.differentiable):
                new = allocator.complete(old, [*key.owned, *key.kept])
        else:
            new = first[position]
        inputs.creates_state |= key.keeps_state and not new.keys() <= old.keys()
        if is_captured and key.keeps_state and any(value is not old.get(name) for name, value in new.items()):
            raise RuntimeError(
                f"the state of {inputs.label(position)} would be created inside a CUDA graph, and reset by every "
                "replay: call preinitialize(), or take a step, before capture"
            )
        inputs.stage(position, key.slots, new, key.keeps_state)


def _first_states(inputs: Inputs, members: Iterable[Member]) -> dict[int, dict[str, Any]]:
    """The new state of each member that has none, by position. Members that are alike get theirs together."""
    alike: dict[tuple[BucketKey, Placements], list[int]] = {}
    for member in members:
        if not inputs.state_of(member.position):
            alike.setdefault((member.key, member.placements), []).append(member.position)
    first: dict[int, dict[str, Any]] = {}
    for (key, placements), positions in alike.items():
        params = list(map(inputs.params.__getitem__, positions))
        first |= zip(positions, new_states([key.slots.step, *key.owned, *key.kept], placements, params), strict=True)
    return first


def _outline(inputs: Inputs) -> tuple[Hashable, list[int], list[int]]:
    return (len(memory.plain_types), inputs.waits, inputs.undoes), inputs.ids, inputs.group_starts


def _by_key(members: Iterable[Member]) -> dict[BucketKey, list[Member]]:
    alike: dict[BucketKey, list[Member]] = {}
    for member in members:
        alike.setdefault(member.key, []).append(member)
    return alike
