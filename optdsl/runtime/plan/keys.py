"""The key of a bucket, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.common.interface import has_state
from optdsl.common.views import Seen
from optdsl.runtime.backends.base import Backend
from optdsl.runtime.backends.torch.matrices import prefers_bfloat16
from optdsl.runtime.backends.torch.single import SingleBackend
from optdsl.runtime.formats import Slot, Slots
from optdsl.runtime.model.options import given_names, is_capturing
from optdsl.runtime.model.rule import Flags, GroupValues, MatrixStage, Options, Rule, Variant, holds
from optdsl.runtime.model.settings import Settings, capture_refusal
from optdsl.runtime.placements import Placement, Placements
from optdsl.runtime.plan import routing
from optdsl.runtime.plan.routing import Route


@dataclass(frozen=True)
class BucketKey:
    """All that decides which code updates a parameter. Parameters with equal keys form a bucket, in any group."""

    rule: Rule
    variant: Variant
    settings: Settings
    route: Route
    device: torch.device
    slots: Slots
    seen: Seen  # The shape, as far as group values read it: all of it, ones that give its rank, or nothing.
    is_sparse: bool
    is_empty: bool
    arrays: Placements  # Where the parameters and their state lie. `placements` adds where the scalars do.
    is_fake: bool  # Under FakeTensorMode nothing can be read, as under capture.
    is_addressed: bool  # Whether the tensors are plain memory, whose addresses can be taken.
    pauses: bool  # Whether these are shards whose update must stop for totals from other ranks.
    # Whether the optimizer computes shared values on this GPU. Every rule then keeps its scalars there too.
    waits: bool
    reads_flags: bool = False  # Whether the host waits for those values all the same, to settle a flag.
    in_rows: bool = False  # Whether only the rows that a sparse gradient names are touched. If not, it is made dense.
    joins_rows: bool = False  # Whether a format stores several of those rows together, as it does a vector's elements.
    missing: frozenset[str] = frozenset()  # The states that the rule only reads, and that don't exist.
    flag_values: tuple[bool | None, ...] = ()  # For each of the variant's flags, with None for one that is not read.
    apart: Hashable = None  # Anything else that the members must agree in, such as the shape for a matrix stage.
    # The keys that `with_flags` has made from this one, so that each works out its properties only once.
    _flagged: dict[Hashable, BucketKey] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.slots, self.settings, self.route, self.seen, self.flag_values, self.apart))

    @property
    def backend(self) -> type[Backend]:
        return SingleBackend if self.is_empty else self.route.backend

    @property
    def capturable(self) -> bool:
        """Whether the update reads no tensor on the host, as a CUDA graph requires."""
        reads_nothing = self.settings.capturable or self.is_fake or (self.waits and not self.reads_flags)
        return reads_nothing and self.route.backend.can_capture and not self.is_sparse

    @property
    def scalars_on_device(self) -> bool:
        return self.capturable or self.waits or self.pauses or self.route.backend.reads_on_device

    @property
    def is_on_host(self) -> bool:
        """Whether a kernel on the host does all of the bucket's work."""
        return self.backend.is_kernel and not (self.scalars_on_device or self.stage or self.owned)

    @cached_property
    def skips_on_device(self) -> bool:
        """Whether the back end itself obeys `skip`. Shards do so only if all ranks would, to keep their collectives."""
        is_free = self.capturable or (self.route.backend.reads_on_device and not self.pauses)
        return is_free and not self.is_sparse and (self.is_fake or not (self.stage and self.stage.reads_host))

    @property
    def build(self) -> Hashable:
        """Identifies the bucket's kernels, so that a failure to build them can be remembered."""
        return self.route.backend, self.slots, self.device, self.flag_values

    @cached_property
    def placements(self) -> Placements:
        return self.arrays._replace(scalars_on_device=self.scalars_on_device)

    @cached_property
    def wrapped(self) -> list[tuple[Slot, Placement]]:
        """The slots whose stored objects are not the raw local tensors that a back end takes."""
        placed = ((slot, self.placements.of(slot.state)) for slot in (self.slots.param, self.slots.grad, *self.kept))
        return [(slot, placement) for slot, placement in placed if placement.opens or slot.format.opens]

    @cached_property
    def flags(self) -> Flags:
        return dict(zip(self.variant.flags, self.flag_values, strict=True))

    @cached_property
    def states(self) -> list[Slot]:
        """The slots of the states that exist under these flags, without scratch or owned ones."""
        return [slot for slot in self.slots.states if slot.state.is_kept and holds(slot.state.guard, self.flags)]

    @cached_property
    def kept(self) -> list[Slot]:
        """The slots that the back end finds in the optimizer's state, beside `step`."""
        return [*self.states, *self.slots.of_weights]

    @cached_property
    def stored(self) -> list[tuple[str, Callable[[Any], Any], bool]]:
        """How to find `step` and each kept slot: its name, a getter for it, and whether it is a hidden state."""
        return [(slot.name, itemgetter(slot.name), slot.is_hidden) for slot in (self.slots.step, *self.kept)]

    @cached_property
    def mode_states(self) -> dict[str, Slot]:
        """The slots that the rule writes and that exist only under some mode, by name."""
        return {x.name: x for x in self.states if x.state.follows_mode and x.name in self.variant.writes}

    @cached_property
    def owned(self) -> list[Slot]:
        return [slot for slot in self.slots.owned if holds(slot.state.guard, self.flags)]

    @cached_property
    def is_offloaded(self) -> bool:
        """Whether any of the bucket's states lies on the host, away from its parameter."""
        return any(self.arrays.offloads(slot.state) for slot in (*self.kept, *self.owned))

    @cached_property
    def terms(self) -> list[Slot]:
        return [slot for slot in self.slots.states if slot.state.is_term]

    @cached_property
    def keeps_state(self) -> bool:
        """Whether state that is made for the bucket is stored. A rule that writes none has it dropped afterwards."""
        stored = [*self.states, *self.owned, *[self.slots.param] * len(self.slots.of_weights)]
        return self.rule.advances or any(slot.name in self.variant.writes for slot in stored)

    @cached_property
    def lacks_state(self) -> bool:
        """Whether a state is missing that an update would create. The last flag of its guard asks if it exists."""
        return any(each.name in self.missing and holds(each.guard[:-1], self.flags) for each in self.variant.states)

    @cached_property
    def stage(self) -> MatrixStage | None:
        return None if self.is_empty else self.variant.stage_under(self.flags)

    @property
    def is_stage_general(self) -> bool:
        """Whether the matrix stage has to compute both sides of a condition, because a flag is not read."""
        return self.stage is not None and None in map(self.flags.get, self.stage.flags)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What group values read beside the options: the shape, facts about the machine, and which states exist."""
        existing = {has_state(name): name not in self.missing for name in self.variant.only_read}
        return given_names(self.rule, self.slots.machine_eps, self.seen, prefers_bfloat16(self.device)) | existing

    def with_tensors_read(self, options: Options) -> dict[str, Any]:
        return {name: self._read(name, x) if isinstance(x, (tuple, Tensor)) else x for name, x in options.items()}

    def _read(self, name: str, value: Any) -> Any:
        """An option, a table's row or one of its numbers, with each tensor read."""
        if isinstance(value, tuple):
            return tuple(self._read(name, each) for each in value)
        return self._read_tensor(name, value) if isinstance(value, Tensor) else value

    def _read_tensor(self, name: str, value: Tensor) -> float | Tensor:
        """An option that holds a tensor, as a number, or as a tensor on the device where the host must not read it."""
        stays_on_device = self.route.backend.reads_on_device and value.device.type != "cpu"
        if not (self.capturable or self.settings.differentiable or stays_on_device):
            return float(value.detach())
        if value.device != self.device and is_capturing():
            raise RuntimeError(f"{name} is on {value.device}: to follow it, a captured step needs it on {self.device}")
        return value.to(self.device, torch.float64).reshape(())

    def group_values(self, options: Options) -> tuple[GroupValues, tuple[bool | None, ...]]:
        """The variant's group values, and its flags, with None for one that can't be read."""
        for name, is_misused in self.variant.none_misuses.items():
            misused = options[name] is None and is_misused(options)
            # If it rests on a tensor that can't be read, both sides are computed.
            if (self.capturable and isinstance(misused, Tensor)) or misused:
                raise TypeError(f"{self.rule.name}: {name} is None, but with these options the update uses it")
        values: Any = self.variant.group_values(options)
        flags = values[: len(self.variant.flags)]
        if self.settings.differentiable or not self.capturable:
            flags = tuple(map(bool, flags))
            values = values._replace(**dict(zip(self.variant.flags, flags, strict=True)))
        return values, tuple(None if isinstance(flag, Tensor) else flag for flag in flags)

    def spares_rows(self, options: Options) -> bool:
        """Whether these options let the rule run on just the rows of a sparse gradient."""
        return bool(self.variant.sparse and not self.joins_rows and self.variant.sparse.spares_rows(options))

    def with_flags(self, given: Options, failures: Collection[Hashable]) -> BucketKey:
        """This key with the flags that follow from a group's options and shared values, and a route that suits them."""
        options = self.facts | self.with_tensors_read(given)
        if self.in_rows and not self.spares_rows(options):
            route = routing.made_dense(self.variant, self.joins_rows)
            return replace(self, in_rows=False, route=route).with_flags(given, failures)
        if (settled := self._flagged.get(flags := self.group_values(options)[1])) is None:
            settled = self._flagged[flags] = replace(self, flag_values=flags)
        if (reads_host := settled.stage and settled.stage.reads_host) and self.settings.capturable:
            raise capture_refusal(self.rule)
        if settled.build in failures and self.settings.backend == "auto":
            return replace(self, route=routing.instead_of(self.route.backend)).with_flags(given, failures)
        if None not in settled.flag_values:
            return settled
        objection = settled._objection_to_unread_flags(options)
        if (objection or reads_host) and self.waits and not (self.settings.capturable or self.is_fake):
            return replace(self, reads_flags=True).with_flags(given, failures)
        if objection:
            raise RuntimeError(f"{self.rule.name}: {objection} must be a number, not a tensor")
        return replace(settled, route=Route(SingleBackend, "a condition depends on a tensor option that can't be read"))

    def _objection_to_unread_flags(self, options: Options) -> str | None:
        """Names the option that must be read, if computing both sides of the unread conditions won't do."""
        for state in self.variant.states:
            if holds(state.guard, self.flags) is None:
                names = " and ".join(name for name in state.guard_fields if isinstance(options[name], Tensor))
                return f"{names} decides whether the state '{state.name}' exists, so with capturable=True it"
        if self.pauses:
            return "with capturable=True and sharded parameters, an option that a condition depends on"
        if self.is_stage_general and len(self.owned) < len(self.slots.owned):
            return "with capturable=True, an option that its matrix work depends on"
        return None
