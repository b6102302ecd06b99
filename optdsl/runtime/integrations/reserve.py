"""Creates offloaded state ahead of a backward pass, which would otherwise pin it one parameter at a time.

So if memory can't be pinned, the error comes before the pass has updated anything.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor

from optdsl.runtime.integrations.adapters.base import params_of
from optdsl.runtime.model.settings import setting_of
from optdsl.runtime.placements import pinned
from optdsl.runtime.steps.piecemeal import PiecemealStep


class Reserve:
    """Pins all new state at once, so that small tensors share pages, and a failure comes before any update."""

    def __init__(self) -> None:
        self._tried: dict[Any, set[int]] = {}  # For each part, the ids of the parameters that the last pass offloaded.
        self._unused: dict[int, tuple[Any, Tensor]] = {}  # The parameters that have state only for this reason.

    def take(self, part: Any) -> None:
        """Creates the state of an optimizer that has some to offload, and moves what it has on the device."""
        groups = (group for group in part.param_groups if setting_of(part._optdsl.rule, group, "offload"))
        trained = {id(x): (x, group) for group in groups for x in group["params"] if x.requires_grad}
        new = map(trained.__getitem__, trained.keys() - self._tried.get(part, set()))
        if any(part._optdsl.owners.placements_of(*each).offloaded for each in new):
            stateless = {id(x): (part, x) for x in params_of(part) if x.requires_grad and not part.state.get(x)}
            part.preinitialize()
            self._unused |= stateless
            # This stream fills the states that stay on the device, and a later hook may run on another.
            for wait in pinned.waits_for({param.device for param in params_of(part)}):
                wait()
        self._tried[part] = set(trained)

    def settle(self, steps: Iterable[PiecemealStep], is_last: bool) -> None:
        """Drops the state that no pass has used, which ordinary steps would not have made, once the last one ends."""
        for key in chain.from_iterable(step.updated for step in steps) if self._unused else ():
            self._unused.pop(key, None)
        while is_last and self._unused:
            part, param = self._unused.popitem()[1]
            part.state.pop(param, None)
            part._optdsl.hidden.pop(param, None)
