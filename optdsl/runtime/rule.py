"""How a generated folder describes its optimizer to the runtime."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

# Each option by name, with tuple options taken apart, and the given names that are the same for a group.
Options = Mapping[str, Any]
# A variant's named tuple of what depends on options alone: its flags, and then its numbers.
GroupValues = tuple[Any, ...]


def read_beside(file: str, name: str) -> str:
    return Path(file).with_name(name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Field:
    """An option that holds one value, or a member of a tuple option."""

    name: str
    kind: Literal["float", "int", "bool", "choice"]
    optional: bool = False
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Option:
    name: str
    fields: tuple[Field, ...]
    is_tuple: bool = False


@dataclass(frozen=True)
class Requirement:
    holds: Callable[[Options], Any]
    text: str
    fields: tuple[str, ...]
    on_rank: bool = False


@dataclass(frozen=True)
class Report:
    """A number for logging. Its function finds `step` and the scalar states among its options."""

    name: str
    value: Callable[[Options], Any]


@dataclass(frozen=True)
class State:
    name: str
    level: Literal["tensor", "matrix", "row", "column", "element"]
    # What it is allocated with.
    fill: float = 0.0
    # Whether its first update replaces that, and with which group value, if it is one.
    starts_late: bool = False
    first: str | None = None
    # Whether the rule reads its old value, and whether it asks if the state is new.
    is_read: bool = True
    asked_if_new: bool = False
    squeezed: bool = False
    # It is created once these flags have these values. They depend on `guard_fields`.
    guard: tuple[tuple[str, bool], ...] = ()
    guard_fields: tuple[str, ...] = ()
    # For a hidden scalar that holds 1 until a guarded state is first used: the name of that state.
    marks: str | None = None


@dataclass(frozen=True)
class Reduction:
    """A reduction to `level`. Shards that split an axis which it `reduces` must combine their totals."""

    name: str
    operator: Literal["sum", "amax", "amin"]
    level: Literal["tensor", "matrix", "row", "column"]
    reduces: tuple[Literal["batch", "rows", "columns"], ...]
    guard: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True)
class Round:
    """Some loops of the schedule, and the reductions that they make. Only later rounds read those."""

    loops: int
    reductions: tuple[Reduction, ...] = ()
    # The phases that the form for small matrices runs in its place. If no round has any, shards can't use that form.
    phases: int = 0

    def reductions_of(self, small_form: bool) -> list[Reduction]:
        """The reductions that leave totals in memory."""
        return [reduction for reduction in self.reductions if reduction.level == "tensor" or not small_form]


@dataclass(frozen=True)
class Part:
    """Generated code for some of a variant's work. After the states, it takes a matrix for each cut."""

    name: str
    has_axes: bool = False
    shape_axes: tuple[int, ...] = ()
    rounds: tuple[Round, ...] = ()


@dataclass(frozen=True)
class Cut:
    """A call of a matrix routine, made when the flags of `guard` have those values."""

    before: Part  # It writes the routine's matrix to `slot`, and changes no parameter or state.
    slot: str
    routine: str
    arguments: tuple[str, ...]  # The group values that follow the matrix.
    guard: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True, eq=False)
class Variant:
    """The update for some ranks. Every back end takes the parameter, the gradient, and then `states`."""

    name: str
    ranks: tuple[int, ...]
    and_above: bool
    states: tuple[State, ...]
    group_values: Callable[[Options], GroupValues]
    flags: tuple[str, ...]
    # For each optional option: whether the update would do arithmetic on its None.
    none_misuses: Mapping[str, Callable[[Options], Any]] = field(default_factory=dict)
    # Present if the spec accepts sparse gradients: whether the rows that one doesn't name stay as they are.
    only_named_rows_change: Callable[[Options], Any] | None = None
    is_elementwise: bool = False
    has_axes: bool = False
    reads_ndim: bool = False
    shape_axes: tuple[int, ...] = ()
    # How shards take the update together. An elementwise rule has none.
    rounds: tuple[Round, ...] = ()
    # If it calls matrix routines: each call in order, and the part that updates from their results.
    cuts: tuple[Cut, ...] = ()
    last: Part | None = None

    def cuts_under(self, flags: tuple[bool | None, ...]) -> list[Cut]:
        """The calls that are made. Where a condition can't be read, both of its sides are computed."""
        known = dict(zip(self.flags, flags, strict=True))
        return [cut for cut in self.cuts if all(known[name] in (holds, None) for name, holds in cut.guard)]


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    package: str
    # Read when the package is imported, so that a rebuild can't pair this description with other kernels.
    c_source: str = field(repr=False)
    options: tuple[Option, ...]
    requirements: tuple[Requirement, ...]
    variants: tuple[Variant, ...]
    pinned: Mapping[str, Any] = field(default_factory=dict)
    reports: tuple[Report, ...] = ()

    def variant_for(self, rank: int) -> Variant | None:
        for variant in self.variants:
            if rank in variant.ranks or (variant.and_above and rank > variant.ranks[-1]):
                return variant
        return None

    def number_of(self, name: str) -> int:
        """The place of a variant, or of a part of one, among the C kernels."""
        return [each for v in self.variants for each in (*(cut.before.name for cut in v.cuts), v.name)].index(name)

    def module(self, name: str) -> ModuleType:
        """A back end's module. Each is imported on first use, so that Triton is needed only to run it."""
        return importlib.import_module(f"{self.package}.{name}")
