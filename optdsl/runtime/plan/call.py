"""One call of `step()` or of a method, and what a plan for it is made of."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.interrupts import Command as Command
from optdsl.runtime.plan.inputs import Inputs


class Partition(NamedTuple):
    """Describes an optimizer that has only this rank's share of a model, in plain tensors."""

    ranks: Any  # The process group whose optimizers hold the rest, or None if there is no rest.
    is_flat: bool  # Whether the tensors are slices of concatenated parameters, and not whole ones.
    device: torch.device | None = None  # Where the ranks meet, if one of them may have no parameter to show it.


@dataclass(slots=True)
class Call:
    """What a call is given, and what each stage leaves for the later ones."""

    given: Inputs
    # The optimizer's own groups. Those of the inputs may be copies, with the options that compiled code has.
    live: Sequence[dict[str, Any]]
    partition: Partition | None = None
    is_traced: bool = False  # Whether compiled code is calling, which may hold the groups' tensors.
    goes_on: bool = False  # Whether the caller has more to write after the plan.
    parts: Any = None  # For a combined optimizer: a dict of the parts' own calls, by their numbers.

    selected: Inputs | None = None  # The parameters that the next rule runs on, or None if it is not to run.
    values: Any = None  # The `Values` of that rule: its totals and shared values.
    new_shared: Sequence[dict[str, Tensor]] = ()  # For each group, its shared states as the call will leave them.
    held: Any = None  # What the commands write through bare addresses, and so must stay alive until they have run.
    is_skipped: bool = False  # Whether the host has found that the step must change nothing.


# A stage may read anything and may refuse the call, but it writes only through the commands that it returns, if any.
Stage = Callable[[Call], Iterable[Command] | None]
# All stages of one list are checked before any of their commands runs. Only a step that opens with methods has more
# than one list, since the rest of it must see what those write.
Plan = Sequence[Sequence[Stage]]

_AS_IT_IS = nullcontext()


def autograd_if(is_differentiable: bool) -> AbstractContextManager[None]:
    """Switches autograd on for a differentiable part of a call. The executor has switched it off for the rest."""
    return torch.enable_grad() if is_differentiable else _AS_IT_IS
