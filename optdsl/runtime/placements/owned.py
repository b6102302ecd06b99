"""State that lies with the owner of its parameter's matrices. Other ranks keep an empty tensor in its place."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.distributed import dtensors, transfer
from optdsl.runtime.distributed.transfer import Hop, Parcel
from optdsl.runtime.model.rule import State
from optdsl.runtime.model.view import Shape
from optdsl.runtime.placements.base import Placement, check_shape

_ELSEWHERE = (0,)


class Home(NamedTuple):
    """Where the work on a parameter's matrices is done."""

    seen: Seen  # Of what the owner holds. Whole matrices that are split along the first axis stay where they are.
    hops: tuple[Hop, ...] = ()

    @property
    def is_here(self) -> bool:
        return all(hop.is_owner for hop in self.hops)

    @property
    def parcel(self) -> Parcel:
        return Parcel(self.seen.shapes[0], self.hops)


@dataclass(frozen=True)
class Owned(Placement):
    """A checkpoint has no owners: there the state is whole, or split along its last axis on the parameter's mesh."""

    gathers = True

    home: Home
    weights: Placement  # Of the parameter.
    whole: Shape
    at_home: Shape  # The owner has only its own matrices of a batch that is split along the first axis.

    def held_shape(self, state: State, like: Shape) -> Shape:
        return self.at_home if self.home.is_here else _ELSEWHERE

    def saved_form(self, param: Any, state: State, value: Tensor) -> Any:
        parcel, placements = self._way_to_checkpoint(param)
        [part] = transfer.from_owners([parcel], [value if self.home.is_here else None], like=value)()
        assert part is not None
        return dtensors.placed(part, self.whole, param.device_mesh, placements) if placements else part

    def live_form(self, param: Any, saved: Any, what: str) -> Any:
        check_shape(saved, self.whole, what)
        parcel, placements = self._way_to_checkpoint(param)
        if dtensors.is_dtensor(saved) and placements and dtensors.placed_alike(saved, param.device_mesh, placements):
            [held] = transfer.to_owners([parcel], [dtensors.local(saved)])()
        elif parcel.shape == self.whole:
            held = dtensors.whole(saved)
        else:
            held = dtensors.whole(saved).narrow(0, self.weights.view(param, what).offsets[0], parcel.shape[0])
        return held if self.home.is_here else dtensors.local(saved).new_empty(_ELSEWHERE)

    def _way_to_checkpoint(self, param: Any) -> tuple[Parcel, list[Any]]:
        """How the state travels between its owner and a checkpoint, and torch's placements of it there, if any."""
        if not dtensors.is_dtensor(param):
            return Parcel(self.whole, tuple(hop._replace(axis=None) for hop in self.home.hops)), []
        api, peers, last = dtensors.api(), dtensors.peers_of(param.device_mesh), len(self.whole) - 1
        owners = {hop.peers: hop.owner for hop in self.home.hops}
        hops = tuple(Hop(each, last, owners[each]) for each in peers.values() if each in owners)
        apart = [at for at, each in peers.items() if each not in owners and param.numel()]
        placements = [
            each if at in apart else api.Shard(last) if peers.get(at) in owners else api.Replicate()
            for at, each in enumerate(param.placements)
        ]
        return Parcel((self.home.seen.shape[0], *self.whole[1:]) if apart else self.whole, hops), placements
