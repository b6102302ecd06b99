"""Decides, without changing anything, how each parameter is to be updated."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from optdsl.common.views import Seen
from optdsl.runtime.backends.torch.single import SingleBackend
from optdsl.runtime.model import memory
from optdsl.runtime.model.rounding import position_of, stream_of
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.view import View
from optdsl.runtime.placements import Home, Placements, local_tensors
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.keys import BucketKey
from optdsl.runtime.plan.kinds import Kinds
from optdsl.runtime.plan.routing import Route
from optdsl.runtime.state import allocation

_HOGWILD = Route(SingleBackend, "its step count is in shared memory, and is not float64")


@dataclass(slots=True)
class Member:
    """A parameter in an arrangement, with all that has been decided about its update."""

    position: int
    group: int  # The number of its group.
    key: BucketKey
    view: View
    stream: int  # Selects its random bits.
    shares_memory: bool
    placements: Placements  # The key's placements, and those of the member's owned states.
    # With a matrix stage or owned state: where that lies, and the size of the parameter or of its largest state.
    home: Home | None = None
    bulk: int = 0
    # What each call checks the tensors against: a fingerprint for each slot, and a placing for each wrapped one.
    fingerprints: Sequence[int] = field(default=(), compare=False)
    placings: Sequence[Any] = field(default=(), compare=False)


def sharing_memory(inputs: Inputs, positions: Collection[int]) -> set[int]:
    """Finds, among these positions, the parameters that are listed twice or whose memory meets another's."""
    return memory.overlapping(positions, local_tensors(list(map(inputs.params.__getitem__, positions))))


def assign(rule: Rule, inputs: Inputs, positions: Iterable[int], failures: Collection[Hashable]) -> dict[int, Member]:
    """Makes members of the selected parameters at `positions`, and of all the selected ones that share memory."""
    settled: dict[tuple[int, BucketKey], BucketKey] = {}
    members, kinds, shared = {}, Kinds(rule, inputs), sharing_memory(inputs, inputs.positions)
    for position in sorted({*positions, *shared}):  # Each listing of a parameter must find the same state.
        number, is_shared = inputs.group_of(position), position in shared
        kind = kinds.of(position, number, is_shared)
        if (key := _settled(kind.key, inputs, position, number, failures, settled)).stage and kind.viewed:
            key = _settled((kind := kind.viewed).key, inputs, position, number, failures, settled)
        _, seen, view, kernel_view, _ = kind
        view = kernel_view if key.backend.is_kernel else view
        if key.slots.param.format.is_complex:
            if not key.variant.is_elementwise_under(key.flags):
                message = "is complex, and this rule is not elementwise, so it has no meaning there"
                raise RuntimeError(f"{inputs.label(position)} {message}")
            view = view.as_pairs()
        # Parameters that share memory take turns, and a matrix stage takes stacks of one shape and one group.
        if is_shared or key.stage:
            key = replace(key, apart=position if is_shared else (number, view))
        drawn = position_of(inputs.groups[number], position - inputs.group_starts[number], inputs.start + position)
        stream = stream_of(key.settings.rounding_seed, drawn)
        members[position] = Member(position, number, key, view, stream, is_shared, key.placements)
        if key.stage or key.owned:
            _give_home(members[position], inputs, seen)
    return members


def _settled(
    key: BucketKey,
    inputs: Inputs,
    position: int,
    number: int,
    failures: Collection[Hashable],
    known: dict[tuple[int, BucketKey], BucketKey],
) -> BucketKey:
    """A kind's key, with what follows from the parameter's state and from its group's options."""
    state = inputs.state_of(position)
    if key.variant.only_read and (missing := {name for name in key.variant.only_read if state.get(name) is None}):
        key = replace(key, missing=frozenset(missing))
    if state and allocation.is_shared(state.get("step")) and state["step"].dtype != torch.float64:
        key = replace(key, route=_HOGWILD)
    if (number, key) not in known:
        known[number, key] = key.with_flags(inputs.resolved.options[number] | inputs.given_values(number), failures)
    return known[number, key]


def _give_home(member: Member, inputs: Inputs, seen: Seen) -> None:
    """Places a member's matrix work, and the state that only that work sees."""
    key, owners, at = member.key, inputs.store.owners, member.position
    group, label, owned = inputs.groups[member.group], inputs.label(at), [slot.state for slot in key.owned]
    member.home = home = owners.home_of(inputs.params[at], group, seen, inputs.groups)
    if home.hops and (member.shares_memory or key.settings.differentiable):
        message = "so it can't overlap another parameter, or be differentiable"
        raise RuntimeError(f"ranks share the work on {label}, {message}")
    member.placements = owners.with_owned(key.placements, owned, group, seen, home, label)
    shapes = member.view.whole, *(owners.shape_of(each, group, seen, label) for each in owned)
    member.bulk = max(map(math.prod, shapes))
