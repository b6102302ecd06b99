"""Completes tensors that every rank holds, and of which each rank has written only its own rows.

The rows travel in waves through a small buffer, which has a lane for each rank. The tensors of one call must have the
same shapes and order on all ranks. A wave takes one all-gather on GPUs, one barrier where CPU ranks share the buffer's
memory, and otherwise one send to each other rank. So the number of collectives follows the bytes, and not the tensors.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle, groupby
from operator import add, mul
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import neighbours
from optdsl.runtime.distributed.exchange import DisagreementError
from optdsl.runtime.distributed.transfer import device_for
from optdsl.runtime.model.view import Peers, Shape

# The size of the buffer for one wave. There are two such buffers.
CPU_WAVE_BYTES = 1 << 25
GPU_WAVE_BYTES = 1 << 26
_TAG = 0x0D51  # Keeps these messages apart from any that the user's own code sends.


def gather_rows(tensors: Sequence[Tensor], rows: Iterable[int], peers: Peers) -> None:
    """Fills in the other ranks' rows of tensors that have one dtype and one device. No Python runs for each.

    `rows` tells how many rows of each tensor the ranks have in turn, until they run out.
    """
    first, group, ranks = tensors[0], peers.group, peers.group.size()
    device = device_for(peers, first.device)
    size = CPU_WAVE_BYTES if device.type == "cpu" else GPU_WAVE_BYTES
    layouts = tuple(zip(map(Tensor.size, tensors), map(Tensor.stride, tensors), rows, strict=True))
    waves = _waves(layouts, size // (ranks * first.itemsize), ranks, group.rank())

    is_gloo = device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group)
    shared = neighbours.shared_buffers(group, size) if is_gloo else None
    longest = ranks * first.itemsize * max(wave.lane for wave in waves)
    buffers = shared or cycle([torch.empty(longest, dtype=torch.uint8, device=device) for _ in waves[:2]])
    # gloo's all-gather copies everything twice more, while its sends read and write where they are told to.
    start = _meet if shared else _send_to_all if is_gloo else _all_gather

    under_way: deque[tuple[list[Any], _Copies, Tensor]] = deque()
    for wave, buffer in zip(waves, buffers, strict=False):
        lanes = buffer[: ranks * wave.lane * first.itemsize].view(ranks, -1)
        wave.own.run(tensors, values := lanes.view(first.dtype), into_buffer=True)
        under_way.append((start(lanes, group), wave.others, values))
        # A wave travels while the next is packed and the last is unpacked. One in shared memory has arrived already.
        while len(under_way) > (0 if shared or wave is waves[-1] else 1):
            works, copies, values = under_way.popleft()
            for work in works:
                work.wait()
            copies.run(tensors, values, into_buffer=False)


class _Copies(NamedTuple):
    """Pairs of views, one of a tensor and one of the buffer. Each field has an item for each pair."""

    numbers: Sequence[int] = ()
    sizes: Sequence[Shape] = ()
    strides: Sequence[Shape] = ()
    offsets: Sequence[int] = ()
    buffer_strides: Sequence[Shape] = ()
    buffer_offsets: Sequence[int] = ()

    def run(self, tensors: Sequence[Tensor], buffer: Tensor, into_buffer: bool) -> None:
        if chosen := list(map(tensors.__getitem__, self.numbers)):
            offsets = map(add, map(Tensor.storage_offset, chosen), self.offsets)
            parts = list(map(Tensor.as_strided, chosen, self.sizes, self.strides, offsets))
            buffer_offsets = map(int(buffer.storage_offset()).__add__, self.buffer_offsets)
            places = list(map(buffer.as_strided, self.sizes, self.buffer_strides, buffer_offsets))
            torch._foreach_copy_(*((places, parts) if into_buffer else (parts, places)))


class _Wave(NamedTuple):
    lane: int  # The elements in each rank's lane.
    own: _Copies
    others: _Copies


class _Piece(NamedTuple):
    """The same box in every rank's part of one tensor, and where it starts in each lane."""

    number: int
    corner: Shape
    shape: Shape
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)


# A tensor's shape and strides, and how many of its rows a rank has.
_Layout = tuple[Shape, Shape, int]


@lru_cache(maxsize=32)
def _waves(layouts: tuple[_Layout, ...], room: int, ranks: int, own: int) -> list[_Wave]:
    """Lays the ranks' parts out in waves, each of which takes at most `room` elements from a rank."""
    waves: list[list[_Piece]] = []
    for number, (whole, _, rows) in enumerate(layouts):
        for corner, shape in _boxes((rows, *whole[1:]), -(-room // 4)):  # Small boxes leave little of a wave empty.
            if not waves or waves[-1][-1].end + math.prod(shape) > room:
                waves.append([])
            waves[-1].append(_Piece(number, corner, shape, waves[-1][-1].end if waves[-1] else 0))

    def copies(wave: list[_Piece], *runs: range) -> _Copies:
        pairs = (x for piece in wave for run in runs for x in _pairs(piece, layouts[piece.number], wave[-1].end, run))
        return _Copies(*zip(*pairs, strict=True))

    others = range(own), range(own + 1, ranks)
    return [_Wave(wave[-1].end, copies(wave, range(own, own + 1)), copies(wave, *others)) for wave in waves]


def _boxes(shape: Shape, room: int) -> Iterator[tuple[Shape, Shape]]:
    """Divides a shape into boxes of at most `room` elements, and gives the first corner and the shape of each."""
    if rows := room // math.prod(shape[1:]):
        for at in range(0, shape[0], rows):
            yield (at, *[0] * len(shape[1:])), (min(rows, shape[0] - at), *shape[1:])
        return
    for at in range(shape[0]):
        yield from (((at, *corner), (1, *inner)) for corner, inner in _boxes(shape[1:], room))


def _pairs(piece: _Piece, layout: _Layout, lane: int, ranks: range) -> Iterator[tuple[Any, ...]]:
    """The rows of `_Copies` for these ranks' boxes. Ranks that have all of the box share one, however many they are."""
    (whole, strides, rows), shape = layout, piece.shape
    packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    for height, alike in groupby(ranks, lambda rank: min(whole[0] - rank * rows - piece.corner[0], shape[0])):
        if height > 0:
            first, *rest = alike
            offset = first * rows * strides[0] + sum(map(mul, piece.corner, strides))
            sizes, steps = (1 + len(rest), height, *shape[1:]), (rows * strides[0], *strides)
            yield piece.number, sizes, steps, offset, (lane, *packed), first * lane + piece.start


def _meet(lanes: Tensor, group: Any) -> list[Any]:
    """A barrier for ranks that share the buffer. It is quicker than gloo's, and compares which bytes each has used."""
    places = torch.tensor([[lanes.storage_offset(), lanes.numel()]] * len(lanes), device="cpu")
    for work in _send_to_all(places, group):
        work.wait()
    if (places != places[0]).any():
        neighbours.forget(group)
        raise DisagreementError(
            "the ranks were not gathering the same rows, as happens after some of them have been interrupted. "
            "If this was a step or a method, their weights now differ: load a checkpoint"
        )
    return []


def _send_to_all(lanes: Tensor, group: Any) -> list[Any]:
    """Starts to send this rank's lane to each other rank, and to receive theirs."""
    own = group.rank()
    others = [(own + step) % len(lanes) for step in range(1, len(lanes))]
    receives = [dist.irecv(lanes[at], group=group, tag=_TAG, group_src=at) for at in others]
    return receives + [dist.isend(lanes[own], group=group, tag=_TAG, group_dst=at) for at in others]


def _all_gather(lanes: Tensor, group: Any) -> list[Any]:
    """Starts an all-gather whose input is its own lane of the output, which NCCL does with no copy."""
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 has renamed it.
    return [gather(lanes.view(-1), lanes[group.rank()], group, async_op=True)]
