"""Chooses trials that between them take every branch of a rule that can be reached at a modest cost."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from optdsl import interpret, ir
from optdsl.common.interface import IDLE
from optdsl.common.views import Seen
from optdsl.interpret import Shape
from optdsl.tools import runs
from optdsl.tools.branches import Branch, Route, counted_to, has_size_bound, routes_of
from optdsl.tools.rehearsal import Rehearsals
from optdsl.tools.runs import Trial
from optdsl.tools.search import SHORT_SIDE, Case, Search
from optdsl.tools.trials import LARGE_LR, Options, changeable, counted_up, nudged, objection, switched_on, trials
from optdsl.tools.turns import Turn, turns_of

# Of ranks 0 to 4, with tall, ragged and size-1 axes. A search starts from the first that suits it.
_SMALL_SHAPES = ((19, 5), (37,), (3, 4, 5), (2, 3, 3, 3), (1, 9), ())
# Both are larger than a tile of the kernels, and so is each row of the first.
_WIDE, _COMPACT = (3, 1031), (29, 37)
# The most that a trial takes on unless it is told to: elements in one step, and steps that it can't skip.
_MOST_WORK, _MOST_STEPS = 1_100_000, 5000
_PRODUCTS_PER_ELEMENT = 256  # So many multiplications in a product of matrices take as long as one element's update.
_FEW_STEPS = 3  # Of a costly trial: one to start the states, one that reads them, and one to show what that stored.
_STEPS_AFTER = 2  # A branch may change only a state, which shows in the parameter later.


@dataclass(frozen=True)
class Request:
    """What the command line holds fixed."""

    options: Options
    shapes: Sequence[Shape] | None = None
    steps: int | None = None


class Planner:
    """For the back ends, or for a peer that takes only the options in `peer_takes`."""

    def __init__(
        self, program: ir.Program, request: Request, rehearsals: Rehearsals, peer_takes: Collection[str] | None = None
    ) -> None:
        self.program, self.request, self.routes = program, request, routes_of(program)
        self._rehearsals, self._for_peer = rehearsals, peer_takes is not None
        self.changeable = changeable(program, peer_takes)
        self._free = self.changeable - request.options.keys()
        self._steps = request.steps or runs.STEPS
        self._option_sets = trials(program, request.options, peer_takes)
        self._planned: list[Trial] = []
        self.taken: set[Branch] = set()
        self.missed_turns: dict[Turn, list[Route]] = {}
        self._has_fault = False

    @cached_property
    def usual(self) -> Trial:
        shapes = self.request.shapes or (*_SMALL_SHAPES, _COMPACT if self._squares_sides else _WIDE)
        return Trial(self.request.options, tuple(shapes), self._steps)

    @cached_property
    def search(self) -> Search:
        """One that keeps to the request."""
        options = self.request.options
        large_lr = options | {"lr": LARGE_LR}
        options = large_lr if "lr" in self._free and not objection(self.program, large_lr) else options
        search = Search(self.program, options, self._free, self.usual.shapes, self._steps - _STEPS_AFTER, self._work)
        search = replace(search, steps=self._steps, last_step=self._steps) if self.request.steps else search
        return replace(search, resizes=not self.request.shapes)

    def of_options(self) -> list[Trial]:
        """The usual trial under each set of options. One that no usual shape suits gets a shape of its own."""
        found = [self._trial(options) for options in self._option_sets]
        for at, trial in enumerate(found):
            if not trial.shapes and (case := replace(self.search, options=trial.options, free=()).find([Route(())])):
                found[at] = self._trial(trial.options, [case.shape]) if self._is_affordable(case) else trial
        return found

    def of_branches(self, done: Sequence[Trial]) -> Iterator[Trial]:
        """Further trials, for what those that are `done` leave untried. A rule that is not finite gets none."""
        for trial in done:
            self._adopt(trial)
        if not self._has_fault and (start := next((each for each in reversed(done) if each.shapes), None)):
            for trial in self._further(start):
                if trial.shapes and trial not in self._planned:
                    self._adopt(trial)
                    yield trial

    def of_long_rows(self) -> Trial | None:
        """A rule that squares a side of the parameter meets rows longer than a tile just once, in a short trial."""
        if self.request.shapes or not self._squares_sides or objection(self.program, self.search.options, _WIDE):
            return None
        return Trial(self.search.options, (_WIDE,), min(self._steps, 2))

    def shortened(self, trial: Trial) -> Trial:
        """A few steps of a costly trial, if those take all of its branches. A peer's error may need longer to grow."""
        if self.request.steps or self._for_peer or trial.skipped or trial.inputs.drops_grads:
            return trial
        short = replace(trial, steps=_FEW_STEPS)
        is_enough = self._rehearsals.of(short).taken_in_time >= self._rehearsals.of(trial).taken_in_time
        return short if is_enough else trial

    def _further(self, busiest: Trial) -> Iterator[Trial]:
        of_options = len(self._planned)
        several = busiest.shapes * (1 + (len(busiest.shapes) == 1))
        if any(each.method == IDLE for each in self.program.methods):
            yield replace(busiest, shapes=several, inputs=runs.SOME_IDLE)
        yield from self._at_bounds()
        cases = {}
        for branch, routes in self.routes.items():
            if branch not in self.taken and (case := self.reaching(routes)):
                cases[branch] = case
                yield self._for_case(case)
        for branch, case in cases.items():
            yield from self._for_values(branch, case) if branch not in self.taken else ()
        yield from self._of_variants()
        if self._for_peer:
            yield from self._at_turns()
            # What a branch decides may count only through an option that is off by default, as a weight decay is.
            for at, trial in enumerate(self._planned.copy()):
                yield self._switched_on(trial, only_numbers=True)
                yield from [self._switched_on(trial, only_numbers=False)] * (at >= of_options)
            yield from self._off_the_defaults(busiest)
        if self.program.totals or self.program.shared:
            yield replace(busiest, shapes=several, inputs=runs.TWO_GROUPS)

    def _of_variants(self) -> Iterator[Trial]:
        """A condition on rank need not be a branch of its own, as in `param.ndim > 4 or step > 9`."""
        for variant in (each for block in (self.program, *self.program.methods) for each in block.variants):
            routes = [Route((), variant, rank) for rank in variant.branches]
            if not self._is_planned(routes) and (case := self.reaching(routes)):
                yield self._for_case(case)

    def _at_turns(self) -> Iterator[Trial]:
        for turn, routes in turns_of(self.program).items():
            if not self._is_planned(routes):
                if case := self.reaching(routes):
                    yield self._for_case(case)
                else:
                    self.missed_turns[turn] = routes
            if counted_to(self.program, routes[0], self.search.options) and (case := self.reaching(routes)):
                yield from self._counting(routes[0], case)[:1]

    def _is_planned(self, routes: Sequence[Route]) -> bool:
        return any(self.search.is_met(routes, case) for trial in self._planned for case in self._cases_in(trial))

    def _counting(self, route: Route, case: Case) -> list[Trial]:
        """A case's trial, run until a counter passes each number that it is compared with, the largest first."""
        trial = replace(self._for_case(case), shapes=(case.shape,))
        counts = () if self.request.steps else counted_to(self.program, route, case.options)
        lengths = (each + _STEPS_AFTER for each in counts)
        return [replace(trial, steps=each, skipped=0) for each in lengths if trial.steps < each <= _MOST_STEPS]

    def _cases_in(self, trial: Trial) -> Iterator[Case]:
        """Its first steps, and the last that it takes in time."""
        last = trial.steps if self.request.steps else trial.steps - _STEPS_AFTER
        steps = {*range(1, min(last, 2) + 1), last} if trial.inputs.is_ordinary else ()
        return (Case(trial.options, shape, step) for shape in trial.shapes for step in steps)

    def _switched_on(self, trial: Trial, only_numbers: bool) -> Trial:
        options = switched_on(self.program, trial.options, self._free, only_numbers)
        return (
            replace(trial, options=options, shapes=self._trial(options, trial.shapes).shapes) if trial.shapes else trial
        )

    def _at_bounds(self) -> Iterator[Trial]:
        """A bound on sizes may itself be wrong. These have the smallest shape beyond each, and those just short."""
        search = replace(self.search, shrinks=True, tunes=False)
        kinds: dict[object, list[Route]] = defaultdict(list)
        for routes in self.routes.values() if search.resizes else ():
            for route in (each for each in routes if has_size_bound(each, SHORT_SIDE)):
                kinds[route.claims[-1], id(route.variant)].append(route)
        for case in filter(None, map(search.find, kinds.values())):
            if max(shape := case.shape, default=0) > SHORT_SIDE and self._is_affordable(case):
                shorter = [(*shape[:at], x - 1, *shape[at + 1 :]) for at, x in enumerate(shape) if x > SHORT_SIDE]
                oblong = [(*shape[:-1], shape[-1] + 1)] * (len(set(shape[-2:])) < len(shape[-2:]))
                shapes = self._trial(case.options, [shape, *shorter, *oblong]).shapes
                yield self.shortened(replace(self._for_case(case), shapes=shapes))

    def reaching(self, routes: Sequence[Route]) -> Case | None:
        """A case that takes a branch, if the request allows one that is not too costly."""
        case = self.search.find(routes)
        if case and not self._is_affordable(case):
            case = replace(self.search, resizes=False, last_step=min(self.search.last_step, _MOST_STEPS)).find(routes)
        return case if case and self._is_affordable(case) else None

    def _for_case(self, case: Case) -> Trial:
        """A back end's step count can be moved on. A peer may count in any way, so it takes every step."""
        steps = self.request.steps or max(self._steps, case.step + _STEPS_AFTER)
        is_long = steps > 2 * self._steps
        is_alone = case.shape not in self.usual.shapes or (steps > 10 * self._steps and self._for_peer)
        trial = self._trial(case.options, [case.shape] if is_alone else None)
        return replace(trial, steps=steps, skipped=steps - self._steps if is_long and not self._for_peer else 0)

    def _for_values(self, branch: Branch, case: Case) -> Iterator[Trial]:
        """The first change of a case's trial that takes a branch which rests on values, if there is one."""
        trial = replace(self._for_case(case), shapes=(case.shape,))
        others = self._counting(self.routes[branch][0], case)
        others += [replace(trial, inputs=x) for x in runs.UNUSUAL if self.program.methods or not x.repeats_methods]
        if "lr" in self._free and not objection(self.program, at_rest := case.options | {"lr": 0.0}):
            others.append(replace(trial, options=at_rest))
        for other in others:
            rehearsal = self._rehearsals.of(other)
            if branch in rehearsal.taken and not (rehearsal.fault or rehearsal.refusal):
                yield other
                return

    def _off_the_defaults(self, busiest: Trial) -> Iterator[Trial]:
        """These show what the defaults hide: a number in an option's place, a misplaced epsilon or lr, and a limit."""
        inputs = runs.SCHEDULED if "lr" in self.search.options.keys() & self._free else runs.ORDINARY
        for options in (self.search.options, busiest.options):
            yield replace(self._trial(nudged(self.program, options, self._free)), inputs=inputs)
        yield from map(self._trial, counted_up(self.program, self.search.options, self._free))
        for inputs in (runs.SMALL, runs.LARGE, runs.SMALL_PARAMS):
            for options in (self.search.options, busiest.options):
                if not self._rehearsals.of(trial := replace(self._trial(options), inputs=inputs)).fault:
                    yield trial

    def _adopt(self, trial: Trial) -> None:
        rehearsal = self._rehearsals.of(trial)
        self._planned.append(trial)
        self.taken |= rehearsal.taken if self.request.steps else rehearsal.taken_in_time
        self._has_fault |= bool(rehearsal.fault)

    def _trial(self, options: Options, shapes: Sequence[Shape] | None = None) -> Trial:
        taken = (each for each in shapes or self.usual.shapes if not objection(self.program, options, each))
        return Trial(options, tuple(taken), self._steps)

    def _is_affordable(self, case: Case) -> bool:
        seen = interpret.seen_as(self.program, interpret.settings_of(self.program, case.options), case.shape)
        steps = case.step if self._for_peer and not self.request.steps else 1
        work = 0 if case.shape in self.usual.shapes else self._work(seen)
        return steps <= _MOST_STEPS and work * max(1, steps / runs.STEPS) <= _MOST_WORK

    def _work(self, seen: Seen) -> float:
        elements = math.prod(seen.shape)
        if len(seen.shape) < 2 or not self._has_matrices:
            return elements
        short, long = sorted(seen.shape[-2:])
        products = elements * (long * long / short if self._squares_sides else short)
        return elements + products / _PRODUCTS_PER_ELEMENT

    @cached_property
    def _has_matrices(self) -> bool:
        blocks = (self.program, *self.program.methods)
        return any(ir.Level.SHAPED in ir.levels_in(variant) for block in blocks for variant in block.variants)

    @cached_property
    def _squares_sides(self) -> bool:
        """Whether the rule makes a square matrix of a parameter's longer side. Work on that grows with its cube."""
        side = 11
        first, *others = (self._trial(each, [(3, side)]) for each in (self.request.options, *self._option_sets))
        probes = (first, *(replace(each, steps=1) for each in others))
        return self._has_matrices and any(self._rehearsals.longest_square(each) >= side for each in probes)
