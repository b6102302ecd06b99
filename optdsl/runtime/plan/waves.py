"""The tasks of the parameters that have matrix work. They go a bounded number at a time, in waves of stacks.

Where ranks share the work, a wave has something for each owner. It is made of positions and whole shapes alone, so all
ranks make the same waves, however each has bucketed its tensors.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from optdsl.runtime.backends.base import Batch
from optdsl.runtime.backends.torch.operands import stacked
from optdsl.runtime.distributed import transfer
from optdsl.runtime.placements import Home
from optdsl.runtime.plan.buckets import Bucket
from optdsl.runtime.plan.call import Command, autograd_if
from optdsl.runtime.plan.members import Member
from optdsl.runtime.plan.stacks import Numbers, Stack
from optdsl.runtime.plan.tasks import Job, Progress, Task, side_by_side

# The most elements that a rank owns in one wave, unless one parameter alone has more.
CPU_STACK_ELEMENTS = 1 << 22
GPU_STACK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class StackTask:
    """Something that is done with those of some stacks that have gradients."""

    stacks: Sequence[Stack]
    run: Callable[[Progress, list["_Bound"]], None]

    def bind(self, progress: Progress) -> list[Command]:
        for stack in self.stacks:
            if stack not in progress.stacks:
                batch = (whole := progress.batches.get(stack.bucket)) and stack.batch(whole, progress.buffer)
                progress.stacks[stack] = batch and _Bound(stack, batch, stack.numbers(batch))
        bound = [progress.stacks[stack] for stack in self.stacks if progress.stacks[stack]]
        return [partial(self.run, progress, bound)] if bound else []


class _Bound(NamedTuple):
    stack: Stack
    batch: Batch
    numbers: Numbers


def is_joint(bucket: Bucket) -> bool:
    """Whether its matrix stage must keep in step with other ranks."""
    member = bucket.members[0]
    return bool(bucket.key.stage and member.home and (member.home.hops or member.view.splits))


def tasks_of(bucket: Bucket) -> list[Task]:
    """Making them changes no tensor, and starts to build any C kernels that they need."""
    key, lanes = bucket.key, range(len(bucket.members))
    if not key.stage:
        return Job(bucket, key.variant.last).tasks
    most = max(1, _limit(key.device) // bucket.members[0].bulk)
    waves = ([Stack(bucket, lanes[start : start + most])] for start in ([] if is_joint(bucket) else lanes[::most]))
    return [task for wave in waves for task in (*_before(wave), StackTask(wave, _compute_here), *_after(wave))]


def joint_tasks(buckets: Iterable[Bucket]) -> list[Task]:
    """One wave travels to its owners, and another back, while a third is computed."""
    waves, tasks = list(_waves(filter(is_joint, buckets))), list[Task]()
    for sent, computed, received in zip([*waves, None, None], [None, *waves, None], [None, None, *waves], strict=True):
        tasks += [*_before(sent), StackTask(sent, _send)] if sent else []
        tasks += [StackTask(computed, _compute_own)] if computed else []
        tasks += [StackTask(received, _receive), *_after(received)] if received else []
    return tasks


def _limit(device: torch.device) -> int:
    return CPU_STACK_ELEMENTS if device.type == "cpu" else GPU_STACK_ELEMENTS


def _before(wave: Sequence[Stack]) -> Iterator[Task]:
    jobs = [Job(stack.bucket, stack.stage.before, stack).tasks for stack in wave if stack.inputs]
    return side_by_side(jobs, pause=any(stack.bucket.key.pauses for stack in wave))


def _after(wave: Sequence[Stack]) -> Iterator[Task]:
    jobs = [Job(stack.bucket, stack.bucket.key.variant.last, stack).tasks for stack in wave]
    yield from side_by_side(jobs, pause=any(stack.bucket.key.pauses for stack in wave))
    yield StackTask(wave, _record)


def _waves(buckets: Iterable[Bucket]) -> Iterator[list[Stack]]:
    places = {member.position: (bucket, lane) for bucket in buckets for lane, member in enumerate(bucket.members)}
    teams: dict[Hashable, list[Member]] = {}
    for bucket, lane in map(places.__getitem__, sorted(places)):
        member = bucket.members[lane]
        way = tuple((hop.peers, hop.axis is None) for hop in _home(member).hops)
        splitters = tuple(peers for _, peers in member.view.splits)
        teams.setdefault((way, splitters, bucket.key.device, bucket.key.slots.work), []).append(member)
    for members in teams.values():
        for loads in zip_longest(*_loads(members), fillvalue=list[Member]()):
            lanes: dict[Bucket, list[int]] = {}
            for bucket, lane in map(places.__getitem__, sorted(each.position for load in loads for each in load)):
                lanes.setdefault(bucket, []).append(lane)
            wave: list[Stack] = []
            for bucket, some in lanes.items():
                wave.append(Stack(bucket, some, wave[-1].end if wave else 0))
            yield wave


def _loads(members: Sequence[Member]) -> Iterable[list[list[Member]]]:
    """For each owner, what it takes in each wave. Every copy holds a shard of all that its team takes."""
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
    """About what its owner holds, and the same on every rank."""
    travels = [hop.peers for hop in _home(member).hops]
    return member.bulk // math.prod(x.group.size() for _, x in member.view.splits if x not in travels)


def _compute_here(progress: Progress, bound: list[_Bound]) -> None:
    [(stack, batch, numbers)] = bound
    count = len(batch.lanes)
    with autograd_if(stack.bucket.key.settings.differentiable):
        for places in stack.alike(range(count), numbers):
            chosen: Any = slice(None) if len(places) == count else places
            inputs = {name: stack.scratch(progress.buffer, name, count)[chosen] for name in stack.inputs}
            for name, value in stack.compute(batch, places, inputs, numbers).items():
                stack.scratch(progress.buffer, name, count)[chosen] = value


class _Item(NamedTuple):
    """One parameter's input or output."""

    stack: Stack
    place: int
    slot: str
    parcel: transfer.Parcel
    shard: torch.Tensor


def _items(bound: list[_Bound], side: str) -> list[_Item]:
    found = []
    for stack, batch, _ in bound:
        homes = {member.position: _home(member) for member in stack.members}
        for place, position in enumerate(batch.positions.tolist()):
            items = (
                _Item(stack, place, x, homes[position].parcel, batch.tensors[x][place]) for x in getattr(stack, side)
            )
            found.append((position, list(items)))
    return [item for _, items in sorted(found, key=lambda each: each[0]) for item in items]


def _send(progress: Progress, bound: list[_Bound]) -> None:
    if items := _items(bound, "inputs"):
        pending = transfer.to_owners([item.parcel for item in items], [item.shard for item in items])
        progress.transfers[bound[0].stack] = pending


def _compute_own(progress: Progress, bound: list[_Bound]) -> None:
    arrived = progress.transfers.pop(bound[0].stack, list)()
    wholes: dict[Hashable, Any] = {
        item[:3]: whole for item, whole in zip(_items(bound, "inputs"), arrived, strict=True)
    }
    del arrived
    for stack, batch, numbers in bound:
        own = {member.position for member in stack.members if _home(member).is_here}
        for places in stack.alike([at for at, each in enumerate(batch.positions.tolist()) if each in own], numbers):
            inputs = {name: stacked([wholes.pop((stack, at, name)) for at in places]) for name in stack.inputs}
            for name, values in stack.compute(batch, places, inputs, numbers).items():
                wholes |= {(stack, at, name): value for at, value in zip(places, values, strict=True)}
    if items := _items(bound, "outputs"):
        held = [wholes.get(item[:3]) for item in items]
        progress.transfers[bound[0].stack] = transfer.from_owners([item.parcel for item in items], held, items[0].shard)


def _receive(progress: Progress, bound: list[_Bound]) -> None:
    for item, shard in zip(_items(bound, "outputs"), progress.transfers.pop(bound[0].stack, list)(), strict=True):
        item.shard.copy_(shard)  # type: ignore[arg-type]


def _record(progress: Progress, bound: list[_Bound]) -> None:
    for stack, batch, numbers in bound:
        stack.record(batch, numbers)
