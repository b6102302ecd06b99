"""The tasks of parameters that have a matrix stage. These go in waves of stacks, which bound the scratch memory.

Where ranks share the work, a wave has something for each owner. It is made of positions and whole shapes alone, so all
ranks make the same waves, however each has bucketed its tensors. A wave takes one all-to-all for each mesh axis that
shards it, and another to return the results. Replicas get the results by broadcast.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch

from optdsl.runtime.backends.base import Batch
from optdsl.runtime.backends.torch.operands import stacked
from optdsl.runtime.distributed import transfer
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.placements import Home
from optdsl.runtime.plan.buckets import Bucket
from optdsl.runtime.plan.call import Command, autograd_if
from optdsl.runtime.plan.counts import Numbers
from optdsl.runtime.plan.members import Member
from optdsl.runtime.plan.stacks import Stack
from optdsl.runtime.plan.tasks import Job, Progress, Task, side_by_side

# The most elements that a rank owns in one wave, unless one parameter alone has more.
CPU_STACK_ELEMENTS = 1 << 22
GPU_STACK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class StackTask:
    """The task that calls `run` on the stacks of a wave in which the call has selected any member."""

    stacks: Sequence[Stack]
    run: Callable[[Progress, list["_Bound"]], None]

    def __call__(self, progress: Progress) -> list[Command]:
        for stack in (stacks := [each for each in self.stacks if not each.stage.is_relay]):
            if stack not in progress.stacks:
                batch = (whole := progress.batches.get(stack.bucket)) and stack.batch(whole, progress.buffer)
                progress.stacks[stack] = batch and _Bound(stack, batch, stack.numbers(batch))
        bound = [progress.stacks[stack] for stack in stacks if progress.stacks[stack]]
        return [partial(self.run, progress, bound)] if bound else []


class _Bound(NamedTuple):
    stack: Stack
    batch: Batch
    numbers: Numbers


def _is_joint(bucket: Bucket) -> bool:
    """Whether a bucket's matrix stage must keep in step with other ranks."""
    member = bucket.members[0]
    return bool(bucket.key.stage and member.home and (member.home.hops or member.view.splits))


def tasks_of(bucket: Bucket) -> list[Task]:
    """A bucket's tasks, unless they are joint. Making them starts to build any C kernels that they need."""
    key, lanes = bucket.key, range(len(bucket.members))
    if not key.stage:
        return Job(bucket, key.variant.last).tasks
    if _is_joint(bucket):
        return []
    most, tasks = max(1, _limit(key.device) // bucket.members[0].bulk), list[Task]()
    for start in lanes[::most]:
        wave = [Stack(bucket, lanes[start : start + most])]
        tasks += [*_before(wave), StackTask(wave, _compute_here), *_after(wave)]
    return tasks


def joint_tasks(buckets: Iterable[Bucket]) -> list[Task]:
    """The tasks that ranks do together. One wave travels to its owners, and another back, while a third computes."""
    waves, tasks = list(_waves(filter(_is_joint, buckets))), list[Task]()
    for sent, computed, received in zip([*waves, None, None], [None, *waves, None], [None, None, *waves], strict=True):
        tasks += [*_before(sent), StackTask(sent, _send)] if sent else []
        tasks += [StackTask(computed, _compute_own)] if computed else []
        tasks += [StackTask(received, _receive), *_after(received)] if received else []
    return tasks


def _limit(device: torch.device) -> int:
    return CPU_STACK_ELEMENTS if device.type == "cpu" else GPU_STACK_ELEMENTS


def _before(wave: Sequence[Stack]) -> Iterator[Task]:
    """The tasks that write the inputs of a wave's matrix stage."""
    jobs = [Job(stack.bucket, stack.stage.before, stack).tasks for stack in wave if stack.inputs]
    return side_by_side(jobs, pause=any(stack.bucket.key.pauses for stack in wave))


def _after(wave: Sequence[Stack]) -> Iterator[Task]:
    """The tasks that finish a wave's update from the outputs of its matrix stage."""
    # The next wave shares the scratch, so a relay's outputs are written only now.
    relays = [Job(stack.bucket, stack.stage.before, stack).tasks for stack in wave if stack.stage.is_relay]
    yield from side_by_side(relays, pause=any(stack.bucket.key.pauses for stack in wave))
    jobs = [Job(stack.bucket, stack.bucket.key.variant.last, stack).tasks for stack in wave]
    yield from side_by_side(jobs, pause=any(stack.bucket.key.pauses for stack in wave))
    if wave[0].bucket.key.rule.advances:
        yield StackTask(wave, _advance_counts)


def _waves(buckets: Iterable[Bucket]) -> Iterator[list[Stack]]:
    places = {member.position: (bucket, lane) for bucket in buckets for lane, member in enumerate(bucket.members)}
    members = sorted((bucket.members[lane] for bucket, lane in places.values()), key=attrgetter("position"))
    for team in grouped((_team(member), member) for member in members).values():
        for loads in zip_longest(*_loads(team), fillvalue=list[Member]()):
            positions, wave = sorted(each.position for load in loads for each in load), list[Stack]()
            for bucket, some in grouped(map(places.__getitem__, positions)).items():
                wave.append(Stack(bucket, some, wave[-1].end if wave else 0))
            yield wave


def _team(member: Member) -> Hashable:
    """What parameters must agree in to travel in one wave."""
    way = tuple((hop.peers, hop.axis is None) for hop in _home(member).hops)
    return way, tuple(peers for _, peers in member.view.splits), member.key.device, member.key.slots.work


def _loads(members: Sequence[Member]) -> Iterable[list[list[Member]]]:
    """For each owner, the members that it takes in each wave. Copies share the limit, as each holds all of a wave."""
    copies = math.prod(hop.peers.group.size() for hop in _home(members[0]).hops if hop.axis is None)
    limit, loads = _limit(members[0].key.device) // copies, dict[Hashable, list[list[Member]]]()
    for member in sorted(members, key=lambda each: (-_size(each), each.view.whole)):
        own = loads.setdefault(tuple(hop.owner for hop in _home(member).hops), [])
        if not own or sum(map(_size, (*own[-1], member))) > limit:
            own.append([])
        own[-1].append(member)
    return loads.values()


def _home(member: Member) -> Home:
    assert member.home
    return member.home


def _size(member: Member) -> int:
    """Estimates how many elements a member's owner holds. The estimate is the same on every rank."""
    travels = [hop.peers for hop in _home(member).hops]
    return member.bulk // math.prod(x.group.size() for _, x in member.view.splits if x not in travels)


def _alike(places: Iterable[int], numbers: Numbers) -> Iterable[list[int]]:
    """Sorts places in a batch into lists that agree in their numbers, and so can be computed together."""
    return grouped((tuple(each[at] for each in numbers.values()), at) for at in places).values()


def _compute_here(progress: Progress, bound: list[_Bound]) -> None:
    """Runs the matrix stage of a stack that needs no other rank."""
    [(stack, batch, numbers)] = bound
    count = len(batch.lanes)
    with autograd_if(stack.bucket.key.settings.differentiable):
        for places in _alike(range(count), numbers):
            chosen: Any = slice(None) if len(places) == count else places
            inputs = {name: stack.scratch(progress.buffer, name, count)[chosen] for name in stack.inputs}
            for name, value in stack.compute(batch, places, inputs, numbers).items():
                stack.scratch(progress.buffer, name, count)[chosen] = value


class _Item(NamedTuple):
    """One input or output of one parameter's matrix stage. The first three fields identify it."""

    stack: Stack
    place: int
    slot: str
    position: int
    parcel: transfer.Parcel
    shard: torch.Tensor


def _items(bound: list[_Bound], side: Literal["inputs", "outputs"]) -> list[_Item]:
    """All that travels one way in a wave, in the order of the positions, which is the same on every rank."""
    found = []
    for stack, batch, _ in bound:
        homes = {member.position: _home(member) for member in stack.members}
        for place, at in enumerate(batch.positions.tolist()):
            for slot in getattr(stack, side):
                found.append(_Item(stack, place, slot, at, homes[at].parcel, batch.tensors[slot][place]))
    return sorted(found, key=attrgetter("position"))


def _send(progress: Progress, bound: list[_Bound]) -> None:
    if items := _items(bound, "inputs"):
        pending = transfer.to_owners([item.parcel for item in items], [item.shard for item in items])
        progress.transfers[bound[0].stack] = pending


def _compute_own(progress: Progress, bound: list[_Bound]) -> None:
    """Waits for the inputs that this rank owns, runs the matrix stage on them, and starts to send the outputs back."""
    arrived = progress.transfers.pop(bound[0].stack, list)()
    wholes: dict[Hashable, Any] = dict(zip((item[:3] for item in _items(bound, "inputs")), arrived, strict=True))
    del arrived  # So that each input is freed once it has been used.
    for stack, batch, numbers in bound:
        own = {member.position for member in stack.members if _home(member).is_here}
        for places in _alike([at for at, each in enumerate(batch.positions.tolist()) if each in own], numbers):
            inputs = {name: stacked([wholes.pop((stack, at, name)) for at in places]) for name in stack.inputs}
            for name, values in stack.compute(batch, places, inputs, numbers).items():
                wholes |= {(stack, at, name): value for at, value in zip(places, values, strict=True)}
    if items := _items(bound, "outputs"):
        held = [wholes.get(item[:3]) for item in items]
        progress.transfers[bound[0].stack] = transfer.from_owners([item.parcel for item in items], held, items[0].shard)


def _receive(progress: Progress, bound: list[_Bound]) -> None:
    for item, shard in zip(_items(bound, "outputs"), progress.transfers.pop(bound[0].stack, list)(), strict=True):
        item.shard.copy_(shard)  # type: ignore[arg-type]


def _advance_counts(progress: Progress, bound: list[_Bound]) -> None:
    for stack, batch, numbers in bound:
        stack.counts.advance(batch, numbers)
