"""Takes from the host the sizes that a back end's tensors don't show, as under views or in a matrix stage."""

from dataclasses import replace

from optdsl.ir import Broadcast, Expr, Given, Level, Variant, levels_in, rewrite, walk
from optdsl.passes.regions import levels_apart


def take_sizes_from_host(variant: Variant, has_views: bool, in_rows: bool) -> Variant:
    """`in_rows` tells that a back end may be given only the rows of a sparse gradient."""
    levels, nodes = levels_in(variant), (node for each in variant.body for node in walk(each.value))
    counts_rows = in_rows and any(isinstance(x, Given) and x.name in ("numel", "shape", "neurons") for x in nodes)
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
