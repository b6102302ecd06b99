"""Decides which statements of a lowered variant run in its matrix stage, on whole matrices.

Those are the ones that no kernel can run, and all that lies between two of them. So there is one stage, and only values
of the parameter's own shape, or few others, cross its border.
"""

from collections.abc import Collection, Sequence

from optdsl.ir import (
    DECOMPOSITIONS,
    OF_MATRICES,
    Assign,
    Level,
    Load,
    Loop,
    Matrix,
    Reduce,
    Select,
    Var,
    Variant,
    has_two_kinds_of_rows,
    variables,
    walk,
)


def levels_apart(variant: Variant, hides_views: bool) -> set[Level]:
    """Those that no kernel sees. A view may cut a shard's rows anywhere, and a kernel has only one kind of rows."""
    if hides_views:
        return {Level.SHAPED, *OF_MATRICES}
    if has_two_kinds_of_rows(variant) or any(state.is_owned for state in variant.states):
        return {Level.SHAPED, Level.NEURON}
    return {Level.SHAPED}


def matrix_work(body: Sequence[Assign], apart: Collection[Level]) -> set[Var]:
    inside = {each.var for each in body if any(node.level in apart for node in walk(each.value))}
    while True:
        later, earlier, more = set(inside), set(inside), set()
        for statement in body:
            if not later.isdisjoint(reads := variables(statement.value)):
                later.add(statement.var)
            arrays = [var for var in reads if not var.level.is_scalar]
            # One value then leaves the stage in place of two, or a full-size one in place of a small one.
            chooses = isinstance(statement.value, Select | Var) and arrays and inside.issuperset(arrays)
            if chooses or any(var in inside and var.level is not Level.ELEMENT for var in arrays):
                more.add(statement.var)
        for statement in reversed(body):
            if statement.var in earlier:
                earlier.update(variables(statement.value))
        if (more := more | (later & earlier)) <= inside:
            return inside
        inside |= more


def counted(body: Sequence[Assign], trackers: Collection[str]) -> set[Var]:
    """The scalars that follow from options, sizes, `step` and `is_new`. The stage computes these for itself."""
    found: set[Var] = set()
    for statement in (each for each in body if each.var.level.is_scalar):
        nodes = list(walk(statement.value))
        reads_data = any(
            isinstance(x, Reduce | Matrix) or (isinstance(x, Load) and x.slot not in trackers) for x in nodes
        )
        if not reads_data and found.issuperset(variables(statement.value)):
            found.add(statement.var)
    return found


def needs_host(statement: Assign, counts: Collection[Var]) -> bool:
    """Whether the host must wait for it, as for a decomposition, or must know the step in order to skip it."""
    loop = statement.value if isinstance(statement.value, Loop) else None
    names = {node.name for node in walk(statement.value) if isinstance(node, Matrix)}
    is_counted = any(test.var in counts and test.var.level is Level.TENSOR for test in statement.guard)
    if not names.isdisjoint(DECOMPOSITIONS) or (is_counted and (loop or names & {"product", "add_product"})):
        return True
    return loop is not None and any(needs_host(each, counts) for each in loop.body)
