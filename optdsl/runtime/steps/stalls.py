"""Warns when training has stopped although steps go on. The host never waits for a GPU to find that out."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.options import Group, is_capturing
from optdsl.runtime.model.rule import Rule

# GradScaler may need 16 overflows in a row to find its scale.
_SKIPS_IN_A_ROW = 25


class _Streak:
    """Counts the steps in a row for which something has held."""

    def __init__(self, length: int) -> None:
        self._length, self._count, self._was_reached = length, 0, False
        # On a GPU: the count, and its copy in the host's memory, which arrives when the device gets that far.
        self._remote: tuple[Tensor, Tensor] | None = None

    def has_reached_its_length(self, holds: Tensor) -> bool:
        """Counts a step. It is true once for each streak, and on a GPU some steps late."""
        if not memory.has_values(holds) or is_capturing():
            return False
        self._count = (self._count + 1) * bool(holds.tolist()) if holds.is_cpu else self._latest_count(holds)
        was_reached, self._was_reached = self._was_reached, self._count >= self._length
        return self._was_reached and not was_reached

    def _latest_count(self, holds: Tensor) -> int:
        if self._remote is None or self._remote[0].device != holds.device:
            with torch.inference_mode(False):
                count = torch.zeros((), dtype=torch.int64, device=holds.device)
                # This copy is in pinned memory. Its values are undefined until it arrives.
                self._remote = count, count.to("cpu", non_blocking=True).zero_()
        count, copy = self._remote
        return int(copy.copy_(count.add_(1).mul_(holds), non_blocking=True))


class Stalls:
    """Watches for the two ways in which one optimizer can stop moving the weights."""

    def __init__(self, rule: Rule) -> None:
        self._name, self._shared = rule.name, [state.name for state in rule.shared if state.is_read]
        self._skips, self._spoilt = _Streak(_SKIPS_IN_A_ROW), _Streak(1)

    def watch_skips(self, is_skipped: Tensor) -> None:
        if self._skips.has_reached_its_length(is_skipped):
            warnings.warn(
                f"{self._name} has skipped {_SKIPS_IN_A_ROW} steps in a row, because the gradients' norm was NaN or "
                "infinite. No weight moves until it is finite: check the loss, the data and the weights",
                stacklevel=2,
            )

    def watch_shared(self, groups: Sequence[Group]) -> None:
        states = [group[name] for group in groups for name in self._shared]
        if states and self._spoilt.has_reached_its_length(torch.stack(states).isnan().any()):
            warnings.warn(
                f"a state that all parameters of {self._name} share ({', '.join(self._shared)}) has become NaN, so "
                'training may have stopped. max_grad_norm=float("inf") skips a step whose gradients are not finite',
                stacklevel=2,
            )
