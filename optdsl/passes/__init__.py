"""Small passes from IR to IR. Each rewrites one variant, and none changes what the spec means."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from optdsl.ir import Program, Variant
from optdsl.ir.verify import verify
from optdsl.passes.first_values import take_first_values
from optdsl.passes.gradient import prepare_gradient
from optdsl.passes.hoist import hoist
from optdsl.passes.indexed import load_indexed
from optdsl.passes.prune import prune
from optdsl.passes.simplify import simplify
from optdsl.passes.sizes import take_sizes_from_host
from optdsl.passes.symmetry import mark_symmetric_products
from optdsl.passes.units import skip_unit_factors


def lower(program: Program) -> Program:
    """Runs every pass on a member of a family. The result is what the schedule and the back ends read."""
    gradient = partial(prepare_gradient, can_maximize="maximize" not in program.own_keys)
    first_values = partial(take_first_values, advances=program.advances)
    sizes = partial(take_sizes_from_host, has_views=bool(program.views), in_rows=program.accepts_sparse)
    passes: list[Callable[[Variant], Variant]] = [gradient, first_values, load_indexed, simplify]
    passes += [skip_unit_factors, sizes, hoist, prune, mark_symmetric_products]
    for run in passes:
        program = replace(program, variants=tuple(map(run, program.variants)))
        verify(program)
    return program
