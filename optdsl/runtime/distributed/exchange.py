"""Completes reductions across ranks, with the totals of all tensors packed together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.transfer import device_for, replicas
from optdsl.runtime.model import memory
from optdsl.runtime.model.view import Peers


class Totals(NamedTuple):
    """Some shards' results of one reduction. `complete` replaces them in place with those of the whole tensors."""

    # The parameters' positions, and the reduction's. Ranks agree on these, however each has bucketed its tensors.
    positions: npt.NDArray[np.int64]
    number: int
    operator: str
    peers: tuple[Peers, ...]
    values: Sequence[Tensor]  # Each is flat.


# The ranks that exchange totals, and the device that holds them.
Channel = tuple[Peers, torch.device]


class Opening(NamedTuple):
    """The first all-reduce of a step on one channel. Ranks agree on its kind and room, and should on its mark."""

    is_sum: bool
    room: int
    mark: int


class DisagreementError(RuntimeError):
    pass


_DISAGREEMENT = (
    "the ranks that share these parameters have gradients for different ones, and this rule combines their shards. "
    "Give a parameter a gradient on all of them or on none: a rank that did not use it can set zeros"
)


def complete(pending: Sequence[Totals], openings: Mapping[Channel, Opening]) -> None:
    """Completes the totals, in one collective for each mesh axis, and a second for any maxima and minima."""
    packs: dict[tuple[Channel, bool], list[Totals]] = {}
    for totals in sorted(pending, key=lambda each: (each.positions.min(), each.number)):
        for peers in totals.peers:
            packs.setdefault(((peers, totals.values[0].device), totals.operator == "sum"), []).append(totals)
    # A fault is passed along the later axes of a mesh, so that every rank hears of it.
    faults = None
    for channel, opening in openings.items():
        faults = _open(packs.pop((channel, opening.is_sum), []), channel, opening, faults)
    if faults is not None and memory.has_values(faults):
        if not faults.is_cpu:
            torch._assert_async(faults == 0, _DISAGREEMENT)
        elif faults:
            raise DisagreementError(_DISAGREEMENT)
    for ((peers, _), is_sum), pack in packs.items():
        with _packed(pack) as packed:
            packed.copy_(_combined(packed, is_sum, peers))


def _open(pack: Sequence[Totals], channel: Channel, opening: Opening, faults: Tensor | None) -> Tensor:
    """Completes `pack`, and counts the disagreements. It sends the count so far, the mark and its negation first."""
    peers, device = channel
    sent = torch.zeros(3 + opening.room, dtype=torch.float64, device=device)
    # Assigning a number to an element would copy it from the host, and wait for the device.
    for place, value in zip(sent[:3], (0 if faults is None else faults, opening.mark, -opening.mark), strict=True):
        place.fill_(value)
    with _packed(pack) as packed:
        # There is no room for a frozen parameter that was given a gradient by hand.
        if fits := len(packed) <= opening.room:
            sent[3 : 3 + len(packed)] = packed
        found = _combined(sent, opening.is_sum, peers)
        expected = opening.mark * (peers.group.size() if opening.is_sum else 1)
        faults = found[0] + ((found[1] != expected) | (found[2] != -expected))
        if fits or not faults:
            packed.copy_(found[3 : 3 + len(packed)] if fits else _combined(packed, opening.is_sum, peers))
    return faults


@contextmanager
def _packed(pack: Sequence[Totals]) -> Iterator[Tensor]:
    """Yields the totals in one buffer, and copies them back. float64 serves every dtype, and keeps sums accurate."""
    if not pack:
        yield torch.empty(0, dtype=torch.float64, device="cpu")
        return
    # A minimum rides along with the maxima, negated.
    values, minima = _in_order(pack), [list(each.values) for each in pack if each.operator == "amin"]
    for each in minima:
        torch._foreach_neg_(each)
    yield (packed := torch.cat(values).double())
    torch._foreach_copy_(values, packed.split_with_sizes(list(map(Tensor.numel, values))))
    for each in minima:
        torch._foreach_neg_(each)


def _in_order(pack: Sequence[Totals]) -> list[Tensor]:
    numbers = np.repeat([each.number for each in pack], [len(each.values) for each in pack])
    order = np.lexsort((numbers, np.concatenate([each.positions for each in pack])))
    return list(map(list(chain(*(each.values for each in pack))).__getitem__, order.tolist()))


def _combined(packed: Tensor, is_sum: bool, peers: Peers) -> Tensor:
    if is_sum:
        return _all_reduce(packed, dist.ReduceOp.SUM, peers)
    # NaN travels as a flag, because a collective's maximum may drop it.
    largest, is_nan = _all_reduce(torch.stack([packed, packed.isnan().double()]), dist.ReduceOp.MAX, peers)
    return torch.where(is_nan != 0, torch.nan, largest)


def _all_reduce(packed: Tensor, operator: Any, peers: Peers) -> Tensor:
    # Peers hold the same part of every axis that the reduction keeps, so if one has no values, none has.
    if not packed.numel():
        return packed
    sent = packed.to(device_for(peers, packed.device))
    dist.all_reduce(sent, operator, peers.group)
    return sent.to(packed.device)


def over_all_ranks(totals: Tensor, operator: str, group: Any = None) -> Tensor:
    """Combines the totals of partitions that carry no mesh, over a process group or, with None, over the world."""
    peers = replicas(dist.group.WORLD if group is None else group, totals.device)
    sign = -1.0 if operator == "amin" else 1.0
    return sign * _combined(sign * totals, operator == "sum", peers)


def on_any_rank(holds: bool, tensors: Sequence[Any]) -> bool:
    """Whether something holds on any rank that shares a mesh with this one through `tensors`."""
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if dtensors.is_dtensor(tensor))
    joined = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    for peers in dict.fromkeys(peers for mesh in joined for peers in dtensors.peers_of(mesh).values()):
        holds = bool(_all_reduce(torch.tensor([float(holds)], device="cpu"), dist.ReduceOp.MAX, peers))
    return holds
