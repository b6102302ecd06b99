"""How a generated module describes its kernels to the launcher."""

from typing import Any, NamedTuple

from optdsl.runtime.model.rule import Guard, Level


class Buffer(NamedTuple):
    """A value that one kernel computes and later ones read. `field` holds its address."""

    name: str
    level: Level
    field: int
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
    """One step, in rounds. A round's reductions are combined after it. `fields` counts the addresses."""

    fields: int
    rounds: tuple[tuple[Kernel, ...], ...]


class Pipelines(NamedTuple):
    """A part's kernels: for any tensor and, if it has axes, for batches of small matrices and for transposed ones."""

    general: Pipeline
    small: Pipeline | None = None
    transposed: Pipeline | None = None
