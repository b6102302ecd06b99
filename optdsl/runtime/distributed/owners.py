"""Moved to `optdsl.runtime.placements`."""

from optdsl.runtime.placements import Owners

__all__ = ["Owners"]
