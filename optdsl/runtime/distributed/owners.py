"""Gives each parameter's matrices one owner among the ranks that share it. All ranks choose alike, and in silence."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.transfer import Hop, Parcel
from optdsl.runtime.model.options import Group, flags_of, given_names, seen_as, unread_options
from optdsl.runtime.model.rule import Rule, holds
from optdsl.runtime.model.view import Peers, as_matrices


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


_Way = list[tuple[Peers, int | None]]


class Owners:
    """A group's costliest parameter goes first, to the rank with the least to do. It stays there, with its state."""

    def __init__(self, rule: Rule, process_group: Any = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a ProcessGroup that this rank is in, or None, not {process_group!r}"
            )
        self.rule, self.process_group = rule, process_group
        self._owners: dict[Tensor, dict[Peers, int]] = {}
        self._loads: dict[frozenset[Peers], dict[tuple[tuple[Peers, int], ...], float]] = {}
        variants = [variant for member in rule.family for variant in member.variants]
        self._spans_batch = any(each.stage and each.stage.spans_batch for each in variants)
        self._has_state = any(state.is_owned for each in variants for state in each.states)

    def sharers(self, param: Any) -> _Way:
        """The ranks that split it, in that order and with the axis, and then those that have copies."""
        if torch.nn.parameter.is_lazy(param) or not param.numel():
            return []
        if dtensors.is_dtensor(param):
            if param.device_mesh.get_coordinate() is None:
                return []
            peers, placements = dtensors.peers_of(param.device_mesh), param.placements
            order = (at for at in dtensors.order_of_splits(placements) if at in peers)
            return sorted(
                ((peers[at], dtensors.split_axis(placements[at], param.ndim)) for at in order),
                key=lambda x: x[1] is None,
            )
        group = self.process_group
        return [(replicas(group, param.device), None)] if group is not None and group.size() > 1 else []

    def home_of(self, param: Any, seen: Seen, groups: Sequence[Group]) -> Home:
        way, held = self._way(param, seen)
        if self._is_new(param, way):
            for group in groups:
                self._settle(group)
        if self._is_new(param, way):  # The update does no work on it.
            self._give(param, way, 0.0)
        return Home(held, tuple(Hop(peers, axis, self._owners[param][peers]) for peers, axis in way))

    def _way(self, param: Any, seen: Seen) -> tuple[_Way, Seen]:
        way = self.sharers(param)
        if all(axis != 0 for _, axis in way) or self._spans_batch or not seen.keeps_first_axis:
            return way, seen
        if self._has_state and seen.shape[0] != param.shape[0]:  # A checkpoint could not split the state alike.
            return way, seen
        return [each for each in way if each[1] != 0], seen.of_slices(len(dtensors.local(param)))

    def _is_new(self, param: Tensor, way: _Way) -> bool:
        return self._owners.get(param, {}).keys() != {peers for peers, _ in way} and bool(way)

    def _settle(self, group: Group) -> None:
        waiting = []
        for param in (each for each in group["params"] if not torch.nn.parameter.is_lazy(each)):
            with contextlib.suppress(ValueError):  # A step refuses it, if it has a gradient.
                way, _ = self._way(param, seen := seen_as(self.rule, group, param, "it"))
                if self._is_new(param, way) and (cost := _cost(self.rule, group, seen)):
                    left_apart = math.prod(
                        each.group.size() for each, axis in self.sharers(param) if (each, axis) not in way
                    )
                    waiting.append((param, way, cost / left_apart))
        for each in sorted(waiting, key=lambda each: -each[2]):
            self._give(*each)

    def _give(self, param: Tensor, way: _Way, cost: float) -> None:
        if (team := frozenset(peers for peers, _ in way)) not in self._loads:
            ranks: Iterable[list[tuple[Peers, int]]] = ([(x, at) for at in range(x.group.size())] for x, _ in way)
            self._loads[team] = dict.fromkeys(product(*ranks), 0.0)
        loads = self._loads[team]
        loads[owner := min(loads, key=loads.__getitem__)] += cost
        self._owners[param] = dict(owner)


def replicas(group: Any, device: torch.device) -> Peers:
    """The ranks of a group. They send tensors from `device`, unless the group has no back end for its type."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return Peers(group, device.type if device.type in served else served[0])


def _cost(rule: Rule, group: Group, seen: Seen) -> float:
    """In proportion to the products of a Newton-Schulz round, and of one with each state of other sizes."""
    variant = rule.variant_for(len(seen.shape))
    if variant is None or not variant.stage_under(flags := flags_of(rule, variant, group, seen)):
        return 0.0
    batch, rows, columns = as_matrices(seen.shape)
    options, short = unread_options(rule, group) | given_names(rule, 0.0, seen), min(rows, columns)
    states = sum(math.prod(x.sides(options)) for x in variant.states if x.sides and holds(x.guard, flags))
    return float(batch * short * (2 * rows * columns + short * short + states))
