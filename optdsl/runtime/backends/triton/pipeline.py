"""How a generated module describes its kernels to the launcher."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import triton.language as tl

from optdsl.runtime.model.rule import Guard, Level


class Numbering(tl.constexpr):  # type: ignore[misc]
    """Names for the positions from 0, as attributes that both kernels and the host can read.

    It is a `constexpr` so that Triton's cache of kernels depends on the positions, as it would not for an enum.
    """

    def __init__(self, *names: str) -> None:
        positions = {name: position for position, name in enumerate(names)}
        super().__init__(SimpleNamespace(**positions))
        self.__dict__.update(positions)


class Buffer(NamedTuple):
    """A value that one kernel computes and later ones read. `field` holds its address."""

    field: int
    level: Level
    operator: str = ""  # Of a reduction. The next field then holds the address of its partials.
    guard: Guard = ()


class Kernel(NamedTuple):
    """One loop of the schedule. It takes `flags` after the usual arguments, and runs if any guard holds."""

    function: Any
    level: Level
    flags: tuple[str, ...] = ()
    keeps: tuple[Buffer, ...] = ()
    reductions: tuple[Buffer, ...] = ()
    runs_when: tuple[Guard, ...] = ((),)

    @property
    def is_plain(self) -> bool:
        """Whether it is a sweep that reduces to nothing finer than the tensor."""
        return self.level == "element" and all(each.level == "tensor" for each in self.reductions)


class Pipeline(NamedTuple):
    """One step, in rounds. A round's reductions are combined after it."""

    addresses: int  # How many of an entry's fields hold one.
    rounds: tuple[tuple[Kernel, ...], ...]


class Pipelines(NamedTuple):
    """A part's kernels: for any tensor and, if it has axes, for batches of small matrices and for transposed ones."""

    general: Pipeline
    small: Pipeline | None = None
    transposed: Pipeline | None = None
