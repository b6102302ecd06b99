"""Brings whole tensors to the one rank that owns each, and takes them back, one axis of the mesh after another.

The tensors of one call pass through the same process groups in the same order, and all of those ranks make the call.
It returns a function that waits for the last collective, so that other work can overlap that one.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.view import Peers, Shape

# What this rank holds of each tensor, if anything.
Held = list[Tensor | None]
Pending = Callable[[], Held]


class Hop(NamedTuple):
    """One leg of a tensor's way from `owner` to `peers`, who split it along `axis`, or with None each get it all."""

    peers: Peers
    axis: int | None
    owner: int

    @property
    def is_owner(self) -> bool:
        return bool(self.peers.group.rank() == self.owner)

    def piece(self, shape: Shape, rank: int) -> Shape:
        if self.axis is None:
            return shape
        length = dtensors.chunk_of(shape[self.axis], self.peers.group.size(), rank)[1]
        return *shape[: self.axis], length, *shape[self.axis + 1 :]

    def cut(self, tensor: Tensor, rank: int) -> Tensor:
        assert self.axis is not None
        return tensor.narrow(self.axis, *dtensors.chunk_of(tensor.shape[self.axis], self.peers.group.size(), rank))


class Parcel(NamedTuple):
    """The shape that the owner holds, and the hops from there to every rank."""

    shape: Shape
    hops: tuple[Hop, ...]

    def reaches(self, at: int) -> bool:
        """Whether this rank's peers in hop `at` carry the parcel, which they do if later hops fan out from them."""
        return all(hop.is_owner for hop in self.hops[at + 1 :])

    def piece(self, at: int, rank: int) -> Shape:
        """The shape that one of the ranks of hop `at` holds after that hop."""
        shape = self.shape
        for hop in self.hops[:at]:
            shape = hop.piece(shape, hop.peers.group.rank())
        return self.hops[at].piece(shape, rank)


def to_owners(parcels: Sequence[Parcel], shards: Sequence[Tensor]) -> Pending:
    """Starts to gather each tensor on its owner. The shards may be overwritten as soon as this returns."""
    splits = [at for at, hop in enumerate(parcels[0].hops) if hop.axis is not None]
    held: Held = (
        list(shards) if splits else [x.clone() if p.reaches(-1) else None for p, x in zip(parcels, shards, strict=True)]
    )
    pending: Pending = held.copy
    for at in reversed(splits):
        pending = _gather(parcels, pending(), at, like=shards[0])
    return pending


def from_owners(parcels: Sequence[Parcel], wholes: Held, like: Tensor) -> Pending:
    """Starts to send each rank its part of each tensor, in the dtype and on the device of `like`."""
    pending: Pending = wholes.copy
    for at in range(len(parcels[0].hops)):
        pending = _scatter(parcels, pending(), at, like)
    return pending


def _by_owner(parcels: Sequence[Parcel], at: int) -> list[list[int]]:
    """For each rank of hop `at`, the numbers of the parcels that it owns and that the hop carries."""
    numbers: list[list[int]] = [[] for _ in range(parcels[0].hops[at].peers.group.size())]
    for number, parcel in enumerate(parcels):
        if parcel.reaches(at):
            numbers[parcel.hops[at].owner].append(number)
    return numbers


def _gather(parcels: Sequence[Parcel], held: Sequence[Any], at: int, like: Tensor) -> Pending:
    peers, numbers = parcels[0].hops[at].peers, _by_owner(parcels, at)
    if not any(numbers):
        return lambda: [None] * len(parcels)
    mine = numbers[peers.group.rank()]
    expected = [[parcels[number].piece(at, rank) for number in mine] for rank in range(len(numbers))]
    wait = _all_to_all(peers, [[held[number] for number in each] for each in numbers], expected, like)

    def finish() -> Held:
        pieces = dict(zip(mine, zip(*wait(), strict=True), strict=True))
        return [torch.cat(pieces[n], p.hops[at].axis or 0) if n in pieces else None for n, p in enumerate(parcels)]

    return finish


def _scatter(parcels: Sequence[Parcel], held: Sequence[Any], at: int, like: Tensor) -> Pending:
    (peers, axis, _), numbers = parcels[0].hops[at], _by_owner(parcels, at)
    if not any(numbers):
        return lambda: [None] * len(parcels)
    mine = numbers[own := peers.group.rank()]
    expected = [[parcels[number].piece(at, own) for number in each] for each in numbers]
    if axis is None:
        wait = _broadcasts(peers, [held[number] for number in mine], expected, like)
    else:
        sent = [[parcels[number].hops[at].cut(held[number], rank) for number in mine] for rank in range(len(numbers))]
        wait = _all_to_all(peers, sent, expected, like)
    return lambda: list(map(dict(zip(chain(*numbers), chain(*wait()), strict=True)).get, range(len(parcels))))


_Received = Callable[[], list[list[Tensor]]]


def _all_to_all(peers: Peers, sent: list[list[Tensor]], expected: list[list[Shape]], like: Tensor) -> _Received:
    """Starts to send each rank its list of tensors, and to receive those of the `expected` shapes from each."""
    counts = [sum(map(Tensor.numel, each)) for each in sent], [sum(map(math.prod, each)) for each in expected]
    outgoing, incoming = _packed(list(chain(*sent)), peers, like), _room(sum(counts[1]), peers, like)
    work = dist.all_to_all_single(incoming, outgoing, counts[1], counts[0], peers.group, async_op=True)
    return _receiver([work], incoming.split(counts[1]), expected, like)


def _broadcasts(peers: Peers, sent: list[Tensor], expected: list[list[Shape]], like: Tensor) -> _Received:
    buffers = [
        _packed(sent, peers, like) if rank == peers.group.rank() else _room(sum(map(math.prod, shapes)), peers, like)
        for rank, shapes in enumerate(expected)
    ]
    works = [
        dist.broadcast(x, group=peers.group, group_src=at, async_op=True) for at, x in enumerate(buffers) if len(x)
    ]
    return _receiver(works, buffers, expected, like)


def _receiver(works: Sequence[Any], buffers: Sequence[Tensor], expected: list[list[Shape]], like: Tensor) -> _Received:
    def wait() -> list[list[Tensor]]:
        for work in works:
            work.wait()
        return [_unpacked(each.to(like.device), shapes) for each, shapes in zip(buffers, expected, strict=True)]

    return wait


def replicas(group: Any, device: torch.device) -> Peers:
    """The ranks of a group. They send tensors from `device`, unless the group has no back end for its type."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return Peers(group, device.type if device.type in served else served[0])


def device_for(peers: Peers, held_on: torch.device) -> torch.device:
    """Where a tensor has to be for `peers` to send it. A group may be bound to a GPU other than the current one."""
    if held_on.type == peers.device_type:
        return held_on
    bound: torch.device | None = peers.group.bound_device_id
    return bound if bound is not None and bound.type == peers.device_type else torch.device(peers.device_type)


def _room(count: int, peers: Peers, like: Tensor) -> Tensor:
    return like.new_empty(count, device=device_for(peers, like.device))


def _packed(tensors: Sequence[Tensor], peers: Peers, like: Tensor) -> Tensor:
    packed = _room(sum(map(Tensor.numel, tensors)), peers, like)
    for place, tensor in zip(_unpacked(packed, [each.shape for each in tensors]), tensors, strict=True):
        place.copy_(tensor)
    return packed


def _unpacked(packed: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    parts = packed.split_with_sizes(list(map(math.prod, shapes)))
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
