"""Elaborates `per=neuron`. A neuron is a slice along the parameter's own first axis, whatever the views are."""

from collections.abc import Iterable

from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.names import Resolution
from optdsl.diagnostics import Log, error
from optdsl.diagnostics.source import Span
from optdsl.ir import OF_MATRICES, PER_NEURON, Expr, Level, Reduce, Variant, children, walk, with_loops
from optdsl.syntax import tree

_OF_THE_VIEW = (*OF_MATRICES, Level.SHAPED)
_CUT_APART = "in a rule with views, neurons need not line up with rows, columns or matrices"


def is_neuron(per: tree.Expression | None) -> bool:
    return isinstance(per, tree.Name) and per.text == "neuron"


def are_reduced(block: tree.Block, resolution: Resolution) -> bool:
    """Whether a block, or a function that it calls, has a reduction with `per=neuron`."""
    pending, known = [block], set[tree.Function]()
    while pending:
        calls = (resolution.calls.get(each) for each in tree.walk(pending.pop()) if isinstance(each, tree.Call))
        for callee in filter(None, calls):
            if isinstance(callee.function, str):
                if is_neuron(callee.arguments.get("per")):
                    return True
            elif callee.function not in known:
                known.add(callee.function)
                pending.append(callee.function.body)
    return False


def operand_and_axes(
    elaborator: ExpressionElaborator, name: str, arguments: dict[str, tree.Expression]
) -> tuple[Expr, tuple[int, ...]]:
    """What a reduction with `per=neuron` reduces, and along which axes. A vector has none but the first."""
    if "axis" in arguments:
        advice = f"leave 'axis' out, or reduce along it first: {name}({name}(x, axis=-1), per=neuron)"
        raise error(arguments["axis"].span, "'per=neuron' already says which axes are reduced", advice)
    span = arguments["x"].span
    value = elaborator.narrowed(elaborator.real(arguments["x"]), span)
    if value.level is Level.SHAPED:
        message = "this matrix has other sizes than the parameter, and so has no neurons"
        raise error(span, message, "for one value per row of it, write axis=-1")
    if value.level.is_scalar or elaborator.context.has_views:
        return value, (PER_NEURON,)
    # A matrix's neurons are its rows, which kernels can reduce beside its columns.
    elaborator.depends_on_rank, elaborator.context.top_rank = True, max(elaborator.context.top_rank, 3)
    return value, () if (rank := elaborator.rank or 0) < 2 else (-1,) if rank == 2 else (PER_NEURON,)


def check_axes(elaborator: ExpressionElaborator, value: Expr, axes: tuple[int | None, ...], span: Span) -> None:
    if value.level is Level.NEURON and axes != (None,) and elaborator.context.has_views:
        message = "this has one value per neuron, and 'axis' is an axis of the view"
        raise error(span, message, "leave 'axis' out, to reduce over all neurons")


def refuse_beside_rows(variants: Iterable[Variant], log: Log) -> None:
    """Reports each value of a rule with views that would need its neurons to line up with the view."""
    found: dict[Span, None] = {}
    for variant in variants:
        statements = list(with_loops(variant.body))
        spans: dict[Expr, Span | None] = {each.var: each.span for each in statements}
        spans_of_firsts = (
            spans[each.first]
            for each in variant.states
            if each.level in _OF_THE_VIEW and each.first.level is Level.NEURON
        )
        found |= dict.fromkeys(filter(None, spans_of_firsts))
        for statement in statements:
            for node in filter(_lines_them_up, walk(statement.value)):
                found |= dict.fromkeys(filter(None, [statement.span or spans.get(children(node)[0])]))
    for span in found:
        log.error(span, _CUT_APART, "let them meet only in a full-size value, as in 'grad * of_neuron * of_row'")


def _lines_them_up(node: Expr) -> bool:
    if isinstance(node, Reduce):
        return node.axis == PER_NEURON and node.operand.level in _OF_THE_VIEW
    return node.level in _OF_THE_VIEW and any(each.level is Level.NEURON for each in children(node))
