"""Programs: straight lines of single assignments, each with the guard under which it is needed.

An `if` in a spec becomes a guard on the statements of each side, and then one `Select` for every name that
a side assigned. A guard never changes a result: it tells a back end what it may skip. So a back end can
branch on the conditions that it can read, and compute both sides of the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from optdsl.common.views import View
from optdsl.diagnostics.source import Source, Span
from optdsl.ir.bindings import Binding
from optdsl.ir.expressions import (
    Const,
    Expr,
    Given,
    Indexed,
    Load,
    Loop,
    Shared,
    Sides,
    Var,
    is_random_matrix,
    variables,
    walk,
)
from optdsl.ir.levels import OF_MATRICES, Level, Scope
from optdsl.ir.operators import Type


@dataclass(frozen=True)
class Test:
    """One side of a condition. It is static if its variable has the group level."""

    var: Var
    holds: bool = True


# All of the tests, outermost first.
Guard = tuple[Test, ...]


@dataclass(frozen=True)
class Assign:
    var: Var
    value: Expr
    guard: Guard = ()
    comment: str = ""
    span: Span | None = field(default=None, compare=False, repr=False)

    @cached_property
    def reads(self) -> list[Var]:
        return [*(test.var for test in self.guard), *variables(self.value)]


@dataclass(frozen=True)
class Store:
    """The last value of `param` or of a state, at the slot's own level, under the state's own guard."""

    slot: str
    var: Var
    guard: Guard = ()
    only_if: Var | None = None  # Where this scalar is false, the slot already holds the value.

    @property
    def reads(self) -> list[Var]:
        return [*(test.var for test in self.guard), self.var, *filter(None, [self.only_if])]


@dataclass(frozen=True)
class State:
    """A key of `optimizer.state[p]`. It exists once its guard, which is static, has held.

    The `Load` of a new state gives `first`, which is assigned earlier in the body. A `squeezed` row or
    column state is stored without its reduced axis.
    """

    name: str
    level: Level
    first: Const | Var
    guard: Guard = ()
    squeezed: bool = False
    doc: str = ""
    words: frozenset[str] = frozenset()  # How it is stored: "precise", "wide" or "flat".
    follows_mode: bool = False  # It exists only while a condition on a mode holds.
    sides: Sides | None = None  # Of one at the shaped level.
    # What the update and the methods must agree on. `passes/family.py` finds these.
    holds_squares: bool = False
    asked_if_new: bool = False
    is_tracked: bool = False  # Its first use need not be the first update.
    # The passes add slots that are not kept: a parameter's term of a total, and values that follow from the index.
    is_term: bool = False
    source: Indexed | None = None
    is_owned: bool = False  # Whether the matrix stage keeps it, and no kernel sees it.


@dataclass(frozen=True)
class Variant:
    """The update for some ranks, with the conditions on rank settled.

    It serves `ranks`, and with `and_above` every rank above the last of them too.
    """

    name: str
    ranks: tuple[int, ...]
    and_above: bool
    states: tuple[State, ...]
    body: tuple[Assign, ...]
    stores: tuple[Store, ...]
    # The last values of the shared states and modes that it assigns.
    shared: tuple[Store, ...] = ()
    # Its term of each total, which counts where the guard holds. These guards need not be static.
    terms: tuple[Store, ...] = ()
    notices: tuple[Notice, ...] = ()
    # What the author wrote, by rank, since ranks with equal statements may reach different lines.
    bindings: Mapping[int, tuple[Binding, ...]] = field(default_factory=dict, compare=False, repr=False)
    branches: Mapping[int, tuple[Binding, ...]] = field(default_factory=dict, compare=False, repr=False)  # Likewise.

    def branches_at(self, rank: int) -> tuple[Binding, ...]:
        return self.branches[min(rank, max(self.branches))]

    def bindings_at(self, rank: int) -> tuple[Binding, ...]:
        """The names that the block binds for a rank that it serves, in the order in which it does."""
        return self.bindings[min(rank, max(self.bindings))]

    def serves(self, rank: int) -> bool:
        return rank in self.ranks or (self.and_above and rank > self.ranks[-1])


@dataclass(frozen=True)
class Field:
    """An option that holds one value, or a member of a tuple option."""

    name: str
    kind: Literal["float", "int", "bool", "choice", "table"]
    optional: bool = False
    choices: tuple[str, ...] = ()  # Of a table, these are the presets that may stand in its place.
    columns: tuple[str, ...] = ()  # The names of the numbers in a table's row.

    @property
    def type(self) -> Type:
        return {"bool": Type.BOOL, "table": Type.TABLE}.get(self.kind, Type.REAL)

    @property
    def may_hold_tensors(self) -> bool:
        return self.kind in ("float", "table")

    def rows_of(self, table: Any) -> tuple[tuple[float, ...], ...]:
        """The rows of a table's value, which may be a single row, or for one column a flat sequence."""

        def numbers(part: Any) -> list[float]:
            is_number = not getattr(part, "ndim", isinstance(part, Sequence))
            return [float(part)] if is_number else [number for each in part for number in numbers(each)]

        flat, width = numbers(table), len(self.columns)
        return tuple(tuple(flat[at : at + width]) for at in range(0, len(flat), width))


Setting = float | int | bool | str | tuple[Any, ...] | None  # The tuple is a table's one row, or its rows.
# Some options by name, each with a value.
Settings = tuple[tuple[str, Setting | tuple[Setting, ...]], ...]


@dataclass(frozen=True)
class Option:
    """A key of each parameter group. Unless it is a mode, it is a constructor argument too."""

    name: str
    fields: tuple[Field, ...]
    is_tuple: bool
    default: Setting | tuple[Setting, ...]
    pinned: bool = False
    doc: str = ""
    is_mode: bool = False  # No argument sets it, and methods do.
    # For a tuple that may be a string instead: a choice of the option's own name, which is None beside a tuple.
    preset: Field | None = None

    def settings(self, value: Any) -> dict[str, Any]:
        """The value of each field. Beside a preset, the members are NaN. A table always has rows."""
        names, preset = [each.name for each in self.fields], value if isinstance(value, str) else None
        if self.fields[0].kind == "table":
            return {self.name: self.fields[0].rows_of(value) if preset is None else preset}
        members = [math.nan] * len(names) if self.preset and preset else value if self.is_tuple else (value,)
        return dict(zip(names, members, strict=True)) | ({self.name: preset} if self.preset else {})


@dataclass(frozen=True)
class Formula:
    """One number or truth value, computed on the host for any rank."""

    body: tuple[Assign, ...]
    result: Expr
    # For the test of an `if` around views: where that statement is written, and where the test is.
    spans: tuple[Span, Span] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Notice:
    """What a constructor warns of, if it applies to every parameter."""

    text: str
    applies: Formula


@dataclass(frozen=True)
class Requirement:
    """A rule on options and rank. `text` is the rule as written, and `fields` are the options it reads."""

    holds: Formula
    text: str
    fields: tuple[str, ...]
    on_rank: bool
    binds_groups: bool = True
    advice: str = ""
    before_views: bool = False  # Whether the rank is the parameter's own.


@dataclass(frozen=True)
class Alias:
    """A key under which a group may give an option."""

    key: str
    option: str
    applies: Formula


@dataclass(frozen=True)
class Default:
    """What a group gets for an option that it leaves out. `value` reads the arguments, and `applies` the group."""

    option: str
    value: Formula | str  # A string is one of the option's choices.
    applies: Formula
    words: tuple[str, ...] = ()  # If there are any, it is only for a parameter whose name holds one.


@dataclass(frozen=True)
class Peer:
    """The class of `torch.optim` that a spec stands for, and the settings that it takes by position."""

    name: str
    positional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """A number for logging, made from options, `step` and scalar state as they are between updates."""

    name: str
    value: Formula
    doc: str = ""


@dataclass(frozen=True)
class SharedState:
    """A number that is a key of each group."""

    name: str
    scope: Scope
    first: Formula
    doc: str = ""


@dataclass(frozen=True)
class Total:
    """A reduction of one term from each parameter, which `Shared(name)` reads."""

    name: str
    operator: str
    scope: Scope


@dataclass(frozen=True)
class Layer:
    """What one spec contributes to a program: the innermost optimizer, or a wrapper around it."""

    name: str
    keys: tuple[str, ...]  # Of a group: its options, modes and shared states.
    states: tuple[str, ...]  # Of a parameter.
    methods: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    """A checked spec. `sources` holds its own file first, and then every file that it needs to build.

    Each of `methods` is a program too, with the same options and states, and a block of its own in `variants`.
    """

    name: str
    doc: str
    options: tuple[Option, ...]
    requirements: tuple[Requirement, ...]
    variants: tuple[Variant, ...]
    reports: tuple[Report, ...] = ()
    views: tuple[View[Formula], ...] = ()
    accepts_sparse: bool = False
    is_lazy: bool = False  # Whether all of the update, wrappers included, leaves the rows alone that a gradient lacks.
    prefers_exact_weights: bool = False
    aliases: tuple[Alias, ...] = ()
    defaults: tuple[Default, ...] = ()
    formerly: tuple[Settings, ...] = ()  # Options that were added together, with the values that give the earlier rule.
    peer: Peer | None = None
    shared: tuple[SharedState, ...] = ()
    totals: tuple[Total, ...] = ()
    checks: tuple[Requirement, ...] = ()  # Those that open the block.
    opening: tuple[str, ...] = ()  # The methods that a step calls first.
    probe: tuple[str, ...] = ()  # Those that it calls between two evaluations of a closure.
    precise_if: tuple[tuple[str, Formula], ...] = ()  # When each of these states is kept out of 8 bits.
    partitions: Formula | None = None  # When the parameters may be flat partitions.
    strides: tuple[str, ...] = ()  # The options that `every` is given.
    methods: tuple[Program, ...] = ()
    method: str | None = None  # Its own name, if it is one.
    # For a method that draws noise: the key under which each group counts its calls, so that each draws afresh.
    calls_key: str | None = None
    is_wrapper: bool = False
    layers: tuple[Layer, ...] = ()  # Innermost first.
    # Beside the options: what the runtime tells a program that `passes/family.py` has made.
    given: tuple[Field, ...] = ()
    advances: bool = True  # Whether it counts a step.
    sources: tuple[Source, ...] = field(default=(), compare=False, repr=False)

    @property
    def fields(self) -> list[Field]:
        return [*fields_of(self.options), *self.given]

    @property
    def own_keys(self) -> set[str]:
        """The keys of a group that the spec declares. Each hides the setting of its name."""
        return {each.name for each in self.options} | {each.name for each in self.shared}

    @property
    def arguments(self) -> list[Option]:
        """The options that a caller can set."""
        return [option for option in self.options if not (option.pinned or option.is_mode)]

    @property
    def other_names(self) -> dict[str, Option]:
        """The aliases that always apply, which are constructor arguments too."""
        options = {option.name: option for option in self.options if not option.is_mode}
        always = (each for each in self.aliases if each.applies.result == Const(True) and each.option in options)
        return {each.key: options[each.option] for each in always if each.key not in options}

    def variant_for(self, rank: int) -> Variant | None:
        """For a rank after the views. None if it is ruled out."""
        return next((variant for variant in self.variants if variant.serves(rank)), None)


def fields_of(options: Iterable[Option]) -> list[Field]:
    return [each for option in options for each in (*option.fields, option.preset) if each]


def with_loops(body: Iterable[Assign]) -> Iterator[Assign]:
    """Every statement, those inside loops too."""
    for statement in body:
        yield statement
        if isinstance(statement.value, Loop):
            yield from with_loops(statement.value.body)


def needed(body: Sequence[Assign], wanted: Iterable[Var], known: Iterable[Var] = ()) -> tuple[Assign, ...]:
    """The statements, in order, that compute `wanted` when the values of `known` are at hand."""
    live, at_hand = set(wanted), set(known)
    kept = []
    for statement in reversed(body):
        if statement.var in live and statement.var not in at_hand:
            kept.append(statement)
            live.update(statement.reads)
    return tuple(reversed(kept))


def static_part(guard: Guard) -> Guard:
    return tuple(test for test in guard if test.var.level is Level.GROUP)


def shared_in(body: Sequence[Assign], wanted: Iterable[Var]) -> set[str]:
    """The shared states and the totals that some variables are made from."""
    nodes = (node for statement in needed(body, wanted) for node in walk(statement.value))
    return {node.name for node in nodes if isinstance(node, Shared)}


def assigned(variant: Variant) -> set[str]:
    """The slots that may get a new value."""
    loads = {(each.value.slot, each.var) for each in variant.body if isinstance(each.value, Load)}
    return {store.slot for store in variant.stores if (store.slot, store.var) not in loads}


def work_of(variant: Variant) -> tuple[Assign, ...]:
    """The statements that lead to a store or to a total."""
    return needed(variant.body, (var for store in (*variant.stores, *variant.terms) for var in store.reads))


def levels_in(variant: Variant) -> set[Level]:
    nodes = [node for statement in variant.body for node in walk(statement.value)]
    counted = [Level.NEURON] if Given("neurons") in nodes else []
    return {*(each.level for each in nodes), *(each.level for each in variant.states), *counted}


def has_two_kinds_of_rows(variant: Variant) -> bool:
    """Whether it works both on neurons and on the last two axes. No kernel can see a tensor in both ways."""
    levels = levels_in(variant)
    return Level.NEURON in levels and not levels.isdisjoint(OF_MATRICES)


def draws_noise(variant: Variant) -> bool:
    """Noise that is only in a state's first value doesn't count."""
    nodes = (node for statement in work_of(variant) for node in walk(statement.value))
    return any(is_random_matrix(node) or (isinstance(node, Indexed) and node.kind == "uniform") for node in nodes)


def reads_grad(block: Program) -> bool:
    """The update counts as doing so."""
    values = (each.value for variant in block.variants for each in work_of(variant))
    return block.method is None or Load("grad", Level.ELEMENT) in values
