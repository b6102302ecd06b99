"""Where a slot's values lie: on which device, which part of the whole is on this rank, and with which owner."""

from optdsl.runtime.distributed.dtensors import any_on_a_mesh, local, local_tensors, whole
from optdsl.runtime.placements.base import Home, Outline, Placement, Placements
from optdsl.runtime.placements.copies import copies_of
from optdsl.runtime.placements.owners import Owners
from optdsl.runtime.placements.rows import is_worth_cutting

__all__ = [
    "Home",
    "Outline",
    "Owners",
    "Placement",
    "Placements",
    "any_on_a_mesh",
    "copies_of",
    "is_worth_cutting",
    "local",
    "local_tensors",
    "whole",
]
