"""Takes sizes from the host where a kernel's table doesn't have them: under views, in a matrix stage, and by neuron."""

from dataclasses import replace

from optdsl.ir import Broadcast, Expr, Given, Level, Variant, rewrite
from optdsl.passes.neurons import levels_in
from optdsl.passes.regions import levels_apart


def take_sizes_from_host(variant: Variant, has_views: bool) -> Variant:
    levels = levels_in(variant)
    is_staged = has_views or not levels.isdisjoint(levels_apart(variant, has_views))
    if not (is_staged or Level.NEURON in levels):
        return variant
    in_table = () if is_staged else ("numel", "neurons")

    def static(node: Expr) -> Expr:
        if isinstance(node, Given) and node.is_size and not node.is_static and node.name not in in_table:
            return Broadcast(replace(node, is_static=True), Level.TENSOR)
        return node

    return replace(variant, body=tuple(replace(each, value=rewrite(each.value, static)) for each in variant.body))
