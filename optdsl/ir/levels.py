"""Levels: how often a value varies, with the parameter seen as a batch of matrices."""

from __future__ import annotations

from enum import Enum, IntEnum

# Stands as the axis of a reduction that keeps only the parameter's first one.
PER_NEURON = 0


class Level(Enum):
    """Each member is the set of things that a value may vary with. They are listed coarsest first."""

    GROUP = frozenset[str]()
    TENSOR = frozenset({"tensor"})
    # One value for each slice along the parameter's own first axis. Without views it is used from rank 3 up, where
    # a slice is whole matrices. With views, the checker keeps it apart from the three levels that follow.
    NEURON = frozenset({"tensor", "neurons"})
    MATRIX = frozenset({"tensor", "neurons", "batch"})
    ROW = frozenset({"tensor", "neurons", "batch", "rows"})
    COLUMN = frozenset({"tensor", "neurons", "batch", "columns"})
    ELEMENT = frozenset({"tensor", "neurons", "batch", "rows", "columns"})
    # A matrix of any sizes for each matrix of the batch. No kernel sees one.
    SHAPED = frozenset({"tensor", "neurons", "batch", "rows", "columns", "sizes"})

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

    @property
    def reduced_axes(self) -> tuple[int | None, ...]:
        """The axes of the reductions that take a full-size value to this level."""
        if self in (Level.GROUP, Level.TENSOR, Level.NEURON):
            return (PER_NEURON if self is Level.NEURON else None,)
        return tuple(axis for axis in _AXES if not self.has_axis(axis))

    def reduced(self, axis: int | None) -> Level:
        """The level left by reducing along axis -1 or -2, to each neuron, or along every axis."""
        if axis is None:
            return Level.GROUP if self is Level.GROUP else Level.TENSOR
        if axis == PER_NEURON:
            return Level(self.value & Level.NEURON.value)
        return Level(self.value - {_AXES[axis]})


class Scope(IntEnum):
    """Which parameters are sure to agree in a scalar, widest first."""

    OPTIMIZER = 0
    GROUP = 1
    PARAMETER = 2

    def __str__(self) -> str:
        return self.name.lower()


# The levels that tell the last two axes from the others.
OF_MATRICES = (Level.MATRIX, Level.ROW, Level.COLUMN)
# The levels whose states may be stored without their reduced axes.
SQUEEZABLE = (Level.NEURON, Level.ROW, Level.COLUMN)
_AXES = {-1: "columns", -2: "rows"}


def join(*levels: Level) -> Level:
    """The coarsest level that covers all of `levels`."""
    return Level(frozenset[str]().union(*(level.value for level in levels)))
