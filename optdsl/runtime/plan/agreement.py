"""Has ranks check that they hold gradients for the same parameters, inside the first all-reduce of a step.

That all-reduce can't depend on which gradients exist. So it has room for the totals of every parameter that trains.
"""

import hashlib
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from optdsl.runtime.backends.base import Ints
from optdsl.runtime.distributed import dtensors
from optdsl.runtime.distributed.exchange import Channel, Opening
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import seen_as
from optdsl.runtime.model.rule import Rule, Variant
from optdsl.runtime.model.view import View, level_shape
from optdsl.runtime.plan.inputs import Inputs


class Agreement(NamedTuple):
    round: int  # The first in which any parameter has totals to send.
    rooms: dict[Channel, tuple[bool, int]]  # Whether it is a sum, and how many totals it holds.
    positions: dict[Channel, Ints]  # Of the parameters that the channel's ranks share.

    def openings(self, inputs: Inputs) -> dict[Channel, Opening]:
        digests = (hashlib.blake2s(inputs.present[each].tobytes(), digest_size=4) for each in self.positions.values())
        marks = (int.from_bytes(each.digest()) for each in digests)
        return {channel: Opening(*room, mark) for (channel, room), mark in zip(self.rooms.items(), marks, strict=True)}


def agreement_of(rule: Rule, inputs: Inputs) -> Agreement | None:
    """None if no rank needs another. Nothing here depends on which gradients exist, or on a flag."""
    sizes: Counter[tuple[int, Channel, bool]] = Counter()
    certain: set[tuple[int, Channel, bool]] = set()  # Those that take place under any options.
    positions: dict[Channel, list[int]] = {}
    for position, param in enumerate(inputs.params if rule.needs_whole_tensors else ()):
        if not (sharers := inputs.store.owners.sharers(param)) or not (found := _seen(rule, inputs, position)):
            continue
        (variant, view), device = found, dtensors.local(param).device
        reached = {peers for peers, _ in sharers} if variant.stage else set()
        for at, one in enumerate(variant.last.rounds):
            for reduction in one.reductions:
                reached.update(view.peers_for(reduction))
                for peers in view.peers_for(reduction):
                    key = at, (peers, device), reduction.operator == "sum"
                    sizes[key] += 0 if memory.is_frozen(param) else math.prod(level_shape(view.shape, reduction.level))
                    certain.update(() if reduction.guard else [key])
        for peers in (*(peers for _, peers in view.splits), *(peers for peers, axis in sharers if axis is None)):
            if peers in reached:
                positions.setdefault((peers, device), []).append(position)
    first = min((at for at, _, _ in sizes), default=0)
    sums = {each: (first, each, True) in certain or (first, each, False) not in sizes for each in positions}
    rooms = {channel: (is_sum, sizes[first, channel, is_sum]) for channel, is_sum in sums.items()}
    return Agreement(first, rooms, {channel: np.array(each) for channel, each in positions.items()}) if rooms else None


def _seen(rule: Rule, inputs: Inputs, position: int) -> tuple[Variant, View] | None:
    """None for a parameter that needs no other rank, or that a step refuses if it has a gradient."""
    param = inputs.params[position]
    try:
        variant = rule.variant_serving(seen_as(rule, inputs.groups[inputs.group_of(position)], param, "it"), "it")
        view = dtensors.view_of(param, "it") if dtensors.is_dtensor(param) else View.of_whole(tuple(param.shape))
    except (RuntimeError, ValueError):
        return None
    return None if variant.is_elementwise else (variant, view)
