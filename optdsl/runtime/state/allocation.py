"""Allocates a parameter's state, and brings state that exists into the form that the back ends need."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model import blocks, memory
from optdsl.runtime.model.errors import StateError
from optdsl.runtime.model.quantized import Coded, Quantized
from optdsl.runtime.model.slots import REMAINDER, Slot, Slots
from optdsl.runtime.model.view import Shape
from optdsl.runtime.state import coded, weights
from optdsl.runtime.state.pending import PENDING


@dataclass(frozen=True)
class Allocator:
    """For one parameter."""

    param: Any
    label: str
    slots: Slots
    scalars_on_device: bool
    owned: Mapping[str, Shape]  # The shapes of the owned states, as this rank holds them.

    def complete(self, old: Mapping[str, Any], wanted: Collection[Slot], *, copy: bool = False) -> dict[str, Tensor]:
        """`step` and the `wanted` states: from `old` where it has them, and new otherwise.

        `old` holds the hidden states too, and may be in a checkpoint's form. It is left as it is, and with `copy`
        the result shares no memory with it.
        """
        old = {key: value for key, value in old.items() if value is not None or key == "step"}
        old |= {
            slot.name: live_form(slot, old[slot.name], self.param, self.label) for slot in wanted if slot.name in old
        }
        # torch's SGD and Muon count no steps.
        count = old["step"] if old.get("step") is not None else any(slot.name in old for slot in self.slots.all_states)
        new = {"step": self._conformed(self.slots.step, count, copy)}
        for slot in wanted:
            if slot.is_hidden:
                new[slot.name] = self._is_new(slot, old, new)
            elif slot.name in old:
                new[slot.name] = self._conformed(slot, old[slot.name], copy)
            elif (
                old
                and PENDING not in old
                and not (slot.state.guard or slot.state.follows_mode or slot in self.slots.remainders)
                and memory.has_values(new["step"])
                and new["step"] != 0
            ):
                raise StateError(f"the state of {self.label} has been stepped, but lacks '{slot.name}'")
            else:
                new[slot.name] = fill(self._empty(slot), slot.state.fill)
        return new

    def _is_new(self, slot: Slot, old: Mapping[str, Any], new: Mapping[str, Tensor]) -> Tensor:
        """1 while the state that it tracks is unused. Values that someone else has put there count as a use."""
        tracked = next(each for each in self.slots.all_states if each.name == slot.state.tracks)
        if tracked.name not in old:
            return fill(self._empty(slot), 1.0)
        if slot.name in old and self.scalars_on_device:
            return self._conformed(slot, old[slot.name], copy=False)
        claimed, held = old[slot.name] if slot.name in old else new["step"] == 0, new[tracked.name]
        is_unused = not (memory.has_values(claimed) and memory.has_values(held)) or (
            bool(claimed) and torch.equal(held, fill(held.new_empty(()), tracked.state.fill).expand(held.shape))
        )
        return fill(self._empty(slot), float(is_unused))

    def _device(self, slot: Slot) -> torch.device:
        return torch.device("cpu" if slot.level == "tensor" and not self.scalars_on_device else self.param.device)

    def _shape(self, slot: Slot) -> Shape:
        return self.owned[slot.name] if slot.state.is_owned else slot.shape(self.param.shape)

    def _empty(self, slot: Slot) -> Tensor:
        dtype, device = slot.format.tensor_dtype, self._device(slot)
        # An inference tensor could not be updated by a later step outside that mode.
        with torch.inference_mode(False):
            if slot.is_coded:
                return Quantized.empty(self.param)
            if slot.level == "element":
                return torch.empty_like(self.param, dtype=dtype, device=device)
            if slot.level == "tensor":
                return torch.empty((), dtype=dtype, device=device)
            empty: Tensor = self.param.new_empty(self._shape(slot), dtype=dtype, device=device)
            return empty

    def _check_shape(self, slot: Slot, value: Tensor) -> tuple[int, ...]:
        shape = self._shape(slot)
        if value.shape != shape and not (slot.level == "tensor" and value.numel() == 1):
            raise StateError(
                f"state '{slot.name}' of {self.label} has shape {tuple(value.shape)}, where {shape} is needed"
            )
        return shape

    def _conformed(self, slot: Slot, value: object, copy: bool) -> Tensor:
        if not isinstance(value, Tensor):
            if slot.level == "tensor" and isinstance(value, Real):
                return fill(self._empty(slot), float(value))
            raise StateError(f"state '{slot.name}' of {self.label} must be a tensor, not {type(value).__name__}")
        shape, dtype = self._check_shape(slot, value), slot.format.tensor_dtype
        # torch casts scalar state to the parameter's dtype on loading, so it may have become complex.
        if value.is_complex() and slot.level == "tensor":
            value, copy = value.real, True
        if value.is_complex() != dtype.is_complex or (slot in self.slots.remainders and value.dtype != dtype):
            raise StateError(f"state '{slot.name}' of {self.label} has dtype {value.dtype}, where {dtype} is needed")
        is_alike = (value.dtype, value.device, value.shape) == (dtype, self._device(slot), shape)
        if not copy and is_alike and self._lies_well(slot, value):
            return value
        # Other processes may be stepping it too, as in Hogwild, and a copy would be this one's alone.
        if not copy and is_shared(value) and value.device == self._device(slot):
            if slot.level == "tensor" and value.is_floating_point():
                return value
            if is_shared(self.param):
                raise StateError(
                    f"state '{slot.name}' of {self.label} is in shared memory, but is not a {dtype} tensor laid out "
                    "as its parameter is: pass state_dtype, or call share_memory() on this optimizer"
                )
        dense = value if value.layout == torch.strided else value.to_dense()
        return self._empty(slot).copy_(dense if dense.shape == shape else dense.reshape(shape))

    def _lies_well(self, slot: Slot, value: Tensor) -> bool:
        """A kernel finds the parameter and its full-size state at one offset."""
        if slot.is_coded or isinstance(value, Coded):
            return slot.is_coded and isinstance(value, Quantized)
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            return False
        if slot.level != "element":
            return value.is_contiguous()
        return memory.same_order(value, self.param) if memory.is_dense(self.param) else memory.is_dense(value)


def live_form(slot: Slot, value: Any, param: Tensor, label: str) -> Any:
    """Undoes the form in which a checkpoint holds a state, for a library that puts it straight in `optimizer.state`."""
    if slot.name == REMAINDER:
        return weights.live_form(value)
    return coded.live_form(value, param, f"state '{slot.name}' of {label}") if isinstance(value, Mapping) else value


def is_shared(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and memory.has_address(value) and value.is_shared()


def fill(state: Tensor, value: float) -> Tensor:
    """Fills a state, both parts of a complex one, rounding a number that is too large to infinity."""
    if isinstance(state, Quantized):
        blocks.fill(state.codes, state.scales, value)
        return state
    parts = torch.view_as_real(state) if state.is_complex() else state
    if value and abs(value) > torch.finfo(parts.dtype).max:
        value *= float("inf")
    parts.fill_(value)
    return state
