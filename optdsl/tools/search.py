"""Searches for the cheapest options, shape and step that take a branch, by changing one of them at a time."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from optdsl import interpret, ir
from optdsl.common.views import Seen
from optdsl.interpret import Shape
from optdsl.ir.conditions import Claim
from optdsl.ir.program import fields_of
from optdsl.tools.branches import Route
from optdsl.tools.gaps import Clues, Definitions, Gauge, definitions_in
from optdsl.tools.trials import Options, changes, objection

_MOST_MOVES = 64
_LARGEST = 2**40
# A shorter side is taken only where a branch needs it, since it hides mistakes such as a wrong axis.
SHORT_SIDE = 3
_SMALL_ENOUGH = 200  # Elements.
# A broken requirement counts for less than any condition, so that a move may break one which the next mends.
_BROKEN = 0.1


class Case(NamedTuple):
    options: Options
    shape: Shape
    step: int


@dataclass(frozen=True)
class Search:
    """It starts from `options`, with each of `shapes`, and may change the options that are named in `free`."""

    program: ir.Program
    options: Options
    free: Collection[str]
    shapes: Sequence[Shape]
    steps: int  # So many are taken anyway.
    work: Callable[[Seen], float]  # Of one step, in elements.
    last_step: int = _LARGEST
    resizes: bool = True
    shrinks: bool = False  # Whether even one of `shapes` is made as small as can be.
    tunes: bool = True  # Whether a numeric option may take any value.
    _definitions: dict[int, list[Definitions]] = field(default_factory=dict)  # By the identity of a body.

    def find(self, routes: Sequence[Route]) -> Case | None:
        top = max(5, *(each.rank or 0 for each in routes)) if self.resizes else 0
        deeper = [(*[2] * (rank - 2), 3, 4) for rank in range(max(2, *map(len, self.shapes)) + 1, top + 1)]
        starts = [Case(self.options, shape, min(2, self.last_step)) for shape in (*self.shapes, *deeper)]
        with np.errstate(all="ignore"):
            for start in sorted(starts, key=lambda each: self._score(each, routes, Clues())[0] // 1):
                if (case := self._climb(start, routes)) and not objection(self.program, case.options, case.shape):
                    return case
        return None

    def is_met(self, routes: Sequence[Route], case: Case) -> bool:
        with np.errstate(all="ignore"):
            return not self._score(case, routes, Clues())[0]

    def _climb(self, case: Case, routes: Sequence[Route]) -> Case | None:
        for _ in range(_MOST_MOVES):
            score = self._score(case, routes, clues := Clues())
            scored = ((self._score(each, routes, Clues()), each) for each in self._moves(case, clues))
            best, nearest = min(scored, key=lambda pair: pair[0], default=(score, case))
            if best >= score:
                break
            score, case = best, nearest
        return None if score[0] else case

    def _score(self, case: Case, routes: Sequence[Route], clues: Clues) -> tuple[float, float]:
        """How far the case is from taking the branch, and what it costs."""
        program = self.program
        settings = interpret.settings_of(program, case.options)
        before: dict[int, Seen] = {}  # What each formula of the views has been evaluated on.
        formulas: list[ir.Expr] = []

        def note(formula: ir.Formula, seen: Seen, _: object) -> None:
            before[id(formula.result)] = seen
            formulas.append(formula.result)

        try:
            seen, gap = interpret.seen_as(program, settings, case.shape, note), 0.0
        except ValueError:
            seen, gap = Seen((case.shape,)), _BROKEN
        is_misfit, known = bool(gap), {key: x for key, x in settings.items() if key not in self._modes}

        def measure(claims: Sequence[Claim], seen: Seen, body: Sequence[ir.Assign], clues: Clues) -> float:
            if id(body) not in self._definitions:
                self._definitions[id(body)] = definitions_in(body)
            return min(Gauge(known, seen, case.step, each, clues).gap(claims) for each in self._definitions[id(body)])

        def gap_of(route: Route) -> float:
            if route.variant is None:
                return sum(measure([x], before[id(x[0])], (), clues) if id(x[0]) in before else 2 for x in route.claims)
            return measure(route.claims, seen, route.variant.body, clues)

        fitting = [each for each in routes if _serves(each, len(seen.shape))]
        gap += min(map(gap_of, fitting)) if fitting else max(1, len(routes[0].claims)) + gap_of(routes[0])
        for rule in program.requirements:
            own, found = Seen((case.shape,)) if rule.before_views else seen, Clues()
            if broken := measure([(rule.holds.result, True)], own, rule.holds.body, found):
                gap += _BROKEN * broken / (1 + broken)
                clues.fields |= found.fields
                clues.numbers |= found.numbers
        if is_misfit or not fitting or clues.reads_sizes:
            clues.formulas = formulas[-1:] if is_misfit else formulas
            clues.is_misfit = is_misfit
        return gap, self._cost(case, seen)

    @property
    def _modes(self) -> list[str]:
        return [each.name for each in self.program.options if each.is_mode]

    def _cost(self, case: Case, seen: Seen) -> float:
        """One unit is the change of an option. So a short warm-up is preferred to many steps."""
        defaults = {each.name: each.default for each in self.program.arguments} | self.options
        cost = sum(_departure(value, defaults[name]) for name, value in case.options.items())
        if case.step > self.steps:
            cost += 2 + case.step / 100
        if self.shrinks or case.shape not in self.shapes:
            short = sum(max(0, SHORT_SIDE - side) for side in case.shape)
            padding = math.prod(max(1, SHORT_SIDE / side) for side in case.shape)
            work = self.work(seen) * padding + short + max(case.shape, default=0) / _LARGEST
            cost += 0.5 + (work if self.shrinks else max(work, _SMALL_ENOUGH) + short) / 10_000
        return cost

    def _moves(self, case: Case, clues: Clues) -> Iterator[Case]:
        settings = interpret.settings_of(self.program, case.options)
        for node in (each for formula in clues.formulas for each in ir.walk(formula)):
            if isinstance(node, ir.OptionValue | ir.OptionIs):
                clues.fields.add(node.name)
                with suppress(TypeError, ValueError):  # It holds None or a choice.
                    clues.numbers |= {float(settings[node.name])} if clues.is_misfit else set()
            elif isinstance(node, ir.Const) and clues.is_misfit:
                clues.numbers.add(float(node.value))
        numbers = sorted(each for each in clues.numbers if abs(each) < _LARGEST)
        for options in self._other_options(case.options, clues.fields, numbers):
            yield case._replace(options=options)
        if clues.reads_step:
            yield from (case._replace(step=x) for x in _whole_near(case.step, numbers) if 1 <= x <= self.last_step)
        if self.resizes and (clues.reads_sizes or clues.is_misfit):
            yield from (case._replace(shape=each) for each in _other_shapes(case.shape, numbers) if min(each) >= 1)

    def _other_options(self, options: Options, fields: Collection[str], numbers: Sequence[float]) -> Iterator[Options]:
        for option in (each for each in self.program.arguments if each.name in self.free):
            value = options.get(option.name, option.default)
            if value != (first := self.options.get(option.name, option.default)):
                kept = {name: each for name, each in options.items() if name != option.name}
                yield kept | ({option.name: first} if option.name in self.options else {})
            if any(each.name in fields for each in fields_of([option])):
                values = [each for name, each in changes(self.program) if name == option.name] + [option.default]
                values += _other_values(option, value, fields, numbers) if self.tunes else ()
                yield from (options | {option.name: each} for each in values if each != value)


def _serves(route: Route, rank: int) -> bool:
    return route.variant is None or (
        route.variant.serves(rank) and route.rank == min(rank, max(route.variant.branches))
    )


def _departure(value: Any, default: Any) -> float:
    """Of two numbers, the one that is nearer to the default is the more ordinary."""
    if value == default:
        return 0.0
    pairs = zip(value, default, strict=False) if type(value) is type(default) is tuple else [(value, default)]
    numbers = [(a, b) for a, b in pairs if a != b and isinstance(a, int | float) and isinstance(b, int | float)]
    return 1 + 0.1 * sum(abs(a - b) / (abs(a) + abs(b)) for a, b in numbers if math.isfinite(b))


def _other_values(option: ir.Option, value: Any, fields: Collection[str], numbers: Sequence[float]) -> Iterator[Any]:
    members = value if option.is_tuple else (value,)
    for at, (own, member) in enumerate(zip(option.fields, members, strict=False) if type(members) is tuple else ()):
        if own.name in fields and own.kind in ("int", "float"):
            others: list[Any] = [None] * own.optional
            others += _whole_near(member or 0, numbers) if own.kind == "int" else _real_near(member or 0, numbers)
            for other in others:
                yield (*members[:at], other, *members[at + 1 :]) if option.is_tuple else other


def _whole_near(value: int, numbers: Sequence[float]) -> list[int]:
    """Steps of every power of two let a few moves home in on any bound."""
    near = {round(number) + offset for number in (1, *numbers) for offset in (-1, 0, 1)}
    near |= {value + sign * 2**power for power in range(value.bit_length() + 1) for sign in (-1, 1)}
    return sorted(each for each in near if min((0, *numbers)) <= each < _LARGEST)


def _real_near(value: float, numbers: Sequence[float]) -> list[float]:
    near = {each * factor for each in (value, *numbers) for factor in (0.1, 0.5, 0.9, 1.1, 2, 10)}
    near |= {(a + b) / 2 for a in numbers for b in (*numbers, 1)}
    return sorted({0.0, *numbers, *(float(f"{each:.4g}") for each in near if abs(each) < _LARGEST)})


def _other_shapes(shape: Shape, numbers: Sequence[float]) -> Iterator[Shape]:
    if not shape:
        return
    whole = [round(each) for each in numbers if each >= 2]
    for at, side in enumerate(shape):
        rest = math.prod(shape) // side
        multiples = {each * -(-side // each) for each in whole} | {each * other for each in whole for other in shape}
        shares = {each // rest + offset for each in whole for offset in (0, 1)}
        for other in sorted({SHORT_SIDE, *_whole_near(side, numbers), *multiples, *shares}):
            yield (*shape[:at], other, *shape[at + 1 :])
    roots = {math.ceil(each ** (1 / len(shape))) + offset for each in whole for offset in (-1, 0, 1)}
    for side in sorted({*roots, *whole, *(each + 1 for each in whole)}):
        yield (side,) * len(shape)
        yield (*shape[:-2], *(side for _ in shape[-2:]))
