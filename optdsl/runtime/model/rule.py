"""How a generated folder describes its optimizer to the runtime."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from optdsl.common.interface import IDLE
from optdsl.common.settings import settings_beside
from optdsl.common.views import Seen, View

# Each option by name, with tuple options taken apart, and the given names that are the same for a group.
Options = Mapping[str, Any]
# A variant's named tuple of what depends on options alone: its flags, and then its numbers.
GroupValues = tuple[Any, ...]
# The truth of each condition on options, or None where it depends on a tensor that can't be read.
Flags = Mapping[str, bool | None]
# Flags, with the value that each must have.
Guard = tuple[tuple[str, bool], ...]
Level = Literal["tensor", "matrix", "row", "column", "element", "shaped"]
Scope = Literal["optimizer", "group"]
# Some values by name, computed from options, shared states and totals.
Values = Callable[[Options], dict[str, Any]]


def holds(guard: Guard, flags: Flags) -> bool | None:
    tests = [None if flags[name] is None else flags[name] == value for name, value in guard]
    return False if False in tests else None if None in tests else True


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
    default: Any
    is_tuple: bool = False
    is_mode: bool = False  # No argument sets it, and methods do.
    presets: tuple[str, ...] = ()  # What may stand in place of a tuple.


@dataclass(frozen=True)
class Requirement:
    holds: Callable[[Options], Any]
    text: str
    fields: tuple[str, ...]
    on_rank: bool = False
    binds_groups: bool = True
    advice: str = ""
    before_views: bool = False


@dataclass(frozen=True)
class Alias:
    """A key under which a group may give an option."""

    key: str
    option: str
    applies: Callable[[Options], Any]


@dataclass(frozen=True)
class Default:
    """What a group gets for an option that it leaves out. `value` reads the arguments, and `applies` the group."""

    option: str
    value: Callable[[Options], Any]
    applies: Callable[[Options], Any]


@dataclass(frozen=True)
class Divisor:
    """Something that the update divides by, and that is made of `names` and `step` alone."""

    names: tuple[str, ...]
    is_zero: Callable[[Options], Any]
    fields: tuple[str, ...]  # All that `is_zero` reads.


@dataclass(frozen=True)
class State:
    name: str
    level: Level
    # What it is allocated with.
    fill: float = 0.0
    # Whether its first update replaces that, and with which group value, if it is one.
    starts_late: bool = False
    first: str | None = None
    # Whether the rule reads its old value, and whether it asks if the state is new.
    is_read: bool = True
    asked_if_new: bool = False
    holds_squares: bool = False
    squeezed: bool = False
    # The words that close its declaration.
    is_precise: bool = False
    is_wide: bool = False
    is_flat: bool = False
    follows_mode: bool = False  # It is dropped when its guard stops holding.
    # It is created once these flags have these values. They depend on `guard_fields`.
    guard: Guard = ()
    guard_fields: tuple[str, ...] = ()
    # For a hidden scalar that holds 1 until a guarded state is first used: the name of that state.
    tracks: str | None = None
    # These two are not kept: a parameter's term of a total, and the kind and number of a function of the index.
    is_term: bool = False
    source: tuple[str, int] | None = None
    # Whether it lies with the owner of its parameter's matrices. A shaped one has these rows and columns.
    is_owned: bool = False
    sides: Callable[[Options], tuple[float, float]] | None = None

    @property
    def is_kept(self) -> bool:
        return not (self.is_term or self.source)


@dataclass(frozen=True)
class SharedState:
    """A number that is a key of each group."""

    name: str
    scope: Scope
    first: Callable[[Options], Any]
    is_read: bool = True
    needs_gradients: bool = False  # Whether it rests on a total over its group, and so waits for a gradient there.


@dataclass(frozen=True)
class Total:
    name: str  # Also that of the slot of each parameter's term.
    operator: Literal["sum", "amax", "amin"]
    scope: Scope


@dataclass(frozen=True)
class Reduction:
    """A reduction to `level`. Shards that split an axis which it `reduces` must combine their totals."""

    name: str
    operator: Literal["sum", "amax", "amin"]
    level: Level
    reduces: tuple[Literal["batch", "rows", "columns"], ...]
    guard: Guard = ()

    def leaves_totals(self, in_phases: bool) -> bool:
        """A phase finishes those within a matrix on the spot."""
        return self.level == "tensor" or not in_phases


@dataclass(frozen=True)
class Round:
    """Some loops of the schedule, and the reductions that they make. Only later rounds read those."""

    loops: int
    reductions: tuple[Reduction, ...] = ()
    # The phases that run in its place on small matrices. If no round has any, shards can't take phases.
    phases: int = 0

    def in_use(self, flags: Flags, in_phases: bool = False) -> list[tuple[int, Reduction]]:
        """Those that leave totals in memory, each with its number."""
        numbered = enumerate(self.reductions)
        return [(at, each) for at, each in numbered if holds(each.guard, flags) and each.leaves_totals(in_phases)]


@dataclass(frozen=True)
class Part:
    """Generated code for some of a variant's work. It changes the slots that it `writes`."""

    name: str
    writes: tuple[str, ...]
    advances: bool = True  # Only the last part of the update counts the step.
    has_axes: bool = False
    shape_axes: tuple[int, ...] = ()
    # How shards take it together. An elementwise rule has none.
    rounds: tuple[Round, ...] = ()


@dataclass(frozen=True, eq=False)
class MatrixStage:
    """A variant's work on whole matrices, which is done when its guard holds."""

    before: Part  # It writes the inputs, and the last part reads the outputs.
    # Scratch slots, each in use when its guard holds.
    inputs: Mapping[str, Guard]
    outputs: Mapping[str, Guard]
    writes: tuple[str, ...] = ()  # Among the owned states.
    scalars: tuple[str, ...] = ()  # What it reads of `step` and the hidden states.
    guard: Guard = ()
    flags: tuple[str, ...] = ()  # Those that it branches on, and that may rest on a tensor.
    reads_host: bool = False  # Whether it takes its scalars as numbers, and can't be captured.
    spans_batch: bool = False  # Whether one matrix's result depends on others of its parameter.


@dataclass(frozen=True, eq=False)
class Variant:
    """The update for some ranks."""

    name: str
    ranks: tuple[int, ...]
    and_above: bool
    states: tuple[State, ...]
    group_values: Callable[[Options], GroupValues]
    flags: tuple[str, ...]
    number_count: int
    last: Part
    # For each optional option: whether the update would do arithmetic on its None.
    none_misuses: Mapping[str, Callable[[Options], Any]] = field(default_factory=dict)
    divisors: tuple[Divisor, ...] = ()
    reads_step: bool = False
    # Present if the spec accepts sparse gradients: whether the rows that one doesn't name stay as they are.
    only_named_rows_change: Callable[[Options], Any] | None = None
    looks_beyond: tuple[Guard, ...] = ((),)  # When an element's update depends on others, or on the shape.
    # For a method: whether it would leave alone a parameter that has no state, and one that has.
    changes_nothing: tuple[Callable[[Options], Any], ...] = ()
    reads_ndim: bool = False
    reads_shape: bool = False
    stage: MatrixStage | None = None
    copies: tuple[str, ...] = ()  # The states that it may copy to the parameter as they are, and doesn't assign.

    @property
    def parts(self) -> list[Part]:
        return [self.stage.before, self.last] if self.stage else [self.last]

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return *self.last.writes, *(self.stage.writes if self.stage else ())

    @cached_property
    def has_owner(self) -> bool:
        return self.stage is not None or any(state.is_owned for state in self.states)

    def stage_under(self, flags: Flags) -> MatrixStage | None:
        return self.stage if self.stage and holds(self.stage.guard, flags) is not False else None

    @cached_property
    def only_read(self) -> frozenset[str]:
        """The states that a method or a measure does without, where they don't exist."""
        kept = (each.name for each in self.states if each.is_kept and each.tracks is None)
        return frozenset(name for name in kept if name not in self.writes and not self.last.advances)

    @cached_property
    def reads_index(self) -> bool:
        return any(state.source for state in self.states)

    @property
    def is_elementwise(self) -> bool:
        """Whatever the options are."""
        return not self.looks_beyond

    def is_elementwise_under(self, flags: Flags) -> bool:
        return all(holds(guard, flags) is False for guard in self.looks_beyond)


@dataclass(frozen=True)
class Layer:
    """What one spec contributes to a rule: the innermost optimizer, or a wrapper around it."""

    name: str
    keys: tuple[str, ...]  # Of a group: its options, modes and shared states.
    states: tuple[str, ...]  # Of a parameter.
    methods: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Rule:
    """An update. Each of its methods and measures is described in the same way."""

    name: str
    package: str
    # Read when the package is imported, so that a rebuild can't pair this description with other kernels.
    c_source: str = field(repr=False)
    options: tuple[Option, ...]
    requirements: tuple[Requirement, ...]
    variants: tuple[Variant, ...]
    views: tuple[View[Callable[[Options], Any]], ...] = ()
    fixed: tuple[str, ...] = ()  # The fields that the views, and the shapes of states, are made of.
    aliases: tuple[Alias, ...] = ()
    defaults: tuple[Default, ...] = ()
    # Options that were added together, with the values that give the rule as it was before.
    formerly: tuple[Mapping[str, Any], ...] = ()
    # For a method that draws noise, and its measures: the key under which each group counts the calls so far.
    calls_key: str | None = None
    peer: str | None = None  # The class of `torch.optim` that it stands for.
    pinned: Mapping[str, Any] = field(default_factory=dict)
    # Numbers for logging. Their functions find `step` and the scalar states among their options.
    reports: Mapping[str, Callable[[Options], Any]] = field(default_factory=dict)
    checks: tuple[Requirement, ...] = ()  # For each call.
    shared: tuple[SharedState, ...] = ()
    # They run first, in order. Each reads the parameters, and makes its `totals`.
    measures: tuple[Rule, ...] = ()
    totals: tuple[Total, ...] = ()
    # The shared values that its variants take as they take options, and the shared states and modes that it leaves.
    given: Values | None = None
    given_names: tuple[str, ...] = ()
    results: Values | None = None
    modes: Values | None = None
    equal: tuple[str, ...] = ()  # The options that all groups must agree in.
    partitions: Callable[[Options], Any] | None = None  # Whether each rank has its own flat part of the parameters.
    precise_if: Mapping[str, Callable[[Options], Any]] = field(default_factory=dict)  # By the name of a state.
    methods: Mapping[str, Rule] = field(default_factory=dict)
    opening: tuple[str, ...] = ()  # The methods that a step calls first.
    probe: tuple[str, ...] = ()  # Those that it calls between two evaluations of a closure.
    strides: tuple[str, ...] = ()  # The options that `every` is given.
    reads_grad: bool = True
    layers: tuple[Layer, ...] = ()  # Innermost first.
    prefers_exact_weights: bool = False

    @cached_property
    def advances(self) -> bool:
        return self.variants[0].last.advances

    @cached_property
    def own_keys(self) -> frozenset[str]:
        """Those of a group that the spec declares."""
        return frozenset([each.name for each in self.options] + [each.name for each in self.shared])

    @cached_property
    def steps_each_alone(self) -> bool:
        """Whether a parameter's update has nothing to do with the others."""
        return not (self.measures or self.given or self.results or self.opening or IDLE in self.methods)

    @cached_property
    def reads_groups_apart(self) -> bool:
        """Whether a group's options matter only to the update of its own parameters."""
        return self.steps_each_alone and not (self.checks or self.methods)

    @cached_property
    def shares_values(self) -> bool:
        """Whether its update or any of its methods has shared state or totals."""
        return any(each.shared or each.measures for each in self.family)

    @cached_property
    def common_states(self) -> frozenset[str]:
        """The shared states that are the whole optimizer's, and not each group's."""
        return frozenset(state.name for state in self.shared if state.scope == "optimizer")

    @cached_property
    def writes_weights(self) -> bool:
        return any("param" in variant.last.writes for variant in self.variants)

    @cached_property
    def copies_to_weights(self) -> bool:
        """Whether it may replace a parameter's values with those of a state."""
        return any(variant.copies for variant in self.variants)

    @cached_property
    def has_method_that_copies(self) -> bool:
        return any(each.copies_to_weights for each in self.methods.values())

    @cached_property
    def mode_states(self) -> frozenset[str]:
        """The states that exist only while a condition on a mode holds."""
        return frozenset(state.name for variant in self.variants for state in variant.states if state.follows_mode)

    @cached_property
    def trackers(self) -> dict[str, str]:
        """For each state that has one, the hidden state that tells whether it is new."""
        return {state.tracks: state.name for variant in self.variants for state in variant.states if state.tracks}

    @property
    def moves_idle_parameters(self) -> bool:
        """Whether a step may write a parameter that has no gradient."""
        return any(self.methods[name].writes_weights for name in (*self.opening, IDLE) if name in self.methods)

    @cached_property
    def first_modes(self) -> dict[str, Any]:
        return {option.name: option.default for option in self.options if option.is_mode}

    @cached_property
    def switches(self) -> dict[str, bool]:
        """The first values of the modes that the spec declares. The others count calls."""
        return {name: first for name, first in self.first_modes.items() if isinstance(first, bool)}

    @cached_property
    def options_in_groups(self) -> tuple[Option, ...]:
        """The spec's options, and the settings that generated code reads as options."""
        read = (each for each in settings_beside(self.own_keys) if each.is_option)
        return *self.options, *(Option(each.name, (Field(each.name, "bool"),), each.default) for each in read)

    @cached_property
    def state_names(self) -> set[str]:
        return {state.name for variant in self.variants for state in variant.states}

    @cached_property
    def needs_whole_tensors(self) -> bool:
        """Whether a slice of concatenated parameters would get another update than they do."""
        first, *others = self.variants
        by_rank = bool(others) or first.reads_ndim or any(each.on_rank for each in self.requirements)
        return by_rank or bool(self.views) or not first.is_elementwise

    @cached_property
    def family(self) -> list[Rule]:
        """Itself, and its measures and methods."""
        return [self, *(each for member in (*self.measures, *self.methods.values()) for each in member.family)]

    def spelled(self, name: str, options: Options) -> str:
        """A field and its value, for a message."""
        within = (each.name for each in self.options if each.is_tuple and name in (f.name for f in each.fields))
        return f"{name}{''.join(f' (in {each})' for each in within)} is {options[name]!r}"

    def variant_for(self, rank: int) -> Variant | None:
        serving = (each for each in self.variants if rank in each.ranks or (each.and_above and rank > each.ranks[-1]))
        return next(serving, None)

    def variant_serving(self, seen: Seen, label: str) -> Variant:
        if (variant := self.variant_for(len(seen.shape))) is None:
            raise ValueError(f"{self.name} has no rule for {label}, which has shape {seen.shapes[0]}")
        return variant

    def module(self, name: str) -> ModuleType:
        """A back end's module. Each is imported on first use, so that Triton is needed only to run it."""
        return importlib.import_module(f"{self.package}.{name}")
