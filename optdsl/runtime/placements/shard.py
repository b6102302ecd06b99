"""A DTensor's shard. Its states are DTensors too, split wherever they share an axis with the parameter."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.transfer import Hop, Parcel, to_owners
from optdsl.runtime.model.options import Group
from optdsl.runtime.model.view import Shape, View
from optdsl.runtime.placements.base import Home, Outline, Placement, Placements, Sharers, check_shape


class Shard(Placement):
    opens = True

    @classmethod
    def chosen(cls, so_far: Placements, param: Tensor, group: Group, process_group: Any) -> Placements:
        return Placements(shard := cls(dtensors.local(param).device), shard) if dtensors.is_dtensor(param) else so_far

    def view(self, param: Any, label: str) -> View:
        if not dtensors.is_dtensor(param):
            return super().view(param, label)
        view = dtensors.locate(tuple(param.shape), param.device_mesh, param.placements, label)
        if (held := tuple(dtensors.local(param).shape)) != view.shape:
            raise RuntimeError(
                f"{label} has shape {view.whole} and is placed as {param.placements}, "
                f"so this rank should hold a shard of shape {view.shape}, but it holds {held}"
            )
        return view

    @classmethod
    def check_gradient(cls, param: Any, grad: Any, label: str, differentiable: bool) -> None:
        if dtensors.is_dtensor(param) != dtensors.is_dtensor(grad):
            raise RuntimeError(f"of {label} and its gradient, only one is a DTensor")
        if not dtensors.is_dtensor(param):
            return
        if grad.device_mesh != param.device_mesh:
            raise RuntimeError(f"{label} is on {param.device_mesh}, but its gradient is on {grad.device_mesh}")
        if not dtensors.placed_alike(grad, param.device_mesh, param.placements):
            raise RuntimeError(
                f"{label} is placed as {param.placements}, but its gradient as {grad.placements}: "
                "before the step, set param.grad = param.grad.redistribute(placements=param.placements)"
            )
        if dtensors.local(grad).layout != torch.strided:
            raise RuntimeError(f"{label} is a DTensor with a sparse gradient, which is not supported")
        if differentiable:
            raise RuntimeError(f"{label} is a DTensor, which differentiable=True does not support")

    def sharers(self, param: Any, process_group: Any) -> Sharers:
        if param.device_mesh.get_coordinate() is None:
            return []
        peers, placements = dtensors.peers_of(param.device_mesh), param.placements
        order = (at for at in dtensors.order_of_splits(placements) if at in peers)
        sharers = ((peers[at], dtensors.split_axis(placements[at], param.ndim)) for at in order)
        return sorted(sharers, key=lambda each: each[1] is None)

    def open(self, stored: list[Any]) -> tuple[list[Tensor], list[Any]] | None:
        """Reads private attributes, because DTensor's methods would run Python for each tensor in each step."""
        if not all(issubclass(each, dtensors.api().DTensor) for each in set(map(type, stored))):
            return None
        return list(map(attrgetter("_local_tensor"), stored)), list(map(attrgetter("_spec"), stored))

    def after_write(self, params: Iterable[Tensor]) -> None:
        """Tells autograd of the write, since it may have saved the DTensor rather than its local tensor."""
        torch.autograd.graph.increment_version(list(params))

    def wrap(self, part: Tensor, param: Any, outline: Outline) -> Any:
        if not dtensors.is_dtensor(param):
            return part
        return dtensors.placed(part, outline.shape, param.device_mesh, _placements(param, outline), outline.strides)

    def part_of(self, value: Tensor, param: Any, outline: Outline, what: str) -> Any:
        if not dtensors.is_dtensor(param):
            return value
        check_shape(value, outline.shape, what)
        return dtensors.own_part(value, param.device_mesh, _placements(param, outline), what)

    def from_owner(self, param: Any, home: Home, whole: Shape, value: Tensor) -> Any:
        parcel, placements = _way_to_checkpoint(param, home, whole)
        return dtensors.placed(home.sent_out(parcel, value), whole, param.device_mesh, placements)

    def to_owner(self, param: Any, home: Home, saved: Tensor, what: str) -> Any:
        parcel, placements = _way_to_checkpoint(param, home, tuple(saved.shape))
        if dtensors.is_dtensor(saved) and dtensors.placed_alike(saved, param.device_mesh, placements):
            return to_owners([parcel], [dtensors.local(saved)])()[0]
        if parcel.shape == saved.shape:
            return dtensors.whole(saved)
        return dtensors.whole(saved).narrow(0, self.view(param, what).offsets[0], parcel.shape[0])


def _way_to_checkpoint(param: Any, home: Home, whole: Shape) -> tuple[Parcel, list[Any]]:
    """How an owned state travels to a checkpoint, and torch's placements of it there: split along its last axis."""
    api, peers, last = dtensors.api(), dtensors.peers_of(param.device_mesh), len(whole) - 1
    owners = {hop.peers: hop.owner for hop in home.hops}
    hops = tuple(Hop(each, last, owners[each]) for each in peers.values() if each in owners)
    apart = [at for at, each in peers.items() if each not in owners and param.numel()]
    placements = [
        each if at in apart else api.Shard(last) if peers.get(at) in owners else api.Replicate()
        for at, each in enumerate(param.placements)
    ]
    return Parcel((home.seen.shape[0], *whole[1:]) if apart else whole, hops), placements


def _placements(param: Any, outline: Outline) -> list[Any]:
    """torch's placements for a tensor that is split along the axes that it shares with `param`."""
    placements = []
    for placement in param.placements:
        axis, factor = dtensors.split_axis(placement, param.ndim), dtensors.split_factor(placement)
        if axis is None or (axis := outline.axes[axis]) is None:
            placements.append(dtensors.api().Replicate())
        else:
            placements.append(type(placement)(axis) if factor is None else type(placement)(axis, split_factor=factor))
    return placements
