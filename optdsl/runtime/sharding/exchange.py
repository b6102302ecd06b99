"""Completes reductions across ranks, with the totals of all tensors packed together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.launch.work import Partials
from optdsl.runtime.rule import Reduction, Round, Variant
from optdsl.runtime.sharding import dtensors
from optdsl.runtime.sharding.shard import Peers, Shard


class Total(NamedTuple):
    """One shard's result of one reduction. The exchange replaces it in place with that of the whole tensor."""

    # The parameter's position and the reduction's. Ranks agree on this, however each has bucketed its tensors.
    order: tuple[int, int]
    operator: str
    peers: tuple[Peers, ...]
    values: Tensor


# An update in progress. It pauses after each round, until its totals have been completed.
Rounds = Iterator[list[Total]]


def peers_by_reduction(variant: Variant, shards: Sequence[Shard]) -> dict[Reduction, list[tuple[Peers, ...]]]:
    """For each reduction, the ranks with which each shard must combine its total."""
    return {
        reduction: [shard.peers_for(reduction) for shard in shards]
        for each in variant.rounds
        for reduction in each.reductions
    }


def totals_of(
    each: Round, partials: Partials, positions: Sequence[int], peers: dict[Reduction, list[tuple[Peers, ...]]]
) -> list[Total]:
    """Those of a round's results that other ranks have a part of."""
    return [
        Total((positions[member], number), reduction.operator, peers[reduction][member], values)
        for number, reduction in enumerate(each.reductions)
        for member, values in partials.get(reduction.name, {}).items()
        if peers[reduction][member]
    ]


def run_together(updates: Sequence[Rounds]) -> None:
    """Each round takes one collective for each mesh axis, and a second if it has a maximum or a minimum."""
    with torch.no_grad():
        for paused in zip_longest(*updates, fillvalue=()):
            packs: dict[tuple[Peers, torch.device, bool], list[Total]] = {}
            for total in sorted((total for totals in paused for total in totals), key=attrgetter("order")):
                for peers in total.peers:
                    packs.setdefault((peers, total.values.device, total.operator == "sum"), []).append(total)
            for (peers, _, is_sum), totals in packs.items():
                (_add_up if is_sum else _find_extremes)(totals, peers)


def _add_up(totals: Sequence[Total], peers: Peers) -> None:
    values = [total.values for total in totals]
    _unpack(_all_reduce(_pack(values), dist.ReduceOp.SUM, peers), values)


def _find_extremes(totals: Sequence[Total], peers: Peers) -> None:
    """A minimum rides along negated. NaN travels as a flag, because a collective's maximum may drop it."""
    values = [total.values for total in totals]
    minima = [total.values for total in totals if total.operator == "amin"]
    for each in minima:
        each.neg_()
    packed = _pack(values)
    largest, is_nan = _all_reduce(torch.stack([packed, packed.isnan().double()]), dist.ReduceOp.MAX, peers)
    _unpack(largest.masked_fill_(is_nan != 0, torch.nan), values)
    for each in minima:
        each.neg_()


def _pack(values: Sequence[Tensor]) -> Tensor:
    """In float64, so that one buffer serves every dtype, and a sum over many ranks stays accurate."""
    return torch.cat([each.reshape(-1) for each in values]).double()


def _unpack(packed: Tensor, values: list[Tensor]) -> None:
    parts = packed.split([each.numel() for each in values])
    torch._foreach_copy_(values, [part.view(each.shape) for part, each in zip(parts, values, strict=True)])


def _all_reduce(packed: Tensor, operator: Any, peers: Peers) -> Tensor:
    # Peers hold the same part of every axis that the reduction keeps, so if one has no values, none has.
    if not packed.numel():
        return packed
    sent = packed if packed.device.type == peers.device_type else packed.to(peers.device_type)
    dist.all_reduce(sent, operator, peers.group)
    return sent.to(packed.device)


def gather(stack: Tensor, shards: Sequence[Shard]) -> Tensor:
    """The whole tensors of a stack of shards that are split alike. A sum with zeros serves any placement."""
    wholes = stack.new_zeros((len(shards), *shards[0].whole))
    for shard, whole, part in zip(shards, wholes, stack, strict=True):
        shard.cut_from(whole).copy_(part)
    for _, peers in shards[0].cuts:
        wholes = _all_reduce(wholes, dist.ReduceOp.SUM, peers)
    return wholes


def on_any_rank(holds: bool, tensors: Sequence[Any]) -> bool:
    """Whether something holds on any rank that shares a mesh with this one through `tensors`."""
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if dtensors.is_dtensor(tensor))
    joined = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    for peers in dict.fromkeys(peers for mesh in joined for peers in dtensors.peers_of(mesh).values()):
        holds = bool(_all_reduce(torch.tensor([float(holds)], device="cpu"), dist.ReduceOp.MAX, peers))
    return holds
