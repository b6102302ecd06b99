"""What the planner hands to a launcher."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from optdsl.runtime import ops
from optdsl.runtime.precision import Precision
from optdsl.runtime.rule import GroupValues, Rule, Variant
from optdsl.runtime.sharding.shard import Shard
from optdsl.runtime.survey import Survey, Surveyor

# For each reduction of a round that is in use, by name: where the totals over each of the bucket's shards lie.
Partials = dict[str, dict[int, Tensor]]

_BEYOND_ANY_OFFSET = 1 << 42


@dataclass(frozen=True, eq=False)
class Work:
    """What stays the same for a bucket from step to step. When any of it changes, the launcher is replaced.

    A kernel's tensors are dense, and lie in one order, which is row-major if the rule has
    axes or rounds stochastically. Their scalar states and steps are float64, on their device. Only a
    shard can be empty.
    """

    rule: Rule
    variant: Variant
    device: torch.device
    precision: Precision
    flags: tuple[bool | None, ...]  # None for one that depends on a tensor that can't be read.
    capturable: bool
    differentiable: bool
    stochastic: bool  # Whether something is stored as bfloat16, and rounded stochastically.
    shapes: tuple[tuple[int, ...], ...]  # A complex tensor has a last axis of size 2 here.
    streams: tuple[int, ...]  # Each parameter's stream of random bits.
    shards: tuple[Shard, ...] = ()  # For DTensors, whose `shapes` are those of the shards.

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def whole(self, member: int) -> tuple[int, ...]:
        """The shape that a spec's sizes refer to."""
        return self.shards[member].whole if self.shards else self.shapes[member]

    def first_index(self, member: int) -> int:
        return self.shards[member].first_index if self.shards else 0

    def indices(self, member: int) -> Tensor | None:
        """For a shard's random bits: where each of its elements lies in the whole tensor."""
        return self.shards[member].indices(self.device) if self.shards and self.stochastic else None

    def allows_small_form(self, member: int) -> bool:
        """That form finishes the reductions within a matrix on the spot, and must pause when other ranks do."""
        if not (self.shards and self.shards[member].cuts):
            return True
        return not self.shards[member].splits_matrices and any(each.phases for each in self.variant.rounds)

    def holds(self, guard: tuple[tuple[str, bool], ...]) -> bool:
        return all(self.flags[self.variant.flags.index(name)] == value for name, value in guard)

    @cached_property
    def rounding_slots(self) -> dict[int, int]:
        """For the position of each full-size tensor that is stored, the slot of its random bits."""
        positions = [0, *(at for at, state in enumerate(self.variant.states, 2) if state.level == "element")]
        return {position: slot for slot, position in enumerate(positions)}

    def as_matrices(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """A shape as (batch, rows, columns). A rule without axes sees one long row."""
        if not self.variant.has_axes or len(shape) < 2:
            return 1, 1, math.prod(shape)
        return math.prod(shape[:-2]), shape[-2], shape[-1]


@dataclass(frozen=True)
class Batch:
    """A bucket's tensors and options in one step. A launcher keeps none of it: any of it may be replaced."""

    values: GroupValues  # Its numbers may be 0-d float64 tensors on the device, but never for C.
    steps: list[Tensor]
    slots: list[list[Tensor] | None]  # Parameters, gradients, and each state, or None for one not in use.
    surveyor: Surveyor
    skip: Tensor | None = None  # GradScaler's `found_inf`: where it is nonzero, nothing may change.
    only_named_rows: bool = False

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The steps, and then each slot that is in use."""
        return list(chain(self.steps, *filter(None, self.slots)))

    @cached_property
    def survey(self) -> Survey:
        return self.surveyor(self.tensors)

    def addresses(self, work: Work) -> npt.NDArray[np.int64]:
        """For kernels. A row for each parameter: its `step`, and then its slots, with 0 for one not in use."""
        found = self.survey.addresses
        in_use = [0, *(column for column, slot in enumerate(self.slots, 1) if slot)]
        # A freed storage is at address 0, so a view of it is at its own offset.
        for index in np.flatnonzero(found < _BEYOND_ANY_OFFSET).tolist():
            tensor = self.tensors[index]
            # An empty shard has no memory, and needs none.
            if found[index] <= tensor.storage_offset() * tensor.element_size() and tensor.numel():
                slot, member = divmod(index, len(self.steps))
                names = ("step", "data", "gradient", *(state.name for state in work.variant.states))
                raise RuntimeError(
                    f"the {names[in_use[slot]]} of a parameter of shape {work.shapes[member]} "
                    "has no memory: its storage has been freed"
                )
        addresses = np.zeros((1 + len(self.slots), len(self.steps)), np.int64)
        addresses[in_use] = found.reshape(len(in_use), -1)
        return addresses.T


class Launcher:
    """Its constructor and `bind` may refuse, and write nothing. The function that `bind` returns updates."""

    # Whether it obeys `Batch.skip` on the device. If not, that is read on the host.
    can_skip = False

    def __init__(self, work: Work) -> None:
        self.work = work

    def bind(self, batch: Batch) -> Callable[[], None]:
        return lambda: self.run(batch)

    def run(self, batch: Batch) -> None:
        """Advances each step by one, and applies the rule."""
        raise NotImplementedError

    def bind_rounds(self, batch: Batch) -> Iterator[Partials]:
        """The same for shards, pausing after each of the variant's rounds so that its totals can be completed."""
        raise NotImplementedError


def merged(shares: Iterable[Iterator[Partials]]) -> Iterator[Partials]:
    """The rounds of a bucket whose tensors are shared out among several kernels."""
    for paused in zip(*shares, strict=True):
        together: Partials = {}
        for partials in paused:
            for name, totals in partials.items():
                together.setdefault(name, {}).update(totals)
        yield together


class EmptyLauncher(Launcher):
    """For tensors without elements. Their smaller states take their first values, and keep them."""

    def run(self, batch: Batch) -> None:
        for state, slot in zip(self.work.variant.states, batch.slots[2:], strict=True):
            if slot and state.first and state.level != "element":
                for value, step in zip(slot, batch.steps, strict=True):
                    value.copy_(torch.where(step == 0, ops.tensor(getattr(batch.values, state.first), value), value))
        torch._foreach_add_(batch.steps, 1.0)
