"""What `optimizer.plan()` returns."""

import textwrap
from dataclasses import dataclass, field

from torch import Tensor

from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.members import Member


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


class PlanSummary(list[Assignment]):
    """A list of assignments that prints as one line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def summarize(inputs: Inputs, members: list[Member]) -> PlanSummary:
    summary = PlanSummary()
    for (number, route), positions in grouped(((x.group, x.key.route), x.position) for x in members).items():
        given, start = inputs.groups[number].get("param_names"), inputs.group_starts[number]
        names = tuple(given[at - start] if given else at for at in positions)
        params = tuple(inputs.params[at] for at in positions)
        summary.append(Assignment(number, route.backend.name, route.reason, names, params))
    return summary
