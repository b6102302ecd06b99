"""The rows and columns of each value. They must fit in every case that the conditions in force leave."""

from collections.abc import Callable
from functools import reduce

from optdsl.check.builder import Builder
from optdsl.check.sizes import COLUMNS, EVERY_CASE, ONE, ROWS, Cases, Sizes
from optdsl.diagnostics import SpecError, error
from optdsl.diagnostics.source import Span
from optdsl.ir import REDUCTIONS, Const, Expr, Level, Matrix, Op, OptionValue, Select, Sides, Type, Var, op, walk

_NATURAL: dict[Level, Sides] = {
    Level.ELEMENT: (ROWS, COLUMNS),
    Level.ROW: (ROWS, ONE),
    Level.COLUMN: (ONE, COLUMNS),
    Level.MATRIX: (ONE, ONE),
}
_TRANSPOSE = "is a '.T' missing?"


def sides_at(level: Level) -> Sides:
    return _NATURAL.get(level, (ONE, ONE))


class Shapes:
    """`known` has the sides of the shaped variables. `gaps` has the cases in which a variable has no value."""

    def __init__(self, sizes: Sizes, builder: Builder, static: Callable[[Expr], Expr | None]) -> None:
        self._sizes, self._builder, self._static = sizes, builder, static
        self.known: dict[Var, Sides] = {}
        self.gaps: dict[Expr, Cases] = {}
        self.counts_from_batch = False  # Whether a size's axis was counted from the front, at a rank above 2.

    @property
    def in_force(self) -> Cases:
        return reduce(int.__and__, (self.where(each.var, each.holds) for each in self._builder.side.guard), EVERY_CASE)

    def where(self, test: Expr, holds: bool) -> Cases:
        """Those in which it may have that value."""
        static = self._static(test)
        return EVERY_CASE if static is None else self._sizes.where(static if holds else op("not", static))

    def of(self, expr: Expr, span: Span, cases: Cases | None = None) -> Sides:
        """A scalar counts as a matrix of one element. It is an error if operands don't fit."""
        if expr.level is not Level.SHAPED:
            return sides_at(expr.level)
        if expr in self.known:
            return self.known[expr]  # type: ignore[index]
        cases = self.in_force if cases is None else cases
        match expr:
            case Var():
                self.known[expr] = self.of(self._builder.statements[expr].value, span, cases)
                return self.known[expr]
            case Select(test, then, otherwise) if (static := self._static(test)) is not None:
                if not (then.level.is_scalar or otherwise.level.is_scalar):
                    sides = ((then, True), (otherwise, False))
                    a, b = (self.of(side, span, cases & self.where(static, holds)) for side, holds in sides)
                    return self._simplest(Select(static, a[0], b[0]), Select(static, a[1], b[1]))
                side, holds = (otherwise, False) if then.level.is_scalar else (then, True)
                return self.of(side, span, cases & self.where(static, holds))
            case Select(test, then, otherwise):
                return self._broadcast(
                    "choose between", [self.of(x, span, cases) for x in (test, then, otherwise)], span, cases
                )
            case Op(_, operands):
                return self._broadcast("combine", [self.of(each, span, cases) for each in operands], span, cases)
        assert isinstance(expr, Matrix)
        return self._of_operation(expr, span, cases)

    def _of_operation(self, node: Matrix, span: Span, cases: Cases) -> Sides:
        operands = node.operands
        rows, columns = first = self.of(operands[0], span, cases)
        match node.name:
            case "expand" | "eye" | "randn":
                return operands[0 if node.name == "eye" else -2], operands[-1]
            case "transpose":
                return columns, rows
            case "first_columns":
                return self._simplest(rows, op("min", columns, operands[1]))
            case "product" | "add_product":
                *terms, left, right = (self.of(each, span, cases) for each in operands)
                self._require(self._sizes.equal(left[1], right[0]), "multiply", left, right, span, cases)
                return self._broadcast("combine", [*terms, (left[0], right[1])], span, cases)
            case "take":
                order = self.of(operands[1], span, cases)
                fits = self._sizes.equal(order[0], ONE) & self._sizes.equal(order[1], first[node.number or 0])
                if wrong := cases & ~fits:
                    shapes = self._spelled(first, wrong), self._spelled(order, wrong)
                    what = "column" if node.number == -1 else "row"
                    message = f"'by' must be one row, with a value for each {what} of {shapes[0]}, but is {shapes[1]}"
                    raise self._misfit(message, span, wrong, (*first, *order), _TRANSPOSE * (order[1] == ONE))
            case "eigh":
                self._require_square("eigh", first, span, cases)
            case "solve_upper" | "solve_lower":
                self._require_square("solve_triangular", first, span, cases)
                known = self.of(operands[1], span, cases)
                self._require(self._sizes.equal(rows, known[0]), "solve with", first, known, span, cases)
                return known
            case name if name in REDUCTIONS:
                return rows if node.number == -1 else ONE, columns if node.number == -2 else ONE
        return first

    def fills(self, select: Select, span: Span) -> bool:
        """Whether each side, where it is taken, has the shape of the result."""
        cases, whole = self.in_force, self.of(select, span)
        sides = (
            (side, cases & self.where(select.test, side is select.then)) for side in (select.then, select.otherwise)
        )
        return all(not x.level.is_scalar and self.are_equal(self.of(x, span, some), whole, some) for x, some in sides)

    def level_of(self, sides: Sides) -> Level:
        """The level whose shape it is in every case."""
        return next(
            (level for level, each in _NATURAL.items() if self.are_equal(each, sides, EVERY_CASE)), Level.SHAPED
        )

    def are_equal(self, first: Sides, second: Sides, cases: Cases | None = None) -> bool:
        equal = self._sizes.equal(first[0], second[0]) & self._sizes.equal(first[1], second[1])
        return not (self.in_force if cases is None else cases) & ~equal

    def is_square(self, value: Expr, span: Span) -> bool:
        sides = self.of(value, span)
        return sides[0] != ONE and self.are_equal(sides, sides[::-1], EVERY_CASE)

    def overflows(self, sides: Sides, target: Sides) -> Cases:
        """The cases in force in which it doesn't broadcast to `target`."""
        return self.in_force & ~self._fitting(sides, target)

    def _fitting(self, sides: Sides, target: Sides) -> Cases:
        fits = (self._sizes.equal(a, b) | self._sizes.equal(a, ONE) for a, b in zip(sides, target, strict=True))
        return reduce(int.__and__, fits)

    def fitted(self, value: Expr, target: Sides, what: str, span: Span) -> Expr:
        """A shaped value with the sides of `what`."""
        sides = self.of(value, span)
        if wrong := self.overflows(sides, target):
            shapes = self._spelled(sides, wrong), self._spelled(target, wrong)
            message = "this has the shape {}, but {what} has {}".format(*shapes, what=what)
            remedy = _TRANSPOSE * (not wrong & ~self._fitting(sides[::-1], target))
            raise self._misfit(message, span, wrong, (*sides, *target), remedy)
        is_whole = value.level is Level.SHAPED and self.are_equal(sides, target, EVERY_CASE)
        return value if is_whole else Matrix("expand", (value, *target), type=value.type)

    def _simplest(self, rows: Expr, columns: Expr) -> Sides:
        return self._sizes.simplest(rows), self._sizes.simplest(columns)

    def _broadcast(self, verb: str, operands: list[Sides], span: Span, cases: Cases) -> Sides:
        equal, result = self._sizes.equal, operands[0]

        def larger(a: Expr, b: Expr, other: Sides) -> Expr:
            self._require(equal(a, b) | equal(a, ONE) | equal(b, ONE), verb, result, other, span, cases)
            ordered = (b, a) if a == ONE else (a, b)
            covering = (x for x, y in (ordered, ordered[::-1]) if not cases & ~(equal(x, y) | equal(y, ONE)))
            return next(covering, op("max", a, b))

        for other in operands[1:]:
            result = larger(result[0], other[0], other), larger(result[1], other[1], other)
        return result

    def _require(self, fitting: Cases, verb: str, a: Sides, b: Sides, span: Span, cases: Cases) -> None:
        if wrong := cases & ~fitting:
            message = f"this can't {verb} the shapes {self._spelled(a, wrong)} and {self._spelled(b, wrong)}"
            raise self._misfit(message, span, wrong, (*a, *b), self._remedy(verb, a, b, wrong))

    def _remedy(self, verb: str, a: Sides, b: Sides, cases: Cases) -> str:
        """Another way to write the operation, if there is one in which the shapes fit in all these cases."""

        def same(*pairs: tuple[Expr, Expr]) -> bool:
            return not any(cases & ~self._sizes.equal(*pair) for pair in pairs)

        if verb == "multiply":
            if same((b[0], ONE), (a[1], b[1])) or same((a[0], ONE), (a[1], b[1]), (b[0], b[1])):
                return "a row is no diagonal matrix: to scale the columns of x by it, write x * row"
            return _TRANSPOSE * (same((a[0], b[0])) or same((a[1], b[1])) or same((a[0], b[1])))
        if not (cases & ~self._fitting(a[::-1], b) and cases & ~self._fitting(b[::-1], a)):
            return _TRANSPOSE
        is_product = verb == "combine" and (same((a[1], b[0])) or same((b[1], a[0])))
        return "arithmetic is elementwise, and a matrix product is '@'" * is_product

    def _require_square(self, name: str, sides: Sides, span: Span, cases: Cases) -> None:
        if wrong := cases & ~self._sizes.equal(*sides):
            message = f"'{name}' needs a square matrix, and this is {self._spelled(sides, wrong)}"
            raise self._misfit(message, span, wrong, sides)

    def _misfit(self, message: str, span: Span, wrong: Cases, sizes: tuple[Expr, ...], remedy: str = "") -> SpecError:
        rows, columns = (self._sizes.values(each)[_first(wrong)] for each in (ROWS, COLUMNS))
        kind = "tall" if rows > columns else "wide" if rows < columns else "square"
        if count := self._too_large(sizes, wrong):
            limited = f"min({count}, param.shape[-2], param.shape[-1])"
            remedy = f"{count} may exceed one of them: wherever it is a size, write {limited}"
        elif self.counts_from_batch:
            remedy = "above rank 2 those are param.shape[-2] and param.shape[-1], and not axes 0 and 1"
        advice = f"the parameter is a {kind} matrix of R rows and C columns"
        return error(span, message, f"{advice}; {remedy}" if remedy else advice)

    def _too_large(self, sizes: tuple[Expr, ...], wrong: Cases) -> str | None:
        """An option or a number among these sizes, if they would fit as long as it is within the parameter's sides."""
        for node in (node for size in sizes for node in walk(size)):
            is_number = isinstance(node, Const) and node.value > 1
            is_count = is_number or (isinstance(node, OptionValue) and node.type is Type.REAL)
            if is_count and not wrong & self._sizes.where(op("le", node, op("min", ROWS, COLUMNS))):
                return node.name if isinstance(node, OptionValue) else f"{self._sizes.values(node)[0]:g}"
        return None

    def _spelled(self, sides: Sides, wrong: Cases) -> str:
        """As it is in the first of those cases."""

        def value(size: Expr) -> float:
            return float(self._sizes.values(size)[_first(wrong)])

        def spelled(size: Expr) -> str:
            options = {each: each.name for each in walk(size) if isinstance(each, OptionValue)}
            names: dict[Expr, str] = {ROWS: "R", COLUMNS: "C", **options}  # type: ignore[dict-item]
            known = (name for each, name in names.items() if value(each) == value(size))
            return (
                f"{size.value:g}"
                if isinstance(size, Const)
                else next(known, "1" if value(size) == 1 else "another size")
            )

        return f"({', '.join(map(spelled, sides))})"


def _first(cases: Cases) -> int:
    return (cases & -cases).bit_length() - 1
