"""State that lies with the owner of its parameter's matrices. Other ranks keep an empty tensor in its place.

A checkpoint has no owners. There it is split along its last axis if the parameter is a DTensor, and whole otherwise.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.distributed import dtensors, transfer
from optdsl.runtime.distributed.owners import Home
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.options import Group, given_names, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.slots import Slot
from optdsl.runtime.model.view import Shape

_ELSEWHERE = (0,)


def shapes_of(rule: Rule, group: Group, slots: Iterable[Slot], seen: Seen, label: str) -> dict[str, Shape]:
    """Of those among `slots` that are owned."""
    shapes = {}
    for slot in (each for each in slots if each.state.is_owned):
        if slot.state.sides is None:
            shapes[slot.name] = slot.shape(seen.shape)
            continue
        sides = slot.state.sides(unread_options(rule, group) | given_names(rule, 0.0, seen))
        if not all(side >= 0 and float(side).is_integer() for side in sides):
            raise ValueError(
                f"{rule.name}: with these options, state '{slot.name}' of {label} would have sizes {sides}"
            )
        shapes[slot.name] = *seen.shape[:-2], *map(int, sides)
    return shapes


def held_shapes(rule: Rule, group: Group, slots: Iterable[Slot], home: Home, label: str) -> dict[str, Shape]:
    shapes = shapes_of(rule, group, slots, home.seen, label)
    return shapes if home.is_here else dict.fromkeys(shapes, _ELSEWHERE)


def saved_form(state: Tensor, param: Any, home: Home, whole: Shape) -> Any:
    """Every rank that shares the parameter must call it."""
    parcel, placements = _layout(param, home, whole)
    [part] = transfer.from_owners([parcel], [state if home.is_here else None], like=state)()
    assert part is not None
    return dtensors.placed(part, whole, param.device_mesh, placements) if dtensors.is_dtensor(param) else part


def live_form(saved: Any, param: Any, home: Home, whole: Shape, what: str) -> Any:
    """It may share memory with `saved`. What is no tensor is left for the checks on all state."""
    if not isinstance(saved, Tensor):
        return saved
    if saved.shape != whole:
        raise StateError(f"{what} has shape {tuple(saved.shape)}, where {whole} is needed")
    parcel, placements = _layout(param, home, whole)
    if dtensors.is_dtensor(saved) and placements and dtensors.placed_alike(saved, param.device_mesh, placements):
        [held] = transfer.to_owners([parcel], [dtensors.local(saved)])()
    else:
        held = saved.full_tensor() if dtensors.is_dtensor(saved) else saved  # type: ignore[attr-defined]
        held = (
            held if parcel.shape == whole else held.narrow(0, dtensors.view_of(param, what).offsets[0], parcel.shape[0])
        )
    return held if home.is_here else dtensors.local(saved).new_empty(_ELSEWHERE)


def _layout(param: Any, home: Home, whole: Shape) -> tuple[transfer.Parcel, list[Any]]:
    """How it travels between its owner and a checkpoint, and its placements there."""
    if not dtensors.is_dtensor(param):
        return transfer.Parcel(whole, home.hops), []
    api, peers, last = dtensors.api(), dtensors.peers_of(param.device_mesh), len(whole) - 1
    owners = {hop.peers: hop.owner for hop in home.hops}
    hops = tuple(transfer.Hop(each, last, owners[each]) for each in peers.values() if each in owners)
    apart = [at for at, each in peers.items() if each not in owners and param.numel()]
    placements = [
        each if at in apart else api.Shard(last) if peers.get(at) in owners else api.Replicate()
        for at, each in enumerate(param.placements)
    ]
    return transfer.Parcel((home.seen.shape[0], *whole[1:]) if apart else whole, hops), placements
