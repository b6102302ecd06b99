"""The state of a DTensor: DTensors that are split wherever they share an axis with their parameter."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.model.slots import Slot, Slots
from optdsl.runtime.model.view import Shape, level_shape
from optdsl.runtime.state.allocation import Allocator, live_form


class ShardedAllocator(Allocator):
    """Scalar state stays a plain tensor, which every rank keeps alike."""

    def complete(self, old: Mapping[str, Any], wanted: Collection[Slot], *, copy: bool = False) -> dict[str, Tensor]:
        dtensors.view_of(self.param, self.label)
        arrays = [slot for slot in wanted if slot.level != "tensor" and not slot.state.is_owned]
        given = [slot for slot in arrays if old.get(slot.name) is not None]
        old = {**old, **{slot.name: live_form(slot, old[slot.name], self.param, self.label) for slot in given}}
        held = {slot.name: self._local(slot, old[slot.name]) for slot in given}
        plain = Allocator(dtensors.local(self.param), self.label, self.slots, self.scalars_on_device, self.owned)
        new = plain.complete({**old, **held}, wanted, copy=copy)
        for slot in arrays:
            is_unchanged = new[slot.name] is held.get(slot.name) and dtensors.is_dtensor(old[slot.name])
            new[slot.name] = old[slot.name] if is_unchanged else self._placed(slot, new[slot.name])
        return new

    def _placements(self, slot: Slot) -> list[Any]:
        ndim = self.param.ndim
        varies = [size > 1 for size in level_shape((2,) * ndim, slot.level)]
        placements = []
        for placement in self.param.placements:
            axis, factor = dtensors.split_axis(placement, ndim), dtensors.split_factor(placement)
            if axis is None or not varies[axis]:
                placements.append(dtensors.api().Replicate())
                continue
            axis -= varies[:axis].count(False) if slot.state.squeezed else 0
            placements.append(type(placement)(axis) if factor is None else type(placement)(axis, split_factor=factor))
        return placements

    def _local(self, slot: Slot, value: Any) -> Any:
        if not issubclass(type(value), Tensor):
            return value
        self._check_shape(slot, value)
        what = f"state '{slot.name}' of {self.label}"
        return dtensors.own_part(value, self.param.device_mesh, self._placements(slot), what)

    def _placed(self, slot: Slot, local: Tensor) -> Any:
        stride = self.param.stride() if slot.level == "element" and not slot.is_coded else None
        return dtensors.placed(
            local, slot.shape(self.param.shape), self.param.device_mesh, self._placements(slot), stride
        )


def allocator_for(
    param: Tensor, label: str, slots: Slots, scalars_on_device: bool, owned: Mapping[str, Shape]
) -> Allocator:
    return (ShardedAllocator if dtensors.is_dtensor(param) else Allocator)(
        param, label, slots, scalars_on_device, owned
    )
