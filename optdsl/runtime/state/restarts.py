"""Random bits depend on `step`. So a parameter whose count starts again, with a new state or a new optimizer, would
round as it did before, and the errors would add up. Each such restart has a stream of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.options import is_capturing

# The key in a state after the first, and the attribute by which the parameter outlives its state and its optimizer.
KEY, _LATEST = "rounding_restart", "_optdsl_rounding_restart"
# The key in a saved group, for its parameters that have no state yet.
PENDING = "rounding_restarts"


def number_of(param: Tensor, state: Mapping[str, Any]) -> int:
    """0 for a parameter's first state."""
    if not memory.has_values(param):
        return 0
    if state.get(KEY) is not None:
        return int(state[KEY])
    is_again = hasattr(param, _LATEST) and not is_capturing() and not state.get("step")
    return getattr(param, _LATEST) + 1 if is_again else 0


def pending(param: Tensor, state: Mapping[str, Any] | None) -> int:
    """The number that a parameter's state will get, unless it has one."""
    return 0 if not hasattr(param, _LATEST) or KEY in (state or {}) else number_of(param, state or {})


def record(param: Tensor, state: dict[str, Any], number: int) -> None:
    setattr(param, _LATEST, number)
    if number:
        state[KEY] = torch.tensor(number, device="cpu")


def expect(param: Tensor, number: int) -> None:
    """Has the parameter's next state take this number."""
    if number or hasattr(param, _LATEST):
        setattr(param, _LATEST, number - 1)
