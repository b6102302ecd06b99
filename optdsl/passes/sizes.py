"""Takes sizes from the host where a kernel's table doesn't have them: under views, and in a matrix stage."""

from dataclasses import replace

from optdsl.ir import Broadcast, Expr, Given, Level, Variant, rewrite, walk


def take_sizes_from_host(variant: Variant, has_views: bool) -> Variant:
    if not (has_views or any(node.level is Level.SHAPED for each in variant.body for node in walk(each.value))):
        return variant
    return replace(variant, body=tuple(replace(each, value=rewrite(each.value, _static)) for each in variant.body))


def _static(node: Expr) -> Expr:
    if isinstance(node, Given) and node.is_size and not node.is_static:
        return Broadcast(replace(node, is_static=True), Level.TENSOR)
    return node
