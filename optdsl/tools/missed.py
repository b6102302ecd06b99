"""Names the branches that trials have not taken, each with a way to reach it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from optdsl.diagnostics import listing
from optdsl.diagnostics.source import Span
from optdsl.tools.branches import Branch, Route
from optdsl.tools.planner import Planner
from optdsl.tools.runs import spelled_shape
from optdsl.tools.search import Search


def missed(taken: Mapping[str, Set[Branch]], planners: Mapping[str, Planner]) -> Iterator[str]:
    """Both are by implementation. A branch in a function counts as taken if any call has taken it."""
    written: dict[Branch, list[Route]] = {}
    for branch, routes in next(iter(planners.values())).routes.items():
        written.setdefault(branch.as_written, []).extend(routes)
    taken = {name: {each.as_written for each in branches} for name, branches in taken.items()}
    named = set()
    for branch in sorted(written, key=lambda each: (each.span.source.path, each.span.line, each.span.column)):
        if names := [name for name in taken if branch not in taken[name]]:
            whose = "" if len(names) == len(taken) else f" of {listing(names, 'or')}"
            side, place = "true" if branch.holds else "false", _place(branch.span)
            hint = _hint(planners[names[0]], branch, written[branch])
            yield f"{place}: '{branch.condition}' was {side} in no trial{whose}: {hint}"
            named.add(place)
    for name, planner in planners.items():
        for turn, routes in planner.missed_turns.items():
            # Many a limit is a mere safeguard, which nothing can reach.
            if (place := _place(turn.span)) not in named and (way := _way_to(planner, routes)):
                yield f"{place}: a {turn.what} here has a side that no trial of {name} took: {way}"
                named.add(place)


def _place(span: Span) -> str:
    return f"{span.source.path}:{span.line}"


def _hint(planner: Planner, branch: Branch, routes: Sequence[Route]) -> str:
    if any(each.as_written == branch for each in planner.taken):
        return "what reaches it was skipped"
    if planner.reaching(routes):
        return "it rests on values, calls or hardware that no trial had"
    return _way_to(planner, routes) or "no shape, step and allowed options were found that make it so"


def _way_to(planner: Planner, routes: Sequence[Route]) -> str | None:
    program, given, bounded = planner.program, planner.request.options, planner.search
    search = Search(program, given, (), bounded.shapes, bounded.steps, bounded.work)
    # The fewer options change, the nearer it is to what the author runs.
    choices = ((), planner.changeable, {each.name for each in program.arguments})
    if not (case := next(filter(None, (replace(search, free=each).find(routes) for each in choices)), None)):
        return None
    changed = {name: value for name, value in case.options.items() if (name, value) not in given.items()}
    if lacking := [name for name in changed if name not in planner.changeable]:
        return f"the peer can't be given {listing(lacking)}"
    flags = [f"--set {shlex.quote(f'{name}={value}')}" for name, value in changed.items()]
    flags += [f"--shape {spelled_shape(case.shape)}"] * (case.shape not in bounded.shapes)
    flags += [f"--steps {case.step + 1}"] * (case.step > bounded.steps)
    return f"try {' '.join(flags)}"
