"""Warns when training has stopped although steps go on. The host never waits for a GPU to find that out."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optdsl.runtime.interrupts import Native
from optdsl.runtime.model import memory
from optdsl.runtime.model.options import Group, is_capturing
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Command

# GradScaler may need 16 overflows in a row to find its scale.
_SKIPS_IN_A_ROW = 25


class _Streak:
    """Counts the steps in a row for which something has held."""

    def __init__(self, length: int) -> None:
        self._length, self._was_reached = length, False
        self.count: Tensor | None = None

    def has_reached_its_length(self, holds: Tensor) -> bool:
        """Counts a step, and tells whether the streak has just reached its length. On a GPU that comes late."""
        if not memory.has_values(holds) or is_capturing():
            return False
        if self.count is None or self.count.device != holds.device:
            self.count = self._new_count(holds.device)
        self.count.add_(1).mul_(holds)
        if self._copy is not self.count:
            self._copy.copy_(self.count, non_blocking=True)
        was_reached, self._was_reached = self._was_reached, bool(self._seen >= self._length)
        return self._was_reached and not was_reached

    def _new_count(self, device: torch.device) -> Tensor:
        """Makes the count. On a GPU it gets a copy in pinned memory, which the host can read without waiting."""
        with torch.inference_mode(False):
            if device.type == "cpu":
                self._seen = np.zeros((), np.int64)
                count = self._copy = torch.from_numpy(self._seen)
            else:
                count = torch.zeros((), dtype=torch.int64, device=device)
                self._copy = count.to("cpu", non_blocking=True).zero_()
                self._seen = self._copy.numpy()
        return count


class Stalls:
    """Watches for the two ways in which one optimizer can stop moving the weights."""

    def __init__(self, rule: Rule) -> None:
        self._name, self._shared = rule.name, [state.name for state in rule.shared if state.is_read]
        self._skips, self._spoilt = _Streak(_SKIPS_IN_A_ROW), _Streak(1)

    def end_skips(self) -> list[Command]:
        """The commands that end a streak of skips, for a step that the host knows is not skipped."""
        return [] if self._skips.count is None else [Native(setattr, self, "_skips", _Streak(_SKIPS_IN_A_ROW))]

    def watch_skips(self, is_skipped: Tensor) -> None:
        if self._skips.has_reached_its_length(is_skipped):
            warnings.warn(
                f"{self._name} has skipped {_SKIPS_IN_A_ROW} steps in a row, because the gradients' norm was NaN or "
                "infinite. No weight moves until it is finite: check the loss, the data and the weights",
                stacklevel=2,
            )

    def watch_shared(self, groups: Sequence[Group]) -> None:
        """Warns when a shared state has become NaN."""
        states = [group[name] for group in groups for name in self._shared]
        if states and self._spoilt.has_reached_its_length(torch.stack(states).isnan().any()):
            warnings.warn(
                f"a state that all parameters of {self._name} share ({', '.join(self._shared)}) has become NaN, so "
                'training may have stopped. max_grad_norm=float("inf") skips a step whose gradients are not finite',
                stacklevel=2,
            )
