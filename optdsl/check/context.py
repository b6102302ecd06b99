"""What elaboration knows: about the whole spec, about one rank, and about the code at hand."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from optdsl.check import values
from optdsl.check.names import Resolution
from optdsl.check.outline import Outline
from optdsl.check.parts import Called, key_in_function
from optdsl.check.sizes import Sizes
from optdsl.check.values import Value
from optdsl.diagnostics import AlreadyReported, Log, limits
from optdsl.diagnostics.source import Span
from optdsl.ir import Field, Level, Sides, Total
from optdsl.ir.program import fields_of
from optdsl.syntax import tree


@dataclass(frozen=True)
class Place:
    """A kind of code, and what it may read beside the options."""

    what: str
    reads: tuple[str, ...]
    advice: str


_SIZES = ("param.ndim", "param.numel", "param.shape", "param.own_ndim", "param.own_shape")
_FACTS = ("param", *_SIZES, "machine_eps", "param.prefers_bfloat16")

UPDATE = Place("the update", (*_FACTS, "grad", "step", "state", "is_new", "per", "index", "matrices"), "")
METHOD = Place("a method", UPDATE.reads, "")
IDLE = Place(
    "the 'idle' block", (*_FACTS, "step", "state", "is_new", "index", "matrices"), "its parameters have no gradient"
)
BLOCKS = (UPDATE, METHOD, IDLE)
CHECK = Place("a requirement in a block", (), "it may read only options and modes; to test other values, write an 'if'")
SHARED_FIRST_VALUE = Place("the first value of a shared state", (), "it may read only options")
REQUIREMENT = Place(
    "a requirement",
    ("param.ndim",),
    "it may read only options and param.ndim; test the rest with an 'if' in the update",
)
ALIAS = Place("a condition on this declaration", (), "it may read only options")
DEFAULT = Place("a group's default", (), "it may read only options")
VIEW = Place("a view", _SIZES, "it may read only sizes, and options that are not floats")
STATE_GUARD = Place(
    "a condition on state", _SIZES, "it may read options and param.ndim, and compare sizes with int options"
)
STATE_SHAPE = Place("the shape of a state", (*_FACTS, "grad", "step", "state", "matrices"), "make it from param")
FIRST_VALUE = Place(
    "a first value",
    (*_FACTS, "index", "matrices"),
    "it may read param and options; for more, assign it under 'if is_new(name):'",
)
REPORT = Place("a report", ("step", "state"), "it may read options, step, and scalar state with no guard")


@dataclass(frozen=True)
class Unset:
    """Stands for a name that the `if` or the loop at `branch` leaves without one value.

    With no `branch`, it stands for a value whose error is reported.
    """

    branch: Span | None = None
    why: str = "is assigned on only one side of the 'if' on"


Scope = dict[str, Value | Unset]
# The calls of parts that an update makes for one rank, with the shapes of the arguments that their states depend on.
Reached = dict[Called, dict[str, tuple[Level, Sides]]]


@dataclass
class Frame:
    """The update or a declaration, or one call of a function from there."""

    scope: Scope
    calls: tuple[Span, ...] = ()  # Those that lead here, outermost first.
    # The finest level among the conditions of the `if` statements that are open, the caller's included.
    branch_level: Level = Level.GROUP
    # Whether it or a caller is one. Its arrays are then shaped, whatever their sizes, and are reduced matrix by matrix.
    in_routine: bool = False
    functions: tuple[str, ...] = ()  # The name that each of `calls` uses.

    @property
    def called_from(self) -> Span | None:
        return self.calls[0] if self.calls else None

    def key(self, name: str) -> str:
        """Where its scope holds a state or a mode."""
        return key_in_function(name) if self.calls else name


@dataclass
class Context:
    """`top_rank` is the lowest rank from which on every comparison seen so far has one result."""

    outline: Outline
    resolution: Resolution
    log: Log
    records_reads: bool = False
    top_rank: int = 2
    work: int = field(default=0, init=False)
    # Each call of these has one identity for all ranks and blocks. Its key is where it is, and how that was reached.
    totals: dict[Hashable, Total] = field(default_factory=dict)
    noises: dict[Hashable, int] = field(default_factory=dict)
    strides: dict[str, None] = field(default_factory=dict)
    # For each rank, the calls of parts that the update makes, and whether it depends on the rank. Methods need both.
    found_by_update: dict[int, tuple[Reached, bool]] = field(default_factory=dict)
    # The sides of each `if` around views that a parameter of each rank can take.
    view_sides: dict[tuple[tree.If, int], list[tree.Block]] = field(default_factory=dict)
    # The reductions that are for each matrix only by being in a routine, each with a rank and the routine's call.
    unspoken_axes: list[tuple[Span, int, Span | None]] = field(default_factory=list)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """A wrapper that is checked alone takes each option of its inner rule for a whole number."""
        unknown = {name: Field(name, "int") for name in self.resolution.inner_options.values() if "." in name}
        return unknown | {each.name: each for each in fields_of(self.outline.options.values())}

    @cached_property
    def has_views(self) -> bool:
        return tree.contains(self.outline.layers[0].optimizer.body, tree.View)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.fields, self.resolution.whole_numbers)

    @cached_property
    def option_scope(self) -> Scope:
        scope: Scope = dict.fromkeys(self.outline.option_names, Unset())
        scope |= {name: values.free_option(member) for name, member in self.fields.items()}
        for option in self.outline.options.values():
            for name, setting in option.settings(option.default).items() if option.pinned else ():
                scope[name] = values.constant(setting, self.fields[name])
        return scope

    def inner_option(self, node: tree.Expression) -> Value:
        if isinstance(value := self.option_scope[self.resolution.inner_options[node]], Unset):
            raise AlreadyReported
        return value

    def spend(self, span: Span) -> None:
        self.work += 1
        if self.work > limits.WORK * len(self.outline.layers):  # A wrapper may add ranks and methods to check.
            self.log.stop(span, "this spec is too large once its functions are inlined")
