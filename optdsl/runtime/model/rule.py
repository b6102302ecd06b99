"""How a generated folder describes its optimizer to the runtime."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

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
Level = Literal["tensor", "neuron", "matrix", "row", "column", "element", "shaped"]
Scope = Literal["optimizer", "group"]
# Generated code that computes one value, or several by name, from options, shared states and totals.
Formula = Callable[[Options], Any]
Values = Callable[[Options], dict[str, Any]]


def holds(guard: Guard, flags: Flags) -> bool | None:
    """Whether a guard holds, or None if that depends on a tensor that can't be read."""
    tests = [None if flags[name] is None else flags[name] == value for name, value in guard]
    return False if False in tests else None if None in tests else True


def read_beside(file: str, name: str) -> str:
    return Path(file).with_name(name).read_text(encoding="utf-8")


class Field(NamedTuple):
    """An option that holds one value, or a member of a tuple option."""

    name: str
    kind: Literal["float", "int", "bool", "choice", "table"]
    optional: bool = False
    choices: tuple[str, ...] = ()  # Of a table, these are the presets that may stand in its place.
    columns: tuple[str, ...] = ()  # The names of the numbers in a table's row.


class Option(NamedTuple):
    name: str
    fields: tuple[Field, ...]
    default: Any
    is_tuple: bool = False
    is_mode: bool = False  # Whether methods set it, in place of an argument.
    presets: tuple[str, ...] = ()  # The words that may be given in place of the tuple.

    @property
    def has_members(self) -> bool:
        """Whether its value is taken apart, as a tuple's or a table's is."""
        return self.is_tuple or self.fields[0].kind == "table"


class Requirement(NamedTuple):
    holds: Formula
    text: str
    fields: tuple[str, ...]
    on_rank: bool = False  # Whether it reads a parameter's rank.
    binds_groups: bool = True  # If not, only the constructor's arguments must meet it.
    advice: str = ""
    before_views: bool = False  # Whether it reads the rank from before the spec's views.


class Alias(NamedTuple):
    """A key under which a group may give an option."""

    key: str
    option: str
    applies: Formula


class Default(NamedTuple):
    """What a group gets for an option that it leaves out. `value` reads the arguments, and `applies` the group."""

    option: str
    value: Formula
    applies: Formula
    words: tuple[str, ...] = ()  # If there are any, it is only for a parameter whose name holds one.


class Divisor(NamedTuple):
    """Something that the update divides by, and that is made of `names` and `step` alone."""

    names: tuple[str, ...]
    is_zero: Formula
    fields: tuple[str, ...]  # The options that `is_zero` reads.


class State(NamedTuple):
    name: str
    level: Level
    fill: float = 0.0  # The value that it is allocated with.
    starts_late: bool = False  # Whether its first update replaces `fill` with a computed value.
    first: str | None = None  # The name of that value, if it is a group value.
    is_read: bool = True  # Whether the rule reads its old value.
    asked_if_new: bool = False
    holds_squares: bool = False
    squeezed: bool = False
    is_precise: bool = False  # This and the next two are the words that may close its declaration.
    is_wide: bool = False
    is_flat: bool = False
    follows_mode: bool = False  # Whether it is dropped when its guard stops holding.
    guard: Guard = ()  # The state is created once this holds.
    guard_fields: tuple[str, ...] = ()  # The options that the guard depends on.
    tracks: str | None = None  # Set for a hidden scalar that holds 1 until the state of this name is first used.
    is_term: bool = False  # Whether it is scratch for a parameter's term of a total.
    source: tuple[str, int] | None = None  # For scratch that is a function of the index: its kind and number.
    is_owned: bool = False  # Whether it is stored on the rank that owns its parameter's matrices.
    follows_views: bool = False  # Whether kernels keep it in the shape of a view. Otherwise such a state is owned.
    sides: Callable[[Options], tuple[float, float]] | None = None  # The rows and columns of a shaped state.

    @property
    def is_kept(self) -> bool:
        return not (self.is_term or self.source)


class SharedState(NamedTuple):
    """A number that is a key of each group."""

    name: str
    scope: Scope
    first: Formula
    is_read: bool = True
    needs_gradients: bool = False  # Whether it needs a total over its group, and so waits for a gradient there.


class Total(NamedTuple):
    name: str  # The slot of each parameter's term has this name too.
    operator: Literal["sum", "amax", "amin"]
    scope: Scope


class Reduction(NamedTuple):
    """A reduction to `level`. Shards that split an axis which it `reduces` must combine their totals."""

    name: str
    operator: Literal["sum", "amax", "amin"]
    level: Level
    reduces: tuple[Literal["batch", "rows", "columns"], ...]
    guard: Guard = ()

    def leaves_totals(self, in_phases: bool) -> bool:
        """Whether its totals go through memory. A phase finishes a reduction within a matrix on the spot."""
        return self.level == "tensor" or not in_phases


class Round(NamedTuple):
    """Some loops of the schedule, and the reductions that they make. Only later rounds read the totals."""

    loops: int
    reductions: tuple[Reduction, ...] = ()
    # The phases that run in its place on small matrices. If no round has any, shards can't take phases.
    phases: int = 0

    def in_use(self, flags: Flags, in_phases: bool = False) -> list[tuple[int, Reduction]]:
        """The reductions that run under these flags and leave totals in memory, each with its number."""
        numbered = enumerate(self.reductions)
        return [(at, each) for at, each in numbered if holds(each.guard, flags) and each.leaves_totals(in_phases)]


class Part(NamedTuple):
    """Generated code for some of a variant's work. It changes the slots that it `writes`."""

    name: str
    writes: tuple[str, ...]
    advances: bool = True  # Only the last part of the update counts the step.
    has_axes: bool = False
    shape_axes: tuple[int, ...] = ()
    rounds: tuple[Round, ...] = ()  # Shards combine their totals after each. An elementwise rule has none.
    # Whose rows and columns it works on, if not the parameter's: those of `(shape[0], -1)`, or of the rule's views.
    frame: Literal["neurons", "views"] | None = None
    keeps_columns: bool = False  # Whether it has a state for each column of a view.


@dataclass(frozen=True, eq=False)
class MatrixStage:
    """A variant's work on whole matrices, which is done when its guard holds."""

    before: Part  # The part that writes the inputs. The variant's last part reads the outputs.
    inputs: Mapping[str, Guard]  # Inputs and outputs are scratch slots, each in use when its guard holds.
    outputs: Mapping[str, Guard]
    writes: tuple[str, ...] = ()  # The owned states that it changes.
    scalars: tuple[str, ...] = ()  # What it reads of `step` and the hidden states.
    guard: Guard = ()
    flags: tuple[str, ...] = ()  # The flags that it branches on and that may depend on a tensor.
    reads_host: bool = False  # Whether it takes its scalars as numbers, and can't be captured.
    spans_batch: bool = False  # Whether a matrix's result depends on others of its parameter, or on its index.
    is_relay: bool = False  # Whether it has no work. `before` then writes the outputs, in another frame than the last.


@dataclass(frozen=True, eq=False)
class Sparse:
    """How a variant takes a sparse gradient."""

    spares_rows: Formula  # Whether it can run on just the rows that the gradient names. If not, that is made dense.
    is_lazy: bool = False  # Whether the other rows must stay as they are, even if the gradient is made dense.
    takes_whole_rows: bool = False  # Whether it updates all of a row of which the gradient names only some elements.
    # The states that are not allocated with their first value. Each has a formula for it, or None for the parameter.
    firsts: Mapping[str, Formula | None] = field(default_factory=dict)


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
    none_misuses: Mapping[str, Formula] = field(default_factory=dict)
    divisors: tuple[Divisor, ...] = ()
    reads_step: bool = False
    sparse: Sparse | None = None  # Present if the spec accepts sparse gradients.
    looks_beyond: tuple[Guard, ...] = ((),)  # The cases in which an element's update reads others, or the shape.
    # For a method: whether it would leave alone a parameter that has no state, and one that has.
    changes_nothing: tuple[Formula, ...] = ()
    reads_ndim: bool = False
    reads_shape: bool = False
    stage: MatrixStage | None = None
    copies: tuple[str, ...] = ()  # The states that it may copy to the parameter as they are, and doesn't assign.
    viewed: Variant | None = None  # The same update for tensors whose views kernels can follow: see `plan/viewed.py`.
    notices: Mapping[str, Formula] = field(default_factory=dict)  # When each warning of the constructor applies.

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
        """Whether each element is updated by itself, whatever the options are."""
        return not self.looks_beyond

    def is_elementwise_under(self, flags: Flags) -> bool:
        return all(holds(guard, flags) is False for guard in self.looks_beyond)


class Layer(NamedTuple):
    """What one spec contributes to a rule: the innermost optimizer, or a wrapper around it."""

    name: str
    keys: tuple[str, ...]  # Its keys in a group: options, modes and shared states.
    states: tuple[str, ...]  # Its keys in a parameter's state.
    methods: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Rule:
    """Describes an optimizer's update, or one of its methods or measures."""

    name: str
    package: str
    # Read when the package is imported, so that a rebuild can't pair this description with other kernels.
    c_source: str = field(repr=False)
    options: tuple[Option, ...]
    requirements: tuple[Requirement, ...]
    variants: tuple[Variant, ...]
    views: tuple[View[Formula], ...] = ()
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
    reports: Mapping[str, Formula] = field(default_factory=dict)
    checks: tuple[Requirement, ...] = ()  # The requirements that are checked at every call.
    shared: tuple[SharedState, ...] = ()
    measures: tuple[Rule, ...] = ()  # The read-only rules that run first, in order, each to make its `totals`.
    totals: tuple[Total, ...] = ()
    given: Values | None = None  # Computes the shared values that the variants take as they take options.
    given_names: tuple[str, ...] = ()
    results: Values | None = None  # Computes the shared states that a call leaves.
    modes: Values | None = None  # Computes the modes that a call leaves.
    equal: tuple[str, ...] = ()  # The options that all groups must agree in.
    partitions: Formula | None = None  # Whether each rank has its own flat part of the parameters.
    precise_if: Mapping[str, Formula] = field(default_factory=dict)  # For each state: when it is kept out of 8 bits.
    methods: Mapping[str, Rule] = field(default_factory=dict)
    opening: tuple[str, ...] = ()  # The methods that a step calls first.
    probe: tuple[str, ...] = ()  # The methods that a step calls between two evaluations of a closure.
    strides: tuple[str, ...] = ()  # The options that `every` is given.
    reads_grad: bool = True
    layers: tuple[Layer, ...] = ()  # The optimizer and its wrappers, innermost first.
    prefers_exact_weights: bool = False

    @cached_property
    def advances(self) -> bool:
        return self.variants[0].last.advances

    @cached_property
    def own_keys(self) -> frozenset[str]:
        """The keys of a group that the spec declares."""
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

    @property
    def moves_idle_parameters(self) -> bool:
        """Whether a step may write a parameter that has no gradient. Dynamo traces this, and can't fill a cache."""
        methods = [self.methods[name] for name in (*self.opening, IDLE) if name in self.methods]
        return any("param" in variant.last.writes for method in methods for variant in method.variants)

    @cached_property
    def first_modes(self) -> dict[str, Any]:
        return {option.name: option.default for option in self.options if option.is_mode}

    @cached_property
    def switches(self) -> dict[str, bool]:
        """The first values of the modes that the spec declares, which leaves out the counters of calls."""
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
    def forms(self) -> list[Variant]:
        """The variants and then their viewed forms, as the C source numbers them."""
        return [*self.variants, *(each.viewed for each in self.variants if each.viewed)]

    @cached_property
    def family(self) -> list[Rule]:
        """This rule, its measures and its methods, at any depth."""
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
