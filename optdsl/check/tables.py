"""Elaborates the naming of a table, and `table[index]`, which gives the numbers in one of its rows."""

from optdsl.check.expressions import ExpressionElaborator
from optdsl.check.values import Symbol, Table, written_out
from optdsl.diagnostics import error
from optdsl.ir import Const, Expr, Rows, op
from optdsl.syntax import tree


def name_table(elaborator: ExpressionElaborator, target: tree.Name, rows: tree.Tuple) -> None:
    """A table's name has no other value, so that no `if` or loop has to choose between the two."""
    table, name, scope = written_out(rows, target.text), target.text, elaborator.frame.scope
    if isinstance(scope.get(name), Expr | Symbol) or elaborator.is_declared(name, elaborator.declared):
        raise error(target.span, f"'{name}' already has a value", "give the table a name of its own")
    scope[name] = table
    elaborator.record("assignment", name, table, target.span)


def row_of(elaborator: ExpressionElaborator, node: tree.Subscript, wanted: int) -> list[Expr]:
    """`wanted` is how many numbers the line takes. To a line that takes one, a flat tuple is a column."""
    table = None if isinstance(node.owner, tree.Attribute) else elaborator.value(node.owner)
    if not isinstance(table, Table):
        raise error(node.span, "this is not a table, so it has no rows", "only a table gives its numbers by index")
    rows, width = table.rows, table.width
    if table.is_flat and wanted == 1 and isinstance(rows, Rows):
        rows, width = Rows(tuple(zip(*rows.values, strict=True)), rows.name), 1
    if width != wanted:
        message = f"a row of this table has {width} number{'s' * (width > 1)}, and {wanted} would fit here"
        raise error(node.span, message, "assign each to a name of its own: 'a, b = table[i]'" * (wanted < width))
    if (index := elaborator.counted(elaborator.real(node.index))) is None:
        advice = "make it of loops' counters, whole numbers, int options and sizes"
        raise error(node.index.span, "a table's index is a whole number that is known before the step", advice)
    if isinstance(index, Const) and index.value < 0:
        raise error(node.index.span, "a table's index can't be negative", "any index past the end gives the last row")
    return [op("entry", rows, index, Const(float(column))) for column in range(width)]
