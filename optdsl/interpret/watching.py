"""What a block computes for one parameter, under the names that the author wrote, and where it first goes wrong."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from optdsl import ir
from optdsl.common.views import Seen
from optdsl.interpret.arithmetic import Array
from optdsl.interpret.causes import CauseFinder


@dataclass(frozen=True, eq=False)
class Observation:
    """One value of one name. An array has the shape of the parameter's views, with its reduced axes kept.

    Under a condition that varies within the parameter, `counts` marks the elements that the line is for.
    """

    binding: ir.Binding
    value: Any  # An argument may also be a table, a string or None.
    rounds: tuple[int, ...]  # The counter of each loop around it.
    counts: Array | None
    causes: frozenset[int]  # Empty unless it has a NaN, or an infinity that the spec doesn't ask for.

    @property
    def counted(self) -> Array:
        """The elements that the line is for."""
        return np.asarray(self.value if self.counts is None else self.value[self.counts])


@dataclass(frozen=True)
class Fault:
    """The first value that is not finite, of those that reach what the block stores. If none does, the first of all."""

    observation: Observation
    method: str | None
    reaches: tuple[str, ...]  # `param`, and the states, that it spoils.
    is_foreign: bool  # Whether it comes from another parameter, through a total.
    is_given: bool  # Whether it was so before the block ran.
    example: str | None = None  # The operation that made it so, with the numbers of one element.

    @property
    def place(self) -> str:
        """Its line and file, and the operation if that is known."""
        span = self.observation.binding.value_span
        return f"line {span.line} of {PurePath(span.source.path).name}" + f", from {self.example}" * bool(self.example)

    def __str__(self) -> str:
        binding = self.observation.binding
        what = f"'{binding.name}' is {'NaN' if np.isnan(self.observation.counted).any() else 'infinite'}"
        if self.is_given:
            return f"{what} before {f'{self.method}()' if self.method else 'the step'}"
        return f"{what} on {self.place}" + ", through a total that another parameter spoils" * self.is_foreign


@dataclass(frozen=True)
class Record:
    """One run of a block, for one parameter. `method` is None for the update."""

    method: str | None
    seen: Seen
    observations: tuple[Observation, ...]
    fault: Fault | None
    branches: tuple[Observation, ...] = ()  # The value of each condition that it has come to.


class Watcher(CauseFinder):
    """A machine that keeps the value of each binding. `named` marks the elements that a lazy rule updates."""

    def __init__(
        self, *arguments: Any, variant: ir.Variant, named: Array | None, may_be_infinite: Collection[str]
    ) -> None:
        super().__init__(*arguments, terms=variant.terms, may_be_infinite=may_be_infinite)
        self._variant, self._named = variant, None if named is None else self._seen.of(named)
        self._found: list[tuple[tuple[int, ...], Observation]] = []  # Each with its place in the order of events.
        self._bindings: dict[tuple[ir.Var, ...], list[tuple[int, ir.Binding]]] = defaultdict(list)
        self._starts: dict[ir.Var, int] = {}  # Where each loop's bindings begin.
        rank = len(self._sized.shape)
        for at, binding in enumerate((*variant.bindings_at(rank), *variant.branches_at(rank))):
            self._bindings[binding.loops].append((at, binding))
            self._starts = dict.fromkeys(binding.loops, at) | self._starts

    def record(self, method: str | None) -> Record:
        """To be called once the body has run."""
        self._observe()
        found = [each for _, each in sorted(self._found, key=lambda pair: pair[0])]
        observations = tuple(each for each in found if each.binding.kind != "branch")
        fault = None if self.is_empty else self._fault(observations, method)
        return Record(method, self._seen, observations, fault, tuple(x for x in found if x.binding.kind == "branch"))

    def _end_round(self, loop: ir.Loop) -> None:
        self._observe()

    def _observe(self) -> None:
        """Takes the values of the bindings that lie directly in the loops that are running."""
        prefix = [number for counter, count in self._rounds.items() for number in (self._starts.get(counter, 0), count)]
        for at, binding in self._bindings[tuple(self._rounds)]:
            if self._is_reached(binding) and (observation := self._observation(binding)):
                self._found.append(((*prefix, at), observation))

    def _is_reached(self, binding: ir.Binding) -> bool:
        return all(
            self._has_values(test) and (not test.level.is_scalar or self.value(test) == holds)
            for test, holds in binding.guard
        )

    def _observation(self, binding: ir.Binding) -> Observation | None:
        expr, rounds = binding.value, tuple(self._rounds.values())
        if isinstance(expr, ir.OptionValue):  # It may hold None or a string.
            return Observation(binding, self._settings[expr.name], rounds, None, frozenset())
        if not isinstance(expr, ir.Expr) or isinstance(expr, ir.Rows):
            return Observation(binding, getattr(expr, "values", expr), rounds, None, frozenset())
        if not self._has_values(expr):
            return None
        value, counts = self._within(expr, binding.guard)
        return Observation(binding, value, rounds, counts, self._causes_of(expr, value, counts))

    def _within(self, expr: ir.Expr, guard: Sequence[tuple[ir.Expr, bool]]) -> tuple[Array, Array | None]:
        """A value, and which of its elements serve some element for which the conditions hold."""
        value, counts = self.value(expr), None
        masks = [self._operand(test, ir.Level.ELEMENT) == holds for test, holds in guard if not test.level.is_scalar]
        for mask in (*masks, *([] if self._named is None else [self._named])):
            if mask.ndim == value.ndim and all(
                1 in x or x[0] == x[1] for x in zip(value.shape, mask.shape, strict=True)
            ):
                mask = mask.any(tuple(at for at, own in enumerate(value.shape) if own == 1), keepdims=True)
                counts = np.broadcast_to(mask if counts is None else mask & counts, value.shape)
        return value, counts

    def _causes_of(self, expr: ir.Expr, value: Array, counts: Array | None) -> frozenset[int]:
        if not np.any(cause := self.cause(expr)):
            return frozenset()
        cause = np.broadcast_to(cause, value.shape)
        return frozenset(np.unique(cause if counts is None else cause[counts]).tolist()) - {0}

    def _fault(self, observations: Sequence[Observation], method: str | None) -> Fault | None:
        stores = (x for x in (*self._variant.stores, *self._variant.shared) if x.var in self._values)
        stored = {x.slot: (x.var, *self._within(x.var, ())) for x in stores if self.holds(x.guard)}
        spoilt = {slot: self._causes_of(*each) for slot, each in stored.items()}
        reaching = frozenset[int]().union(*spoilt.values())
        candidates = [each for each in observations if each.causes & reaching]
        if not candidates and "param" in stored and not np.isfinite(stored["param"][1]).all() and self._named is None:
            # An infinity that the spec asks for has reached the weights.
            weights = (each for each in observations if each.binding.is_slot and each.binding.name == "param")
            if blamed := next((each for each in weights if not np.isfinite(each.counted).all()), None):
                return Fault(blamed, method, ("param",), is_foreign=False, is_given=False)
        if not (first := next(iter(candidates or (each for each in observations if each.causes)), None)):
            return None
        name, causes = first.binding.name, first.causes & reaching or first.causes
        is_given = first.binding.kind == "input" and (name in self._slots or name in self._settings)
        reaches = tuple(slot for slot, own in spoilt.items() if own & causes)
        return Fault(first, method, reaches, causes <= self.foreign, is_given, self.examples.get(min(causes)))
