"""What an update may do if it is to run on only the rows of a sparse gradient, which are slices along axis 0."""

from optdsl.ir.expressions import Const, Expr, Indexed, Load, Loop, Matrix, Reduce, Var, walk
from optdsl.ir.levels import Level
from optdsl.ir.program import Program, State, Variant, work_of

# 1 for an element that a sparse gradient holds, 0 for any other, and 1 throughout for a dense gradient.
NAMED = Indexed("named")

# The least rank at which each value of a level belongs to one row.
_LEAST_RANKS = {Level.ELEMENT: 0, Level.NEURON: 1, Level.ROW: 2, Level.COLUMN: 3, Level.MATRIX: 3}


def least_rank(work: Expr | State) -> int | None:
    """The least rank from which a node or a state keeps the rows apart, or None if it joins them at every rank."""
    if isinstance(work, State):
        return 0 if work.level.is_scalar else _LEAST_RANKS.get(work.level)
    if isinstance(work, Reduce):
        return _LEAST_RANKS.get(work.level)
    return None if isinstance(work, Matrix | Loop) or work.level is Level.SHAPED else 0


def takes_whole_rows(variant: Variant) -> bool:
    """Whether it works along rows, and so can't update single elements of one."""
    nodes = (node for each in work_of(variant) for node in walk(each.value))
    return any(map(least_rank, (*variant.states, *nodes)))


def starts_from_param(variant: Variant, state: State) -> bool:
    """Whether a state's first value is the parameter as it is stored."""
    values = {each.var: each.value for each in variant.body}
    source: Expr = state.first
    while isinstance(source, Var):
        source = values[source]
    return source == Load("param", Level.ELEMENT)


def starts_without_update(variant: Variant, state: State) -> bool:
    """Whether the rows that the first step leaves alone can be given a state's first value."""
    is_uniform = isinstance(state.first, Const) or state.first.level is Level.GROUP
    return state.level.is_scalar or is_uniform or starts_from_param(variant, state)


def has_lazy_rule(program: Program) -> bool:
    """Whether it is lazy, or wraps a rule that is."""
    nodes = (node for variant in program.variants for each in variant.body for node in walk(each.value))
    return program.is_lazy or NAMED in nodes
