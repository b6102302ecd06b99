"""Takes from the host the sizes that a back end's tensors don't show, as under views or in a matrix stage."""

from dataclasses import replace

from optdsl.ir import Broadcast, Const, Expr, Given, Level, Variant, levels_in, op, rewrite, walk
from optdsl.passes.regions import levels_apart

_PER_NEURON = op("div", Given("numel"), Given("neurons"))


def take_sizes_from_host(variant: Variant, has_views: bool, in_rows: bool) -> Variant:
    """`in_rows` tells that a back end may be given only the rows of a sparse gradient."""
    levels = levels_in(variant)
    counts_rows = in_rows and any(_counts_rows(each.value) for each in variant.body)
    is_hidden = has_views or counts_rows or not levels.isdisjoint(levels_apart(variant, has_views))
    if not (is_hidden or Level.NEURON in levels):
        return variant
    in_table = () if is_hidden else ("numel", "neurons")

    def static(node: Expr) -> Expr:
        if in_table and node == Given("shape", 0):  # So that parameters of all shapes can share a kernel's launch.
            return Given("neurons")
        if isinstance(node, Given) and node.is_size and not node.is_static and node.name not in in_table:
            return Broadcast(replace(node, is_static=True), Level.TENSOR)
        return node

    return replace(variant, body=tuple(replace(each, value=rewrite(each.value, static)) for each in variant.body))


def _counts_rows(value: Expr) -> bool:
    """Whether a value depends on the number of rows. The size of one neuron is the same for any number of them."""
    rest = rewrite(value, lambda node: Const(1.0) if node == _PER_NEURON else node)
    return any(isinstance(node, Given) and node.name in ("numel", "shape", "neurons") for node in walk(rest))
