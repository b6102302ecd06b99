"""Completes reductions across ranks, with the totals of all tensors packed together."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.view import Peers, View


class Totals(NamedTuple):
    """Some shards' results of one reduction. `complete` replaces them in place with those of the whole tensors."""

    # The parameters' positions, and the reduction's. Ranks agree on these, however each has bucketed its tensors.
    positions: npt.NDArray[np.int64]
    number: int
    operator: str
    peers: tuple[Peers, ...]
    values: Sequence[Tensor]  # Each is flat.


def complete(pending: Sequence[Totals]) -> None:
    """It takes one collective for each mesh axis, and a second if there is a maximum or a minimum."""
    packs: dict[tuple[Peers, torch.device, bool], list[Totals]] = {}
    for totals in sorted(pending, key=lambda each: (each.positions.min(), each.number)):
        for peers in totals.peers:
            packs.setdefault((peers, totals.values[0].device, totals.operator == "sum"), []).append(totals)
    for (peers, _, is_sum), pack in packs.items():
        numbers = np.repeat([each.number for each in pack], [len(each.values) for each in pack])
        order = np.lexsort((numbers, np.concatenate([each.positions for each in pack])))
        values = list(map(list(chain(*(each.values for each in pack))).__getitem__, order.tolist()))
        # A minimum rides along with the maxima, negated.
        minima = [list(each.values) for each in pack if each.operator == "amin"]
        for each in minima:
            torch._foreach_neg_(each)
        # In float64, so that one buffer serves every dtype, and a sum over many ranks stays accurate.
        packed = torch.cat(values).double()
        packed = _all_reduce(packed, dist.ReduceOp.SUM, peers) if is_sum else _largest(packed, peers)
        torch._foreach_copy_(values, packed.split_with_sizes(list(map(Tensor.numel, values))))
        for each in minima:
            torch._foreach_neg_(each)


def _largest(packed: Tensor, peers: Peers) -> Tensor:
    """NaN travels as a flag, because a collective's maximum may drop it."""
    largest, is_nan = _all_reduce(torch.stack([packed, packed.isnan().double()]), dist.ReduceOp.MAX, peers)
    return largest.masked_fill_(is_nan != 0, torch.nan)


def _all_reduce(packed: Tensor, operator: Any, peers: Peers) -> Tensor:
    # Peers hold the same part of every axis that the reduction keeps, so if one has no values, none has.
    if not packed.numel():
        return packed
    sent = packed if packed.device.type == peers.device_type else packed.to(peers.device_type)
    dist.all_reduce(sent, operator, peers.group)
    return sent.to(packed.device)


def gather(stack: Tensor, view: View) -> Tensor:
    """The whole tensors of a stack of shards. A sum with zeros serves any placement."""
    wholes = stack.new_zeros((len(stack), *view.whole))
    view.part_of(wholes).copy_(stack)
    for _, peers in view.splits:
        wholes = _all_reduce(wholes, dist.ReduceOp.SUM, peers)
    return wholes


def on_any_rank(holds: bool, tensors: Sequence[Any]) -> bool:
    """Whether something holds on any rank that shares a mesh with this one through `tensors`."""
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if dtensors.is_dtensor(tensor))
    joined = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    for peers in dict.fromkeys(peers for mesh in joined for peers in dtensors.peers_of(mesh).values()):
        holds = bool(_all_reduce(torch.tensor([float(holds)], device="cpu"), dist.ReduceOp.MAX, peers))
    return holds
