"""Has ranks check that they hold gradients for the same parameters, inside the first all-reduce of a step.

That all-reduce can't depend on which gradients exist. So it has room for the totals of every parameter that trains.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optdsl.common.views import Seen
from optdsl.runtime.backends.base import Ints
from optdsl.runtime.distributed.exchange import Channel, Opening
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import seen_as
from optdsl.runtime.model.rule import Reduction, Rule, Variant
from optdsl.runtime.model.view import View, level_shape
from optdsl.runtime.plan.inputs import Inputs


class Agreement(NamedTuple):
    """The layout of a step's first all-reduce, which is the same on every rank whatever gradients it has."""

    round: int  # The first round of reductions in which any parameter has totals to send.
    rooms: dict[Channel, tuple[bool, int]]  # For each channel: whether it adds its totals up, and how many it holds.
    positions: dict[Channel, Ints]  # For each channel, the parameters that its ranks share.

    def openings(self, inputs: Inputs) -> dict[Channel, Opening]:
        """Each channel's room, with a hash of which of its parameters have gradients on this rank."""
        digests = (hashlib.blake2s(inputs.present[each].tobytes(), digest_size=4) for each in self.positions.values())
        marks = (int.from_bytes(each.digest()) for each in digests)
        return {channel: Opening(*room, mark) for (channel, room), mark in zip(self.rooms.items(), marks, strict=True)}


def agreement_of(rule: Rule, inputs: Inputs) -> Agreement | None:
    """Lays out the all-reduce, unless no rank needs another. Neither gradients nor flags may affect the layout."""
    sizes: Counter[tuple[int, Channel, bool]] = Counter()  # How many totals, by round, channel and whether a sum.
    certain: set[tuple[int, Channel, bool]] = set()  # The reductions that take place under any options.
    positions: dict[Channel, list[int]] = {}
    owners = inputs.store.owners
    for position, param in enumerate(inputs.params if rule.needs_whole_tensors else ()):
        group = inputs.groups[inputs.group_of(position)]
        if not (sharers := owners.sharers(param, group)):
            continue
        weights = owners.placements_of(param, group).weights
        try:
            seen, view = seen_as(rule, group, param, "it"), weights.view(param, "it")
            variant = rule.variant_serving(seen, "it")
        except (RuntimeError, ValueError):  # A step refuses the parameter, if it has a gradient.
            continue
        if variant.is_elementwise:
            continue
        reached = {peers for peers, _ in sharers} if variant.stage else set()
        for at, reduction, framed in _reductions(variant, view, seen):
            reached.update(framed.peers_for(reduction))
            for peers in framed.peers_for(reduction):
                key = at, (peers, weights.device), reduction.operator == "sum"
                count = math.prod(level_shape(framed.frame.held.shape, reduction.level))
                sizes[key] += 0 if memory.is_frozen(param) else count
                certain.update(() if reduction.guard else [key])
        for peers in (*(peers for _, peers in view.splits), *(peers for peers, axis in sharers if axis is None)):
            if peers in reached:
                positions.setdefault((peers, weights.device), []).append(position)
    first = min((at for at, _, _ in sizes), default=0)
    sums = {each: (first, each, True) in certain or (first, each, False) not in sizes for each in positions}
    rooms = {channel: (is_sum, sizes[first, channel, is_sum]) for channel, is_sum in sums.items()}
    return Agreement(first, rooms, {channel: np.array(each) for channel, each in positions.items()}) if rooms else None


def _reductions(variant: Variant, view: View, seen: Seen) -> Iterator[tuple[int, Reduction, View]]:
    """The reductions of the last part in any form that the update may take, each with its round and its view."""
    for form in (
        [variant, variant.viewed] if variant.viewed and 0 not in view.whole and view.frame_of(seen) else [variant]
    ):
        framed = view.for_part(form.last, seen)
        yield from ((at, each, framed) for at, one in enumerate(form.last.rounds) for each in one.reductions)
