"""Moved to `optdsl.runtime.formats`."""

from optdsl.runtime.formats.slots import FLOAT32_EPS, FLOAT64_EPS, Slots

REMAINDER = "param:remainder"
__all__ = ["FLOAT32_EPS", "FLOAT64_EPS", "REMAINDER", "Slots"]
