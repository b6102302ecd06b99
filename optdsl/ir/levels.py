"""Levels: how often a value varies, with the parameter seen as a batch of matrices."""

from __future__ import annotations

from enum import Enum, IntEnum


class Level(Enum):
    """Each member is the set of things that a value may vary with. They are listed coarsest first."""

    GROUP = frozenset[str]()
    TENSOR = frozenset({"tensor"})
    MATRIX = frozenset({"tensor", "batch"})
    ROW = frozenset({"tensor", "batch", "rows"})
    COLUMN = frozenset({"tensor", "batch", "columns"})
    ELEMENT = frozenset({"tensor", "batch", "rows", "columns"})
    # A matrix of any sizes for each matrix of the batch. No kernel sees one.
    SHAPED = frozenset({"tensor", "batch", "rows", "columns", "sizes"})

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def is_scalar(self) -> bool:
        """Whether a parameter has just one value of this level."""
        return self in (Level.GROUP, Level.TENSOR)

    def covers(self, other: Level) -> bool:
        """Whether a value of level `other` broadcasts to this level."""
        return self.value >= other.value

    def has_axis(self, axis: int) -> bool:
        """Whether values vary along axis -1 or -2. If not, that axis has size 1."""
        return _AXES[axis] in self.value

    def reduced(self, axis: int | None) -> Level:
        """The level left by reducing along axis -1 or -2, or along every axis."""
        if axis is None:
            return Level.GROUP if self is Level.GROUP else Level.TENSOR
        return Level(self.value - {_AXES[axis]})


class Scope(IntEnum):
    """Which parameters are sure to agree in a scalar, widest first."""

    OPTIMIZER = 0
    GROUP = 1
    PARAMETER = 2

    def __str__(self) -> str:
        return self.name.lower()


_AXES = {-1: "columns", -2: "rows"}


def join(*levels: Level) -> Level:
    """The coarsest level that covers all of `levels`."""
    return Level(frozenset[str]().union(*(level.value for level in levels)))
