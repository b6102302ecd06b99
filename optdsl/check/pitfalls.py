"""Warns of expressions that are well formed, but don't mean what they seem to say."""

from optdsl.check.values import COMPARISONS
from optdsl.diagnostics import Log, limits
from optdsl.diagnostics.source import Span
from optdsl.syntax import tree


def warn_of_pitfalls(file: tree.Block, log: Log) -> None:
    defined = {each.name.text for each in file if isinstance(each, tree.Function)}
    defined |= {alias.text for each in file if isinstance(each, tree.Import) for alias in each.aliases}
    for node in tree.walk(file):
        if isinstance(node, tree.Binary) and (found := _in_operator(node)):
            log.warn(node.span, *found)
        elif isinstance(node, tree.Call) and isinstance(node.callee, tree.Name) and node.callee.text not in defined:
            if found := _in_call(node.callee.text, [value for keyword, value in node.arguments if not keyword]):
                log.warn(node.span, *found)
        elif isinstance(node, tree.Update | tree.Method | tree.Function):
            _unreached_ranks(node.body, set(range(limits.RANK + 2)), log)


def _in_operator(node: tree.Binary) -> tuple[str, str] | None:
    before = node.left  # The operation that is written just before the operator.
    while isinstance(before, tree.Binary) and isinstance(before.right, tree.Binary):
        before = before.right
    match before, node.operator, node.right:
        case tree.Binary(operator="**", right=tree.Literal(value=1 | -1 as one)), "/", tree.Literal(value=int(n)):
            if _is_closed(before.span):
                return None
            return f"this is a power of {one}, which is then divided", f"put the exponent in brackets: ** ({one} / {n})"
        case tree.Binary(operator="/", right=tree.Literal(value=1)), "+" | "-" as sign, _:
            return "this divides by 1 alone", f"put the divisor in brackets: / (1 {sign} x)"
        case tree.Literal(value=int(a)), "//", tree.Literal(value=int(b)) if 0 < a < b:
            return "this is 0, since '//' rounds down", f"write {a} / {b}"
        case tree.Comparison(operators=("==",)), "or", tree.Literal(value=str() | int() as value) if value is not True:
            return ("this is always true", "to compare with several values, write 'x in (a, b)'") if value else None
    return None


def _is_closed(span: Span) -> bool:
    """Whether a bracket closes right after it, so that the author has said what belongs together."""
    return span.source.text.split("\n")[span.end_line - 1][span.end_column - 1 :].lstrip().startswith(")")


def _in_call(name: str, arguments: list[tree.Expression]) -> tuple[str, str] | None:
    match name, *arguments:
        case "clamp", _, tree.Literal(value=int(low) | float(low)), tree.Literal(value=int(high) | float(high)):
            if low > high:
                return f"this is always {high:g}", "give the lower bound first: clamp(x, min, max)"
        case "max" | "min", tree.Call(callee=tree.Name(text="abs")), tree.Literal(value=-1 | -2 as axis):
            return f"this compares each element with {axis}", f"to reduce, write a{name}(x, axis={axis})"
        case ("zeros" | "randn", _) | ("full", _, _) if _is_size(arguments[0]):
            advice = "give it a value of that shape: param, mean(param, axis=-1) for rows, or axis=-2 for columns"
            return f"this is one number, since '{name}' copies the shape of its argument", advice
    return None


def _is_size(node: tree.Expression) -> bool:
    match node:
        case tree.Subscript(owner=tree.Attribute(name=tree.Name(text="shape" | "own_shape"))):
            return True
        case tree.Literal(value=int(count)):
            return count > 1
    return isinstance(node, tree.Attribute) and node.name.text == "numel"


def _unreached_ranks(block: tree.Block, ranks: set[int], log: Log) -> None:
    """`ranks` are those that the enclosing conditions leave."""
    for statement in (each for each in block if isinstance(each, tree.If)):
        then = otherwise = ranks
        match statement.test:
            case tree.Comparison(
                operands=(
                    tree.Attribute(owner=tree.Name(text="param"), name=tree.Name(text="ndim")),
                    tree.Literal(value=int(bound)),
                ),
                operators=(word,),
            ) if word in COMPARISONS and bound <= limits.RANK:
                then = {rank for rank in ranks if COMPARISONS[word][1](rank, bound)}
                otherwise = ranks - then
                if ranks and not then:
                    advice = "the conditions above leave no such rank: test the narrower one first"
                    log.warn(statement.test.span, "this is never true", advice)
        _unreached_ranks(statement.then, then, log)
        _unreached_ranks(statement.otherwise, otherwise, log)
