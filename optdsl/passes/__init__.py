"""Small passes from IR to IR. Each rewrites one variant, and none changes what the spec means."""

from collections.abc import Callable
from dataclasses import replace

from optdsl.ir import Program, Variant
from optdsl.ir.verify import verify
from optdsl.passes.first_values import take_first_values
from optdsl.passes.gradient import prepare_gradient
from optdsl.passes.hoist import hoist
from optdsl.passes.prune import prune
from optdsl.passes.simplify import simplify

PASSES: tuple[Callable[[Variant], Variant], ...] = (
    prepare_gradient,
    take_first_values,
    simplify,
    hoist,
    prune,
)


def lower(program: Program) -> Program:
    """Runs every pass. The result is what the schedule and the back ends read."""
    for run in PASSES:
        program = replace(program, variants=tuple(map(run, program.variants)))
        verify(program)
    return program
