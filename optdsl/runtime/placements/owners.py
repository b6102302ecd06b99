"""Chooses each parameter's placements, and the owner of its matrices. All ranks choose alike, with no collective."""

import contextlib
import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from operator import add
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.common.views import Seen
from optdsl.runtime.distributed.attendance import require_every_rank
from optdsl.runtime.distributed.dtensors import local
from optdsl.runtime.distributed.transfer import Hop
from optdsl.runtime.model.options import Group, flags_of, options_for, seen_as
from optdsl.runtime.model.rule import Rule, State, holds
from optdsl.runtime.model.settings import setting_of
from optdsl.runtime.model.view import Peers, Shape, as_matrices, state_shape
from optdsl.runtime.placements.base import Home, Outline, Placement, Placements, Sharers, check_shape
from optdsl.runtime.placements.offloaded import Offloaded
from optdsl.runtime.placements.rows import Rows
from optdsl.runtime.placements.shard import Shard
from optdsl.runtime.placements.sharding import Sharding, require_to_exist

# The placements to choose from. Each may replace what those before it have chosen, or build on it.
PLACEMENTS: list[type[Placement]] = [Shard, Rows, Offloaded]
_ELSEWHERE = (0,)
# Under `shard_state`, the even shares of the owned state that one rank may hold, if the matrices allow it.
_MOST_SHARES = 1.1


class _Load(NamedTuple):
    """What an owner takes on with some matrices."""

    work: float = 0.0
    elements: int = 0  # Of state.


@dataclass(frozen=True)
class Owned(Placement):
    """State that lies with the owner of its parameter's matrices. Other ranks keep an empty tensor in its place."""

    gathers = True

    home: Home
    weights: Placement  # Of the parameter.
    whole: Shape
    at_home: Shape  # The owner has only its own matrices of a batch that is split along the first axis.

    def held_shape(self, state: State, like: Shape) -> Shape:
        return self.at_home if self.home.is_here else _ELSEWHERE

    def part_of(self, value: Tensor, param: Tensor, outline: Outline, what: str) -> Any:
        """Takes this rank's part of a state that every rank still holds whole, as after `shard_state` is set."""
        is_whole = value.shape == self.whole != (self.at_home if self.home.is_here else _ELSEWHERE)
        return self.live_form(param, value, what).clone() if is_whole else value

    def saved_form(self, param: Tensor, state: State, value: Tensor) -> Any:
        return self.weights.from_owner(param, self.home, self.whole, value)

    def live_form(self, param: Tensor, saved: Any, what: str) -> Any:
        check_shape(saved, self.whole, what)
        held = self.weights.to_owner(param, self.home, saved, what)
        return held if self.home.is_here else local(saved).new_empty(_ELSEWHERE)


class Owners:
    """Places one optimizer's parameters. Matrices go, costliest first, to the rank with the least to do, for good."""

    def __init__(self, rule: Rule, process_group: Any = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a ProcessGroup that this rank is in, or None, not {process_group!r}"
            )
        self.rule, self.process_group, self.sharding = rule, process_group, Sharding(rule, process_group)
        self._owners: dict[Tensor, dict[Peers, int]] = {}
        self._loads: dict[frozenset[Peers], dict[tuple[tuple[Peers, int], ...], _Load]] = {}

    def fresh(self) -> "Owners":
        """Owners that have placed nothing yet, for state that is about to be loaded."""
        other = Owners(self.rule, self.process_group)
        other.sharding = self.sharding.fresh()
        return other

    def copy(self) -> "Owners":
        """Owners that have made the same choices so far, and whose later ones don't affect these."""
        other = copy.copy(self)
        other.sharding, other._owners = self.sharding.copy(), self._owners.copy()
        other._loads = {team: loads.copy() for team, loads in self._loads.items()}
        return other

    @staticmethod
    def joined(parts: Sequence["Owners"]) -> "Owners":
        """Places the parameters of several optimizers as each does, for a measure that serves them all."""
        if not any(each.sharding.is_in_use for each in parts):
            return parts[0]
        whole = copy.copy(parts[0])
        whole.sharding = Sharding.joined([each.sharding for each in parts])
        return whole

    def replicas_of(self, param: Tensor, group: Group) -> Any:
        """The process group whose ranks have copies of a plain parameter and share its work, or None."""
        return self.process_group if (ranks := self.sharding.ranks_of(param, group)) is None else ranks

    def placements_of(self, param: Tensor, group: Group) -> Placements:
        """Where the arrays of a parameter of `group` lie. `with_owned` adds its owned states."""
        placements, ranks = _plain(param.device), self.sharding.ranks_of(param, group)
        for kind in (each for each in PLACEMENTS if each is not Rows or ranks is not None):
            if kind.setting is None or setting_of(self.rule, group, kind.setting):
                placements = kind.chosen(placements, param, group, self.replicas_of(param, group))
        return placements

    def check_gradient(self, param: Tensor, grad: Tensor, label: str, differentiable: bool) -> None:
        for kind in PLACEMENTS:
            kind.check_gradient(param, grad, label, differentiable)

    def placements_for_states(
        self, param: Tensor, group: Group, states: Iterable[State], groups: Sequence[Group], label: str
    ) -> Placements:
        """Where these states of a parameter lie, outside a step."""
        placements = self.placements_of(param, group)
        if not (owned := [state for state in states if state.is_owned]):
            return placements
        seen = seen_as(self.rule, group, param, label)
        return self.with_owned(placements, owned, group, seen, self.home_of(param, group, seen, groups), label)

    def with_owned(
        self, placements: Placements, states: Iterable[State], group: Group, seen: Seen, home: Home, label: str
    ) -> Placements:
        """The placements, with one for each of these owned states."""
        weights, owned = placements.weights, list(placements.owned)
        for state in states:
            whole, at_home = (self.shape_of(state, group, each, label) for each in (seen, home.seen))
            owned.append((state.name, Owned(weights.device, home, weights, whole, at_home)))
        return placements._replace(owned=tuple(owned))

    def shape_of(self, state: State, group: Group, seen: Seen, label: str) -> Shape:
        """The shape of an owned state, for matrices that the rule sees as `seen`."""
        if state.sides is None:
            return state_shape(state, seen.shape)
        sides = state.sides(options_for(self.rule, group, seen))
        if not all(side >= 0 and float(side).is_integer() for side in sides):
            raise ValueError(
                f"{self.rule.name}: with these options, state '{state.name}' of {label} would have sizes {sides}"
            )
        return *seen.shape[:-2], *map(int, sides)

    def sharers(self, param: Tensor, group: Group) -> Sharers:
        """The ranks that split a parameter, in the order of the splits, and then those that have copies."""
        if torch.nn.parameter.is_lazy(param) or not param.numel():
            return []
        require_to_exist(replicas := self.replicas_of(param, group))
        return self.placements_of(param, group).weights.sharers(param, replicas)

    def require_sharers(self, params: Iterable[tuple[Tensor, Group]], call: str, **options: Any) -> None:
        """Checks that every rank that shares one of these parameters is making this call, which moves their state."""
        process_groups = [peers.group for param, group in params for peers, _ in self.sharers(param, group)]
        require_every_rank(process_groups, call, "the optimizer's state is gathered from all of them", **options)

    def home_of(self, param: Tensor, group: Group, seen: Seen, groups: Sequence[Group]) -> Home:
        """The home of a parameter of `group`. If it has none yet, all of `groups` get theirs."""
        way, held = self._way(param, group, seen)
        if self._is_new(param, way):
            for each in groups:
                self._settle(each)
        if self._is_new(param, way):  # The update does no work on it.
            self._give(param, way, _Load())
        grain = self.placements_of(param, group).weights.grain(param)
        return Home(held, tuple(Hop(peers, axis, self._owners[param][peers], grain) for peers, axis in way))

    def _way(self, param: Tensor, group: Group, seen: Seen) -> tuple[Sharers, Seen]:
        """The ranks among which a parameter's matrices travel, and what their owner then holds."""
        way = self.sharers(param, group)
        if all(axis != 0 for _, axis in way) or not seen.keeps_first_axis:
            return way, seen
        variants = [variant for member in self.rule.family for variant in member.variants]
        if any(each.stage and each.stage.spans_batch for each in variants):
            return way, seen
        # A checkpoint could not split owned state as the parameter is split.
        if seen.shape[0] != param.shape[0] and any(state.is_owned for each in variants for state in each.states):
            return way, seen
        slices = len(self.placements_of(param, group).weights.local(param))
        return [each for each in way if each[1] != 0], seen.of_slices(slices)

    def _is_new(self, param: Tensor, way: Sharers) -> bool:
        return self._owners.get(param, {}).keys() != {peers for peers, _ in way} and bool(way)

    def _settle(self, group: Group) -> None:
        waiting = []
        for param in (each for each in group["params"] if not torch.nn.parameter.is_lazy(each)):
            with contextlib.suppress(ValueError):  # A step refuses it, if it has a gradient.
                way, _ = self._way(param, group, seen := seen_as(self.rule, group, param, "it"))
                if self._is_new(param, way) and (load := _load_of(self.rule, group, seen)).work:
                    left_apart = math.prod(
                        each.group.size() for each, axis in self.sharers(param, group) if (each, axis) not in way
                    )
                    # Only a user who shards the state has asked for even memory, at some cost in even work.
                    is_sharded = self.sharding.ranks_of(param, group) is not None
                    waiting.append((param, way, _Load(load.work / left_apart, load.elements * is_sharded)))
        to_come = sum(load.elements for *_, load in waiting)
        for param, way, load in sorted(waiting, key=lambda each: -each[2].work):
            self._give(param, way, load, to_come)
            to_come -= load.elements

    def _give(self, param: Tensor, way: Sharers, load: _Load, to_come: int = 0) -> None:
        """Chooses the least busy rank that has room. `to_come` counts the elements of this load and of later ones."""
        if (team := frozenset(peers for peers, _ in way)) not in self._loads:
            ranks: Iterable[list[tuple[Peers, int]]] = ([(x, at) for at in range(x.group.size())] for x, _ in way)
            self._loads[team] = dict.fromkeys(product(*ranks), _Load())
        loads = self._loads[team]
        room = _MOST_SHARES * (to_come + sum(each.elements for each in loads.values())) / len(loads) - load.elements
        owner = min(loads, key=lambda each: (max(loads[each].elements, room), loads[each].work))
        loads[owner] = _Load(*map(add, loads[owner], load))
        self._owners[param] = dict(owner)


@cache
def _plain(device: torch.device) -> Placements:
    return Placements(plain := Placement(device), plain)


def _load_of(rule: Rule, group: Group, seen: Seen) -> _Load:
    """Estimates the matrix work: the products of a Newton-Schulz round, and one with each state of other sizes."""
    variant = rule.variant_for(len(seen.shape))
    if variant is None or not variant.stage_under(flags := flags_of(rule, variant, group, seen)):
        return _Load()
    batch, rows, columns = as_matrices(seen.shape)
    options, short = options_for(rule, group, seen), min(rows, columns)
    states = sum(math.prod(x.sides(options)) for x in variant.states if x.sides and holds(x.guard, flags))
    return _Load(float(batch * short * (2 * rows * columns + short * short + states)), int(batch * states))
