"""What a back end is, and what it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from optdsl.runtime.formats import Slot, Slots
from optdsl.runtime.interrupts import Command
from optdsl.runtime.model.rule import Flags, GroupValues, Part, Rule, Variant
from optdsl.runtime.model.view import View, Walk

Ints = npt.NDArray[np.int64]
# The columns of `Batch.words`: where the group's numbers start, the stream of random bits, and then the addresses.
NUMBERS, STREAM, FIRST_ADDRESS = range(3)


@dataclass(frozen=True, eq=False)
class Work:
    """What a back end is made for: one part of a rule, and the views that it runs on in every step."""

    rule: Rule
    variant: Variant
    part: Part
    device: torch.device
    slots: Slots
    flags: Flags
    capturable: bool
    differentiable: bool
    pauses: bool  # Whether the back end stops after each round, for ranks to complete its totals.
    views: Sequence[View]
    in_rows: bool = False  # Whether the gradients are sparse, and only the rows that they name are to be touched.

    @cached_property
    def stochastic(self) -> bool:
        return self.rounds_stochastically(by_cast=True) or self.rounds_stochastically(by_cast=False)

    def rounds_stochastically(self, by_cast: bool) -> bool:
        """Whether a kernel needs random bits for its own casts, or else to hand them to a format's store."""
        written = (slot.format for slot in self.slots.all if slot.name in self.part.writes)
        return any(each.stochastic and each.is_cast == by_cast for each in written)

    @property
    def reads_index(self) -> bool:
        return self.stochastic or self.variant.reads_index

    @cached_property
    def walks(self) -> list[Walk]:
        walks = [view.walk(self.part, self.reads_index, self.slots.block) for view in self.views]
        assert None not in walks  # Routing gives such a tensor to no kernel.
        return list(filter(None, walks))

    def may_take_whole_matrices(self, lane: int) -> bool:
        """Whether a kernel may take a view's matrices whole, in phases, and still pause whenever other ranks do."""
        view = self.views[lane]
        if self.in_rows or self.walks[lane].transposed or (view.splits and set(view.split_roles) != {"batch"}):
            return False
        return not view.splits or any(each.phases for each in self.part.rounds)


@dataclass
class Scalars:
    """The options and group values, in a row for each group. Only the rows that a batch names are up to date."""

    options: list[dict[str, Any]]
    values: list[GroupValues]
    numbers: npt.NDArray[np.float64]  # For kernels: the values without their flags, and with 0 for a tensor.
    on_device: set[int]  # The rows whose values include tensors.


class Batch(NamedTuple):
    """The tensors of one step, for the views that have a gradient. A back end keeps none of them."""

    lanes: Ints  # Each parameter's place in `Work.views`, in rising order.
    positions: Ints  # Each parameter's place in the optimizer.
    rows: Ints  # Each parameter's row of `scalars`.
    # A row for each parameter, with an address for each of `Slots.all`, or 0 for one not in use. If any slot has an
    # extra, the extras' addresses follow, for all but `step`. The array is never written again, so it may be cached.
    words: Ints
    tensors: dict[str, list[Tensor]]  # The tensors of each slot that is in use.
    scalars: Scalars
    skip: Tensor | None  # A flag on the device: if it is nonzero, nothing may change.
    terms: dict[str, Tensor]  # For each of a measure's totals, the vector of the parameters' terms.

    def stored(self, slot: Slot, place: int) -> tuple[Tensor, Tensor | None]:
        """One parameter's tensor of a slot, and its extra, as the slot's format takes them."""
        extra = slot.extra.as_argument(self.tensors[slot.extra.name][place]) if slot.extra else None
        return slot.as_argument(self.tensors[slot.name][place]), extra


class Partials(NamedTuple):
    """Flat views of where a reduction has left its totals, for the parameters at `places` in the batch."""

    number: int  # The reduction's index in its round.
    places: Ints
    values: Sequence[Tensor]


# A part under way. Each `next` does its work up to the next pause, or to the end.
Run = Iterator[list[Partials]]


class Backend(ABC):
    """Runs one part of a rule on some tensors. It knows nothing of the order of a step, or of ranks."""

    name: ClassVar[str]
    # Whether it works on addresses. Its parameters are then dense, and their full-size slots lie as they do.
    is_kernel: ClassVar[bool] = False
    # Whether it reads scalars, `Batch.skip` among them, on the device. If not, it does only when capturable.
    reads_on_device: ClassVar[bool] = False
    can_capture: ClassVar[bool] = True
    # For kernels: the type of device that they are for, and what they take, in words.
    device_type: ClassVar[str] = ""
    takes: ClassVar[str] = ""

    def __init__(self, work: Work) -> None:
        """Prepares for the work. It may start to build kernels, but doesn't wait for them."""
        self.work = work

    @classmethod
    def can_run_on(cls, device: torch.device) -> bool:
        return cls.device_type in (device.type, "")

    @staticmethod
    def objection(device: torch.device) -> str | None:
        """The reason, if any, why "auto" should not choose this back end on a device of its type."""
        return None

    @staticmethod
    def check_tools() -> Hashable:
        """Identifies the tools that build its kernels, and raises BuildError if they are missing."""
        return None

    @abstractmethod
    def bind(self, batch: Batch) -> Run:
        """Gives the run that applies the part to a batch. Binding may refuse the batch, and writes nothing."""

    def commands(self, batch: Batch) -> list[Command]:
        """Binds work that has no pauses, and gives the commands that do all of it. The caller keeps `batch` alive."""
        return [partial(next, self.bind(batch))]
