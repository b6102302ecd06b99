"""Joins `optimizer.state` with the hidden states, which stay out of it so that it has only torch's keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from optdsl.runtime.formats import Slots
from optdsl.runtime.placements import Owners


class StateStore(NamedTuple):
    visible: dict[Tensor, Any]
    hidden: dict[Tensor, dict[str, Tensor]]
    owners: Owners

    def read(self, param: Tensor) -> dict[str, Any]:
        state = self.visible.get(param)
        return {**state, **self.hidden.get(param, {})} if state else {}

    def write(self, param: Tensor, slots: Slots, values: Mapping[str, Tensor]) -> None:
        visible, hidden = self.visible.setdefault(param, {}), {slot.name for slot in slots.states if slot.is_hidden}
        for name, value in values.items():
            (self.hidden.setdefault(param, {}) if name in hidden else visible)[name] = value

    def drop_orphans(self) -> None:
        """Forgets the hidden states of parameters that no longer have state, so as not to keep those alive."""
        for param in [param for param in self.hidden if not self.visible.get(param)]:
            del self.hidden[param]
