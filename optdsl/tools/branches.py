"""The branches that an author has written, and which of them the interpreter takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from optdsl import interpret, ir
from optdsl.common.views import Seen, View, When
from optdsl.diagnostics.source import Span
from optdsl.interpret import Shape
from optdsl.ir.conditions import Claim
from optdsl.tools.trials import Options


@dataclass(frozen=True)
class Branch:
    """One side of an `if`, of a conditional expression or of a `where`, as one chain of calls reaches it."""

    span: Span
    test: Span
    holds: bool
    calls: tuple[Span, ...] = ()

    @property
    def as_written(self) -> "Branch":
        """The same for every call of its function."""
        return replace(self, calls=())

    @property
    def condition(self) -> str:
        lines = self.test.source.text.split("\n")[self.test.line - 1 : self.test.end_line]
        lines[-1] = lines[-1][: self.test.end_column - 1]
        lines[0] = lines[0][self.test.column - 1 :]
        return " ".join(line.partition("#")[0].strip() for line in lines)


class Route(NamedTuple):
    """What must hold for a branch to be taken, its own test last. A view's branch has no variant and no rank."""

    claims: tuple[Claim, ...]
    variant: ir.Variant | None = None
    rank: int | None = None


def routes_of(program: ir.Program) -> dict[Branch, list[Route]]:
    """Every branch, but for those that a constant, a pinned option or the requirements on rank rule out."""
    routes: dict[Branch, list[Route]] = defaultdict(list)
    for branch, route in _in_views(program.views, ()):
        routes[branch].append(route)
    for variant in (each for block in (program, *program.methods) for each in block.variants):
        for rank, bindings in variant.branches.items():
            for binding, holds in ((each, holds) for each in bindings for holds in (True, False)):
                if isinstance(test := binding.value, ir.Expr) and test != ir.Const(not holds):
                    routes[_side_of(binding, holds)].append(Route((*binding.guard, (test, holds)), variant, rank))
    return dict(routes)


def only_branches(block: ir.Program) -> ir.Program:
    """The same rule without its record of names. The interpreter watches it in a fraction of the time."""
    variants = tuple(replace(each, bindings=dict.fromkeys(each.bindings, ())) for each in block.variants)
    return replace(block, variants=variants, methods=tuple(map(only_branches, block.methods)))


def taken_in(record: interpret.Record) -> set[Branch]:
    """A condition that varies within the parameter takes each side that some element takes."""
    return {
        _side_of(each.binding, holds)
        for each in record.branches
        for holds in (True, False)
        if np.any(each.counted == holds)
    }


def taken_by_views(program: ir.Program, options: Options, shapes: Sequence[Shape]) -> set[Branch]:
    taken = set()

    def note(formula: ir.Formula, _: Seen, value: float | bool) -> None:
        if formula.spans:
            taken.add(Branch(*formula.spans, bool(value)))

    for shape in shapes:
        interpret.seen_as(program, interpret.settings_of(program, options), shape, note)
    return taken


def _side_of(binding: ir.Binding, holds: bool) -> Branch:
    return Branch(binding.span, binding.value_span, holds, tuple(call.span for call in binding.calls))


def _in_views(views: Sequence[View[ir.Formula]], outer: tuple[Claim, ...]) -> Iterator[tuple[Branch, Route]]:
    for view in views:
        if isinstance(view, When) and view.test.spans:
            for holds, inner in ((True, view.then), (False, view.otherwise)):
                if view.test.result != ir.Const(not holds):
                    claims = (*outer, (view.test.result, holds))
                    yield Branch(*view.test.spans, holds), Route(claims)
                    yield from _in_views(inner, claims)


def has_size_bound(route: Route, least: int) -> bool:
    """Whether a branch's own test reads a size, and an option or a number above `least`."""
    nodes = nodes_of(route.variant, [route.claims[-1][0]])
    bounds = (x for x in nodes if isinstance(x, ir.OptionValue | ir.Const) and x.type is ir.Type.REAL)
    reads_size = any(isinstance(each, ir.Given) and each.is_size and each.name != "own_ndim" for each in nodes)
    return (
        is_foreseeable(nodes) and reads_size and any(isinstance(x, ir.OptionValue) or x.value > least for x in bounds)
    )


def is_foreseeable(nodes: Sequence[ir.Expr]) -> bool:
    """Whether these read no array and no state."""
    return all(each.level.is_scalar and not isinstance(each, ir.Load | ir.Shared) for each in nodes)


def counted_to(program: ir.Program, route: Route, options: Options) -> list[int]:
    """The numbers in a branch's test, if that reads a state which no gradient or weight affects, such as a counter."""
    if route.variant is None:
        return []
    nodes = nodes_of(route.variant, [route.claims[-1][0]])
    slots = {x.slot for x in nodes if isinstance(x, ir.Load)} | {x.name for x in nodes if isinstance(x, ir.Shared)}
    stores = {each.slot: each.var for each in (*route.variant.stores, *route.variant.shared) if each.slot in slots}
    sources = nodes + nodes_of(route.variant, list(stores.values()))
    if not slots or slots != stores.keys() or not all(each.level.is_scalar for each in sources):
        return []
    settings = interpret.settings_of(program, options)
    numbers = [x.value for x in nodes if isinstance(x, ir.Const)]
    numbers += [settings[x.name] or 0 for x in nodes if isinstance(x, ir.OptionValue) and x.type is ir.Type.REAL]
    return sorted({int(each) + 1 for each in numbers if np.isfinite(each)}, reverse=True)


def nodes_of(variant: ir.Variant | None, roots: list[ir.Expr]) -> list[ir.Expr]:
    """All that some values are made from, without the conditions around their statements."""
    definitions = {each.var: each.value for each in ir.with_loops(variant.body if variant else ())}
    nodes: list[ir.Expr] = []
    while roots:
        found = list(ir.walk(roots.pop()))
        nodes += found
        roots += [definitions.pop(each) for each in found if isinstance(each, ir.Var) and each in definitions]
    return nodes
