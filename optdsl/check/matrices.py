"""Elaborates the built-in functions of whole matrices."""

from collections.abc import Mapping

from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.sizes import ONE
from optdsl.diagnostics import error
from optdsl.ir import DECOMPOSITIONS, PRECISIONS, Const, Expr, Level, Matrix, op
from optdsl.syntax import tree

NAMES = (*DECOMPOSITIONS, *PRECISIONS, "eye", "first_columns", "solve_triangular", "sort", "triu")


def call_on_matrices(
    elaborator: ExpressionElaborator, call: tree.Call, builtin: str, arguments: Mapping[str, tree.Expression]
) -> list[Expr]:
    if builtin in PRECISIONS and not elaborator.frame.in_routine:
        advice = "use it in a function that has '@', '.T' or a loop; for stored values there is state_dtype"
        raise error(call.span, "only a matrix routine can lower its precision", advice)
    if builtin == "eye":
        elaborator.need_matrices("'eye'", call.span)
        return [Matrix(builtin, (elaborator.size(arguments["size"]),))]
    x = elaborator.matrix(arguments["x"], f"'{builtin}'")
    match builtin:
        case "first_columns":
            return [Matrix(builtin, (x, elaborator.size(arguments["count"])))]
        case "sort":
            axis = elaborator.axis(arguments["axis"]) if "axis" in arguments else -1
            return [Matrix("take", (x, Matrix("order", (elaborator.matrix(arguments["by"], "'sort'"),))), axis)]
        case "triu":
            return [Matrix("upper", (x,))]
        case "solve_triangular":
            name = "solve_upper" if _is_upper(elaborator, arguments.get("upper")) else "solve_lower"
            return [Matrix(name, (x, elaborator.matrix(arguments["b"], f"'{builtin}'")))]
    return _factors(elaborator, call, builtin, x) if builtin in DECOMPOSITIONS else [Matrix(builtin, (x,))]


def _is_upper(elaborator: ExpressionElaborator, node: tree.Expression | None) -> bool:
    known = Const(True) if node is None else elaborator.builder.known(elaborator.expr(node))
    if node and known not in (Const(True), Const(False)):
        raise error(node.span, "'upper' must be True or False", "to choose between the triangles, write an 'if'")
    return known == Const(True)


def _factors(elaborator: ExpressionElaborator, call: tree.Call, name: str, x: Expr) -> list[Expr]:
    builder, shapes = elaborator.builder, elaborator.shapes
    x = builder.bind(f"{name}_input", x, call.span)
    results = builder.assign(name, Matrix(name, (x,)), call.span)
    rows, columns = shapes.of(results, call.span)
    least = elaborator.context.sizes.simplest(op("min", rows, columns))
    factors = {
        "eigh": {"values": (ONE, rows), "vectors": (rows, rows)},
        "qr": {"q": (rows, least)},
        "svd": {"u": (rows, least), "values": (ONE, least), "v": (columns, least)},
    }[name]
    found: list[Expr] = []
    for number, (factor, sides) in enumerate(factors.items()):
        found.append(var := builder.assign(factor, Matrix("item", (results,), number, Level.SHAPED), call.span))
        shapes.known[var] = sides
    if name == "qr":
        found.append(Matrix("upper", (Matrix("product", (Matrix("transpose", (found[0],)), x)),)))
    return found
