"""What `optimizer.plan()` returns."""

import textwrap
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Assignment:
    """Parameters of one group that a back end serves for one reason."""

    group: int
    backend: str
    reason: str
    # Their names if the optimizer was given names, and otherwise their positions as in `state_dict()`.
    names: tuple[str | int, ...]
    params: tuple[Tensor, ...] = field(repr=False, compare=False)

    def __str__(self) -> str:
        names = textwrap.shorten(", ".join(map(str, self.names)), 60, placeholder=" ...")
        count = f"{len(self.names)} parameter{'' if len(self.names) == 1 else 's'}"
        return f"group {self.group}: {self.backend} for {count} ({names}), because {self.reason}"


class Plan(list[Assignment]):
    """A list of assignments that prints as one line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))
