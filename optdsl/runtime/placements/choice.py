"""The one place where placements are chosen."""

from typing import Any

from torch import Tensor

from optdsl.runtime.model.options import Group
from optdsl.runtime.placements.base import Placement, Placements
from optdsl.runtime.placements.shard import Shard

# Each may replace what those before it have chosen, or build on it.
PLACEMENTS: list[type[Placement]] = [Shard]


def placements_for(param: Tensor, group: Group, process_group: Any) -> Placements:
    """Where a parameter's arrays lie. Its scalars and its owned states are settled once its back end is known."""
    placements = Placements(plain := Placement(param.device), plain)
    for kind in PLACEMENTS:
        placements = kind.chosen(placements, param, group, process_group)
    return placements
