"""Where a rule changes course at some step or size, though its author wrote no branch for that.

Examples are `min(1, step / 200)`, `step // 100`, and each comparison in `step == 1 or step % 50 == 0`.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from optdsl import ir
from optdsl.diagnostics.source import Span
from optdsl.ir.conditions import Claim
from optdsl.ir.expressions import children
from optdsl.tools.branches import Route, counted_to, is_foreseeable, nodes_of
from optdsl.tools.gaps import COMPARISONS


class Turn(NamedTuple):
    """One side of such a place."""

    span: Span
    what: str
    claim: Claim


def turns_of(program: ir.Program) -> dict[Turn, list[Route]]:
    routes: dict[Turn, list[Route]] = defaultdict(list)
    for variant in (each for block in (program, *program.methods) for each in block.variants):
        written = {each.value for bindings in variant.branches.values() for each in bindings}
        for statement in ir.with_loops(variant.body):
            guard = tuple((each.var, each.holds) for each in statement.guard)
            for what, claims in _in(statement.value, guard):
                if (
                    statement.span
                    and claims[-1][0] not in written
                    and _can_be_aimed_at(program, Route(claims, variant))
                ):
                    turn = Turn(statement.span, what, claims[-1])
                    routes[turn] += [Route(claims, variant, rank) for rank in variant.branches]
    return dict(routes)


def _in(node: ir.Expr, outer: tuple[Claim, ...]) -> Iterator[tuple[str, tuple[Claim, ...]]]:
    """Each turn in an expression, and what must hold for it to be taken and to matter."""
    match node:
        case ir.Op("and" | "or" as word, (a, b)):
            for own, other in ((a, b), (b, a)):
                yield from _in(own, (*outer, (other, word == "and")))
            return
        case ir.Op("min" | "max", (a, b)):
            yield from (("limit", (*outer, (ir.op(name, a, b), True))) for name in ("lt", "gt"))
        case ir.Op("floor", (x,)):
            yield "rounding", (*outer, (ir.op("ge", x, ir.Const(1.0)), True))
        case ir.Op(name) if name in COMPARISONS:
            yield from (("comparison", (*outer, (node, holds))) for holds in (True, False))
        case ir.Matrix("first_columns", (_, count)):
            shorter_side = ir.op("min", ir.Given("shape", -2), ir.Given("shape", -1))
            yield "limit", (*outer, (ir.op("lt", count, shorter_side), True))
    for child in children(node):
        yield from _in(child, outer)


def _can_be_aimed_at(program: ir.Program, route: Route) -> bool:
    """Whether it rests on a counter, the step or a size."""
    if counted_to(program, route, {}):
        return True
    nodes = nodes_of(route.variant, [route.claims[-1][0]])
    return is_foreseeable(nodes) and any(isinstance(x, ir.Given) and (x.is_size or x.name == "step") for x in nodes)
