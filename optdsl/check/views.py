"""Elaborates `view` statements, and finds the ranks that they can leave."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from optdsl.check.context import VIEW, Context
from optdsl.check.statements import Elaborator
from optdsl.common.views import Reshape, Transpose, View, When
from optdsl.diagnostics import error, limits
from optdsl.ir import Const, Formula
from optdsl.syntax import tree

_FORMS = "write 'view (param.shape[0], -1)' or 'view param.T'"


def declared_views(context: Context) -> tree.Block:
    """Those of the innermost rule, with the `if`s around them. They hold for its wrappers too."""
    return tuple(each for each in context.outline.layers[0].optimizer.body if tree.contains((each,), tree.View))


def views_of(context: Context) -> tuple[View[Formula], ...]:
    for layer in context.outline.layers:
        earlier = None
        for statement in tree.flatten(layer.optimizer.body):
            if isinstance(statement, tree.View) and layer.optimizer.inner:
                context.log.error(statement.span, "a wrapper can't have a view", "it sees what its inner rule sees")
            elif isinstance(statement, tree.View) and earlier:
                context.log.error(statement.span, "views come before every state", f"move it above line {earlier}")
            elif isinstance(statement, tree.State) and not statement.is_shared:
                earlier = earlier or statement.span.line
    return tuple(_views(context, declared_views(context)))


def _views(context: Context, block: tree.Block) -> Iterator[View[Formula]]:
    for statement in block:
        with context.log.catching():
            match statement:
                case tree.If(test=test, then=then, otherwise=otherwise):
                    formula = replace(_formula(context, test), spans=(statement.span, test.span))
                    yield When(formula, tuple(_views(context, then)), tuple(_views(context, otherwise)))
                case tree.View(value=tree.Attribute(owner=tree.Name(text="param"), name=tree.Name(text="T"))):
                    yield Transpose()
                case tree.View(value=tree.Tuple(items=sizes)):
                    yield Reshape(_sizes(context, sizes), statement.text)
                case tree.View():
                    raise error(statement.value.span, "a view is a tuple of sizes, or a transpose", _FORMS)
                case _:
                    raise error(
                        statement.span, "an 'if' that has a view has only views", "give this an 'if' of its own"
                    )


def _sizes(context: Context, nodes: Sequence[tree.Expression]) -> tuple[Formula | None, ...]:
    rest = [node for node in nodes if isinstance(node, tree.Literal) and node.value == -1]
    if len(rest) > 1:
        raise error(rest[1].span, "only one size of a view can be -1", "write the others out")
    if len(nodes) > limits.RANK:
        raise error(nodes[limits.RANK].span, f"a view has at most {limits.RANK} axes")
    return tuple(None if node in rest else Formula((), Elaborator(context, None, VIEW).size(node)) for node in nodes)


def _formula(context: Context, test: tree.Expression) -> Formula:
    elaborator = Elaborator(context, None, VIEW)
    if (static := elaborator.static(elaborator.test(test))) is None:
        raise error(test.span, "a view can't depend on this", VIEW.advice)
    return Formula((), static)


def ranks_after(context: Context, block: tree.Block, rank: int) -> set[int]:
    """Those that some options and sizes give a parameter of `rank`."""
    ranks = {rank}
    for statement in block:
        match statement:
            case tree.View(value=tree.Tuple(items=sizes)):
                ranks = {len(sizes) for _ in ranks}
            case tree.View():
                ranks = {each for each in ranks if each >= 2}
            case tree.If():
                sides = ((side, each) for each in ranks for side in _sides(context, statement, each))
                ranks = set().union(*(ranks_after(context, *each) for each in sides))
    return ranks


def _sides(context: Context, branch: tree.If, rank: int) -> list[tree.Block]:
    both = [branch.then, branch.otherwise]
    if (branch, rank) not in context.view_sides:
        with context.log.catching():
            test = Elaborator(context, rank, VIEW).test(branch.test)
            context.view_sides[branch, rank] = [both[not test.value]] if isinstance(test, Const) else both
    return context.view_sides.get((branch, rank), both)
