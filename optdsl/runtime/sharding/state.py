"""The state of a DTensor: DTensors that are split wherever they share an axis with their parameter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.ops import level_shape
from optdsl.runtime.rule import State
from optdsl.runtime.sharding import dtensors
from optdsl.runtime.state import StateError, StateLayout


class ShardedLayout(StateLayout):
    """Scalar state stays a plain tensor, which every rank keeps alike. Nothing here communicates."""

    param: Any

    def complete(self, old: Mapping[str, Any], wanted: Collection[State], *, copy: bool = False) -> dict[str, Tensor]:
        dtensors.shard_of(self.param, self.label)
        arrays = [state for state in wanted if state.level != "tensor"]
        held = {each.name: self._local(each, old[each.name]) for each in arrays if old.get(each.name) is not None}
        plain = StateLayout(**vars(replace(self, param=dtensors.local(self.param))))
        new = plain.complete({**old, **held}, wanted, copy=copy)
        for state in arrays:
            is_unchanged = new[state.name] is held.get(state.name) and dtensors.is_dtensor(old[state.name])
            new[state.name] = old[state.name] if is_unchanged else self._placed(state, new[state.name])
        return new

    def _placements(self, state: State) -> list[Any]:
        ndim = self.param.ndim
        varies = [size > 1 for size in level_shape((2,) * ndim, state.level)]
        placements = []
        for placement in self.param.placements:
            axis, factor = dtensors.split_axis(placement, ndim), dtensors.split_factor(placement)
            if axis is None or not varies[axis]:
                placements.append(dtensors.api().Replicate())
                continue
            axis -= varies[:axis].count(False) if state.squeezed else 0
            placements.append(type(placement)(axis) if factor is None else type(placement)(axis, split_factor=factor))
        return placements

    def _local(self, state: State, value: Any) -> Any:
        """This rank's part of a state that is placed as it should be, or that is whole, as in a full checkpoint."""
        if not isinstance(value, Tensor):
            return value
        self._check_shape(state, value)
        mesh, placements = self.param.device_mesh, self._placements(state)
        if not dtensors.is_dtensor(value):
            return dtensors.locate(self.shape(state), mesh, placements, self.label).cut_from(value).clone()
        if not dtensors.placed_alike(value, mesh, placements):
            raise StateError(
                f"state '{state.name}' of {self.label} is placed as {_placing(value)}, "
                f"where {tuple(placements)} on {mesh} is needed"
            )
        return dtensors.local(value)

    def _placed(self, state: State, local: Tensor) -> Tensor:
        shape = torch.Size(self.shape(state))
        stride = self.param.stride() if state.level == "element" else torch.empty(shape, device="meta").stride()
        with torch.inference_mode(False):
            placed: Tensor = dtensors.api().DTensor.from_local(
                local, self.param.device_mesh, self._placements(state), shape=shape, stride=stride
            )
            # An offloaded parameter is not on its mesh's device, which is where `from_local` puts a tensor.
            return placed.to(local.device)


def layout_type(param: Tensor) -> type[StateLayout]:
    return ShardedLayout if dtensors.is_dtensor(param) else StateLayout


def _placing(tensor: Any) -> str:
    return f"{tensor.placements} on {tensor.device_mesh}"
