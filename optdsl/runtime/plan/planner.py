"""The plan of a whole optimizer. It is cached: each step checks its tensors, and plans again those that changed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np
import torch

from optdsl.runtime.backends.base import Batch
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import is_capturing
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan import fingerprint
from optdsl.runtime.plan.agreement import agreement_of
from optdsl.runtime.plan.buckets import Bucket, read
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import BucketKey, Member, assign, sharing_memory
from optdsl.runtime.plan.stages import Stage, Step, in_order
from optdsl.runtime.plan.waves import StackStage, joint_stages, stages_of
from optdsl.runtime.state.allocation import Allocator, new_states


class Plan:
    """Its members are the parameters that have had a gradient. A step runs it on those that have one now."""

    def __init__(self, rule: Rule, inputs: Inputs, members: Mapping[int, Member], earlier: Plan | None = None) -> None:
        """It takes over the buckets of an `earlier` plan that have stayed the same."""
        self._outline, self.members = _outline(inputs), members
        self._is_unplanned = np.ones(len(inputs.params), np.bool_)
        self._is_unplanned[list(members)] = False
        self._overlapping = sharing_memory(inputs, members)
        known = {bucket.key: (bucket, stages) for bucket, stages in earlier._stages.items()} if earlier else {}
        self._stages: dict[Bucket, list[Stage]] = {}
        for key, alike in _by_key(members[position] for position in sorted(members)).items():
            bucket, stages = known.get(key, (None, []))
            if bucket is None or list(map(id, bucket.members)) != list(map(id, alike)):
                stages = stages_of(bucket := Bucket(key, alike))
            self._stages[bucket] = stages
        agreement = agreement_of(rule, inputs)
        turns = dict(reversed(self._stages.items())) if inputs.undoes and self._overlapping else self._stages
        self.stages = [*in_order(turns, agreement), *joint_stages(self._stages)]
        self.communicates = agreement is not None
        self._buffer_sizes: dict[Hashable, int] = {}
        for stack in (each for stage in self.stages if isinstance(stage, StackStage) for each in stage.stacks):
            for name in stack.buffers.values():
                self._buffer_sizes[name] = max(stack.end, self._buffer_sizes.get(name, 0))

    def prepare(self, rule: Rule, inputs: Inputs, failures: Collection[Hashable]) -> tuple[Plan, Step]:
        """Itself or its successor, and the step's checked tensors. State that is needed is staged in `inputs`."""
        plan = self if self._outline == _outline(inputs) else Plan(rule, inputs, self._unmoved(inputs), self)
        batches, stale = plan._gather(inputs)
        for _ in range(3):
            if stale:
                inputs.groups = list(map(dict, inputs.groups))  # Another thread may be changing them.
                plan = Plan(rule, inputs, plan._planned_again(rule, inputs, stale, failures), plan)
                batches, stale = plan._gather(inputs)
        if stale:
            raise RuntimeError(f"{inputs.label(stale[0])} or its group changed while its step was being planned")
        if is_capturing() and not all(bucket.key.capturable for bucket in batches):
            raise RuntimeError("a CUDA graph can capture step() only with capturable=True, and on a GPU")
        return plan, Step(inputs, batches, plan._buffer_sizes)

    @property
    def lacks_state(self) -> bool:
        """If so, it can't tell when that state appears, and serves one call only."""
        return any(bucket.key.lacks_state for bucket in self._stages)

    def without(self, rule: Rule, inputs: Inputs, build: Hashable) -> Plan:
        """The plan of the members that don't need these kernels."""
        return Plan(rule, inputs, {at: each for at, each in self.members.items() if each.key.build != build}, self)

    def _gather(self, inputs: Inputs) -> tuple[dict[Bucket, Batch], list[int]]:
        batches, stale = {}, (inputs.present & self._is_unplanned).nonzero()[0].tolist()
        if contested := [at for at in self._overlapping if inputs.present[at]]:
            shared = sharing_memory(inputs, contested)
            stale += [at for at in contested if self.members[at].shares_memory != (at in shared)]
        for bucket in self._stages:
            if len(lanes := inputs.present[bucket.positions].nonzero()[0]):
                if isinstance(found := bucket.gather(inputs, lanes), Batch):
                    batches[bucket] = found
                else:
                    stale += found
        return batches, stale

    def _unmoved(self, inputs: Inputs) -> dict[int, Member]:
        """The members that are still at their positions, and in their groups."""
        kind, ids, _ = self._outline
        same = (at for at, (old, new) in enumerate(zip(ids, inputs.ids, strict=False)) if old == new)
        kept = (self.members[at] for at in same if at in self.members and kind == _outline(inputs)[0])
        return {each.position: each for each in kept if each.group == inputs.group_of(each.position)}

    def _planned_again(
        self, rule: Rule, inputs: Inputs, stale: list[int], failures: Collection[Hashable]
    ) -> dict[int, Member]:
        members, shared = dict(self.members), sharing_memory(inputs, inputs.present.nonzero()[0].tolist())
        # Each listing of a parameter that is listed twice must find the same state.
        positions = {*stale, *shared}
        planned = list(assign(rule, inputs, sorted(positions), shared, failures))
        stage_state(inputs, planned)
        for key, alike in _by_key(planned).items():
            found = read(key, [each.position for each in alike], inputs, fingerprint.reader(key.is_addressed))
            assert found is not None
            for at, (member, fingerprints) in enumerate(zip(alike, found.fingerprints.T.tolist(), strict=True)):
                placings = tuple(each[at] for each in found.placings)
                members[member.position] = member._replace(fingerprints=tuple(fingerprints), placings=placings)
        return members


def stage_state(inputs: Inputs, members: Iterable[Member], as_template: bool = False) -> None:
    """Allocates and converts the state that these need. A template can take float32 state from a checkpoint."""
    capturing = is_capturing()
    for member in members:
        position, key, param = member.position, member.key, inputs.params[member.position]
        old, label, wanted = inputs.state_of(position), inputs.label(position), [*key.owned, *key.kept]
        if old:
            with torch.set_grad_enabled(key.settings.differentiable):
                new = Allocator(param, label, key.slots, member.placements).complete(old, wanted)
        else:
            [new] = new_states([key.slots.step, *wanted], member.placements, [param])
        inputs.creates_state |= key.keeps_state and not new.keys() <= old.keys()
        if capturing and key.keeps_state and any(value is not old.get(name) for name, value in new.items()):
            raise RuntimeError(
                f"the state of {label} would be created inside a CUDA graph, and reset by every replay: "
                "call preinitialize(), or take a step, before capture"
            )
        if as_template and key.settings.state_dtype is None:
            new = {name: value.float() if value.dtype == torch.bfloat16 else value for name, value in new.items()}
        inputs.stage(position, key.slots, new, key.keeps_state)


def _outline(inputs: Inputs) -> tuple[Hashable, list[int], list[int]]:
    return (len(memory.plain_types), inputs.waits, inputs.undoes), inputs.ids, inputs.group_starts


def _by_key(members: Iterable[Member]) -> dict[BucketKey, list[Member]]:
    alike: dict[BucketKey, list[Member]] = {}
    for member in members:
        alike.setdefault(member.key, []).append(member)
    return alike
