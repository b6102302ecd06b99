"""Allocates a parameter's state, and brings state that exists into the form that the back ends need."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime import layout
from optdsl.runtime.ops import level_shape
from optdsl.runtime.precision import Precision
from optdsl.runtime.rule import State, Variant
from optdsl.runtime.sharding import dtensors

STEP = State("step", "tensor")


class StateError(ValueError, RuntimeError):
    """State that doesn't fit its parameter."""


@dataclass(frozen=True)
class StateLayout:
    """Where and how the state of one parameter is kept."""

    param: Tensor
    label: str
    variant: Variant
    precision: Precision
    scalars_on_device: bool

    def shape(self, state: State) -> tuple[int, ...]:
        if state.level == "tensor":
            return ()
        shape = list(level_shape(self.param.shape, state.level))
        if state.squeezed:
            del shape[-1 if state.level == "row" else -2]
        return tuple(shape)

    def complete(self, old: Mapping[str, Any], wanted: Collection[State], *, copy: bool = False) -> dict[str, Tensor]:
        """`step` and the `wanted` states: from `old` where it has them, and new otherwise.

        `old` holds the markers too. It is left as it is, and with `copy` the result shares no memory with it.
        """
        old = {key: value for key, value in old.items() if value is not None or key == "step"}
        new: dict[str, Tensor] = {}
        if old.get("step") is not None:
            new["step"] = self._conformed(STEP, old["step"], copy)
        else:
            # torch's SGD and Muon count no steps.
            new["step"] = self._filled(STEP, float(any(state.name in old for state in self.variant.states)))
        for state in wanted:
            if state.marks is not None:
                new[state.name] = self._marker(state, old, new)
            elif state.name in old:
                new[state.name] = self._conformed(state, old[state.name], copy)
            elif old and not state.guard and new["step"] != 0:
                raise StateError(f"the state of {self.label} has been stepped, but lacks '{state.name}'")
            else:
                new[state.name] = self._filled(state, state.fill)
        return new

    def _marker(self, marker: State, old: Mapping[str, Any], new: Mapping[str, Tensor]) -> Tensor:
        """1 while the marked state is unused. Values that someone else has put there count as a use."""
        if marker.marks not in old:
            return self._filled(marker, 1.0)
        if marker.name in old and self.scalars_on_device:
            return self._conformed(marker, old[marker.name], copy=False)
        marked = next(state for state in self.variant.states if state.name == marker.marks)
        claimed = old[marker.name] if marker.name in old else new["step"] == 0
        is_unused = claimed.is_meta or (bool(claimed) and self._holds_only(new[marked.name], marked.fill))
        return self._filled(marker, float(is_unused))

    def _holds_only(self, state: Tensor, value: float) -> bool:
        held = dtensors.local(state)
        return held.is_meta or torch.equal(held, fill(torch.empty_like(held), value))

    def _home(self, state: State) -> tuple[torch.dtype, torch.device]:
        dtype = self.precision.of_state(state)
        if state.level == "tensor":
            return dtype, self.param.device if self.scalars_on_device else torch.device("cpu")
        return dtype.to_complex() if self.precision.is_complex else dtype, self.param.device

    def _empty(self, state: State) -> Tensor:
        dtype, device = self._home(state)
        # An inference tensor could not be updated by a later step outside that mode.
        with torch.inference_mode(False):
            if state.level == "element":
                return torch.empty_like(self.param, dtype=dtype, device=device)
            if state.level == "tensor":
                return torch.empty((), dtype=dtype, device=device)
            return self.param.new_empty(self.shape(state), dtype=dtype, device=device)

    def _filled(self, state: State, value: float) -> Tensor:
        return fill(self._empty(state), value)

    def _conformed(self, state: State, value: Any, copy: bool) -> Tensor:
        if state.level == "tensor" and isinstance(value, Real):
            return self._filled(state, float(value))
        if not isinstance(value, Tensor):
            raise StateError(f"state '{state.name}' of {self.label} must be a tensor, not {type(value).__name__}")
        return self._conformed_tensor(state, value, copy)

    def _check_shape(self, state: State, value: Tensor) -> None:
        shape = self.shape(state)
        if value.shape != shape and not (state.level == "tensor" and value.numel() == 1):
            raise StateError(
                f"state '{state.name}' of {self.label} has shape {tuple(value.shape)}, where {shape} is needed"
            )

    def _conformed_tensor(self, state: State, value: Tensor, copy: bool) -> Tensor:
        self._check_shape(state, value)
        shape = self.shape(state)
        dtype, device = self._home(state)
        # torch casts scalar state to the parameter's dtype on loading, so it may have become complex.
        if value.is_complex() and state.level == "tensor":
            value, copy = value.real, True
        if value.is_complex() != dtype.is_complex:
            raise StateError(f"state '{state.name}' of {self.label} has dtype {value.dtype}, where {dtype} is needed")
        if (
            not copy
            and (value.dtype, value.device, value.shape) == (dtype, device, shape)
            and self._lies_well(state, value)
        ):
            return value
        dense = value if value.layout == torch.strided else value.to_dense()
        return self._empty(state).copy_(dense.reshape(shape))

    def _lies_well(self, state: State, value: Tensor) -> bool:
        """A kernel walks the parameter and its full-size state with one index."""
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            return False
        if state.level != "element":
            return value.is_contiguous()
        return layout.same_order(value, self.param) if layout.is_dense(self.param) else layout.is_dense(value)


def fill(state: Tensor, value: float) -> Tensor:
    """Fills a state, both parts of a complex one, rounding a number that is too large to infinity."""
    parts = torch.view_as_real(state) if state.is_complex() else state
    if abs(value) > torch.finfo(parts.dtype).max:
        value *= float("inf")
    parts.fill_(value)
    return state


class StateStore:
    """`optimizer.state`, joined with the hidden markers, which must stay out of it to keep torch's keys."""

    def __init__(self, visible: dict[Tensor, Any], markers: dict[Tensor, dict[str, Tensor]]) -> None:
        self.visible, self.markers = visible, markers

    def read(self, param: Tensor) -> dict[str, Any]:
        state = self.visible.get(param)
        return {**state, **self.markers.get(param, {})} if state else {}

    def drop_orphans(self) -> None:
        """Forgets the markers of parameters that no longer have state, so as not to keep those alive."""
        for param in [param for param in self.markers if not self.visible.get(param)]:
            del self.markers[param]

    def write(self, param: Tensor, variant: Variant, values: Mapping[str, Tensor]) -> None:
        hidden = {state.name for state in variant.states if state.marks is not None}
        for name, value in values.items():
            (self.markers if name in hidden else self.visible).setdefault(param, {})[name] = value
