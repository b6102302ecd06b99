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
    """One part of a rule, and the views that it is to run on. It stays the same from step to step."""

    rule: Rule
    variant: Variant
    part: Part
    device: torch.device
    slots: Slots
    flags: Flags
    capturable: bool
    differentiable: bool
    pauses: bool  # Whether it stops after each round, for its totals to be completed.
    views: Sequence[View]

    @cached_property
    def _rounded(self) -> list[Slot]:
        """The slots that it stores with random bits."""
        return [slot for slot in self.slots.all if slot.format.stochastic and slot.name in self.part.writes]

    @property
    def stochastic(self) -> bool:
        return bool(self._rounded)

    @property
    def rounds_floats_stochastically(self) -> bool:
        """Whether a kernel's loop needs random bits for its own casts."""
        return any(slot.format.is_cast for slot in self._rounded)

    @property
    def rounds_codes_stochastically(self) -> bool:
        """Whether a kernel has to hand random bits to a format's store."""
        return any(not slot.format.is_cast for slot in self._rounded)

    @property
    def reads_index(self) -> bool:
        return self.stochastic or self.variant.reads_index

    @cached_property
    def walks(self) -> list[Walk]:
        return [view.walk(self.part.has_axes, self.reads_index, self.slots.block) for view in self.views]

    def may_take_whole_matrices(self, lane: int) -> bool:
        """Phases finish the reductions within a matrix on the spot, and must pause when other ranks do."""
        view = self.views[lane]
        if self.walks[lane].transposed or any(axis >= len(view.whole) - 2 for axis, _ in view.splits):
            return False
        return not view.splits or any(each.phases for each in self.part.rounds)


@dataclass
class Scalars:
    """A row for each parameter group. Only the rows that a batch names are up to date."""

    options: list[dict[str, Any]]
    values: list[GroupValues]
    # The values that follow the flags, for kernels. A row of `on_device` has tensors, which are 0 here.
    numbers: npt.NDArray[np.float64]
    on_device: set[int]


class Batch(NamedTuple):
    """The tensors of one step, for the views that have a gradient. A back end keeps none of them."""

    lanes: Ints  # Each parameter's place in `Work.views`, in rising order.
    positions: Ints  # Its place in the optimizer.
    rows: Ints  # Its row of `scalars`.
    # A row for each parameter. It has an address for each of `Slots.all`, or 0 for one not in use. If any has an
    # extra, the address of that follows for each but `step`. Nothing writes to an array once it is in a batch.
    words: Ints
    tensors: dict[str, list[Tensor]]  # For each slot that is in use.
    scalars: Scalars
    skip: Tensor | None  # If it is nonzero, nothing may change.
    terms: dict[str, Tensor]  # For each slot of terms, the vector that they lie in.


class Partials(NamedTuple):
    """Flat views of where a reduction has left its totals, for the parameters at `places` in the batch."""

    number: int  # Among the reductions of its round.
    places: Ints
    values: Sequence[Tensor]


# Each `next` does the work up to the next pause, or all of it.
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
        """It may start a build, and does not wait for one."""
        self.work = work

    @classmethod
    def can_run_on(cls, device: torch.device) -> bool:
        return cls.device_type in (device.type, "")

    @staticmethod
    def objection(device: torch.device) -> str | None:
        """Why "auto" should pass it over on a device that it is for."""
        return None

    @staticmethod
    def check_tools() -> Hashable:
        """Raises BuildError if what builds its kernels is missing. The result changes if those tools do."""
        return None

    @abstractmethod
    def bind(self, batch: Batch) -> Run:
        """It may refuse, and writes nothing. The run applies the part, and advances `step` if that does."""

    def commands(self, batch: Batch) -> list[Command]:
        """Binds work that has no pauses, and gives the commands that do all of it. The caller keeps `batch` alive."""
        return [partial(next, self.bind(batch))]
