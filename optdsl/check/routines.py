"""Translates a function that multiplies matrices or loops into a routine, and gives each value its sort."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from optdsl.check import values
from optdsl.check.names import Resolution
from optdsl.check.routine_shapes import check_shapes
from optdsl.check.vocabulary import BUILTINS
from optdsl.diagnostics import AlreadyReported, Log, error, limits
from optdsl.diagnostics.source import Span
from optdsl.ir import OPERATORS, REDUCTIONS
from optdsl.ir.routines import Apply, Let, Local, Number, Repeat, Routine, Size, Sort, Step, Steps, Term, Total, When
from optdsl.syntax import tree

_OUTSIDE = "do this in the update, before or after the call"
_CONDITIONS = "a condition here is an argument, or a comparison of sizes such as x.shape[-2] > x.shape[-1]"


def routines_of(resolution: Resolution, log: Log) -> dict[tree.Function, Routine]:
    """Leaves out those that have errors."""
    routines: dict[tree.Function, Routine] = {}
    for function in resolution.routines:
        with log.catching():
            routine = _Translator(function, resolution).routine()
            check_shapes(routine, function.body[-1].span)
            while any(routine.name == other.name for other in routines.values()):
                routine = replace(routine, name=f"{routine.name}_")
            routines[function] = routine
    return routines


class _Translator:
    """A name has one sort throughout. That of an argument after the first comes from its first use."""

    def __init__(self, function: tree.Function, resolution: Resolution) -> None:
        self._function, self._resolution = function, resolution
        self._arguments = [name.text for name in function.parameters]
        self._sorts = dict.fromkeys(self._arguments[:1], Sort.MATRIX)

    def routine(self) -> Routine:
        function = self._function
        if not function.parameters:
            raise error(function.name.span, "a matrix routine needs an argument", "the first one is the matrix")
        *body, last = function.body
        steps = self._steps(tuple(body))
        if not isinstance(last, tree.Return):
            self._unrolled(last)
            raise AlreadyReported
        result = self._of(Sort.MATRIX, last.value)
        parameters = (Local(p.text, self._sorts.get(p.text, Sort.NUMBER), p.span) for p in function.parameters)
        return Routine(function.name.text, tuple(parameters), steps, result, last.comment)

    def _steps(self, block: tree.Block) -> Steps:
        return tuple(step for statement in block for step in self._unrolled(statement))

    def _unrolled(self, statement: tree.Statement) -> Steps:
        """A loop over a table is written out."""
        if not (isinstance(statement, tree.For) and isinstance(statement.over, tree.Tuple)):
            return (self._step(statement),)
        if _turns(statement) > limits.LOOP_COUNT:
            raise error(statement.over.span, f"this repeats more than {limits.LOOP_COUNT:,} times")
        steps: list[Step] = []
        for row in statement.over.items:
            cells = row.items if isinstance(row, tree.Tuple) else (row,)
            if len(cells) != len(statement.names):
                raise error(row.span, f"this row has {len(cells)} numbers, and the loop {len(statement.names)} names")
            for name, cell in zip(statement.names, cells, strict=True):
                if not isinstance(cell, tree.Literal):
                    raise error(cell.span, "a table holds numbers, written out")
                steps.append(self._step(tree.Assign(cell.span, "", name, cell)))
            steps += self._steps(statement.body)
        return tuple(steps)

    def _step(self, statement: tree.Statement) -> Step:
        match statement:
            case tree.Assign(name=name):
                if name.text in self._arguments[1:]:
                    raise error(name.span, "a matrix routine can't assign this argument", "use another name")
                value = self._term(statement.value)
                if (sort := self._sorts.setdefault(name.text, value.sort)) is not value.sort:
                    message = f"'{name.text}' is {sort.value}, and this is {value.sort.value}"
                    raise error(statement.value.span, message, "use another name")
                return Let(name.text, value, statement.comment)
            case tree.If():
                test = self._of(Sort.TRUTH, statement.test)
                sides = self._steps(statement.then), self._steps(statement.otherwise)
                return When(test, *sides, statement.span, statement.comment)
            case tree.For():
                loop = Repeat(self._count(statement), self._steps(statement.body), statement.span, statement.comment)
                if _turns(statement) > limits.LOOP_COUNT:
                    raise error(statement.over.span, f"these nested loops repeat more than {limits.LOOP_COUNT:,} times")
                return loop
            case tree.Unpack():
                raise error(statement.span, "a matrix routine can't call a function of the spec", _OUTSIDE)
            case tree.Return():
                advice = "assign the result to a name, and return that at the end"
                raise error(statement.span, "a matrix routine returns only on its last line", advice)
        raise AlreadyReported

    def _count(self, loop: tree.For) -> Number | Local:
        if [name.text for name in loop.names] != ["_"]:
            raise error(loop.names[0].span, "a loop has no counter", "write 'for _ in range(count):'")
        match loop.over:
            case tree.Call(callee=tree.Name(text="range"), arguments=((None, count),)):
                if isinstance(count, tree.Name) and count.text in self._arguments[1:]:
                    self._of(Sort.NUMBER, count)
                    return Local(count.text, Sort.NUMBER, count.span)
                if isinstance(count, tree.Literal) and type(count.value) is int:
                    return Number(checked_count(count.value, count.span))
                raise error(count.span, "a loop's count is a whole number or an argument", "pass an int option")
        raise error(
            loop.over.span, "a loop can only repeat, or run over a table of numbers", "write 'for _ in range(count):'"
        )

    def _of(self, sort: Sort, node: tree.Expression) -> Term:
        if isinstance(node, tree.Name) and node.text in self._arguments and sort is Sort.TRUTH:
            self._sorts.setdefault(node.text, sort)
        term = self._term(node)
        if term.sort is not sort:
            advice = {Sort.TRUTH: _CONDITIONS, Sort.MATRIX: "only the first argument is a matrix"}.get(sort, "")
            raise error(node.span, f"this is {term.sort.value}, where {sort.value} is needed", advice)
        return term

    def _real(self, node: tree.Expression) -> Term:
        term = self._term(node)
        if term.sort is Sort.TRUTH:
            raise error(node.span, "a matrix routine can't compute with a condition", "write 'a if condition else b'")
        return term

    def _term(self, node: tree.Expression) -> Term:
        if node in self._resolution.broken:
            raise AlreadyReported
        match node:
            case tree.Name() if node in self._resolution.constants:
                return Number(self._resolution.constants[node])
            case tree.Name(text=name):
                if name not in self._sorts and name not in self._arguments:
                    raise error(node.span, f"'{name}' has no value yet", "assign it on an earlier line")
                return Local(name, self._sorts.setdefault(name, Sort.NUMBER), node.span)
            case tree.Literal(value=int(value) | float(value)):
                return Number(float(value))
            case tree.Unary(operator="not"):
                return Apply("not", (self._of(Sort.TRUTH, node.operand),), Sort.TRUTH, node.span)
            case tree.Unary():
                operand = self._real(node.operand)
                return _elementwise("neg", node.span, operand) if node.operator == "-" else operand
            case tree.Binary():
                return self._binary(node)
            case tree.Comparison(operands=operands, operators=(operator,)) if operator in values.COMPARISONS:
                return Apply(values.COMPARISONS[operator][0], tuple(map(self._size, operands)), Sort.TRUTH, node.span)
            case tree.Comparison():
                raise error(node.span, "a matrix routine can't test this", _CONDITIONS)
            case tree.Conditional():
                test, then = self._of(Sort.TRUTH, node.test), self._term(node.then)
                return Apply("select", (test, then, self._of(then.sort, node.otherwise)), then.sort, node.span)
            case tree.Attribute():
                return Apply("transpose", (self._of(Sort.MATRIX, node.owner),), Sort.MATRIX, node.span)
            case tree.Subscript(owner=tree.Attribute(owner=owner)):
                return Size(self._of(Sort.MATRIX, owner), _axis(node.index))
            case tree.Call():
                return self._call(node)
        raise error(
            node.span, "a matrix routine computes only with numbers", "test it in the call, and pass the result"
        )

    def _size(self, node: tree.Expression) -> Term:
        term = self._term(node)
        if not isinstance(term, Size):
            raise error(node.span, "a matrix routine can compare only sizes", _CONDITIONS)
        return term

    def _binary(self, node: tree.Binary) -> Term:
        span = node.operator_span
        if node.operator in ("and", "or", "@"):
            name, sort = ("matmul", Sort.MATRIX) if node.operator == "@" else (node.operator, Sort.TRUTH)
            return Apply(name, (self._of(sort, node.left), self._of(sort, node.right)), sort, span)
        if node.operator not in values.ARITHMETIC:
            raise error(span, f"a matrix routine has no '{node.operator}'", "write it with floor(a / b)")
        left, right = self._real(node.left), self._real(node.right)
        return _fused(node.operator, left, right, span) or _elementwise(
            values.ARITHMETIC[node.operator], span, left, right
        )

    def _call(self, node: tree.Call) -> Term:
        callee = self._resolution.calls[node]
        name, arguments, span = callee.function, callee.arguments, node.span
        match name:
            case tree.Function():
                raise error(span, "a matrix routine can call only built-in functions", _OUTSIDE)
            case "bfloat16":
                return Apply(name, (self._of(Sort.MATRIX, arguments["x"]),), Sort.MATRIX, span)
            case "min" | "max":
                return reduce(lambda a, b: _elementwise(name, span, a, b), map(self._real, arguments.values()))
            case "clamp" if len(arguments) > 1:
                return self._clamp(arguments, span)
            case _ if name in REDUCTIONS and "per" not in arguments:
                axis = _axis(arguments["axis"]) if "axis" in arguments else None
                return Total(name, self._of(Sort.MATRIX, arguments["x"]), axis)
            case _ if name in OPERATORS:
                return _elementwise(name, span, *(self._real(arguments[each]) for each in BUILTINS[name].required))
        raise error(span, f"a matrix routine can't use '{name}' like this", _OUTSIDE)

    def _clamp(self, arguments: Mapping[str, tree.Expression], span: Span) -> Term:
        result = self._real(arguments["x"])
        for bound, operator in (("min", "max"), ("max", "min")):
            if bound in arguments:
                result = _elementwise(operator, span, result, self._real(arguments[bound]))
        return result


def _turns(statement: tree.Statement) -> int:
    """How often the innermost statement runs, by the counts that are written out."""
    match statement:
        case tree.If():
            return max(map(_turns, (*statement.then, *statement.otherwise)), default=1)
        case tree.For(over=tree.Tuple(items=rows)):
            return len(rows) * max(map(_turns, statement.body), default=1)
        case tree.For(over=tree.Call(arguments=((None, count),))):
            times = count.value if isinstance(count, tree.Literal) and isinstance(count.value, int) else 1
            return times * max(map(_turns, statement.body), default=1)
    return 1


def checked_count(count: float, span: Span) -> float:
    if not 0 <= count <= limits.LOOP_COUNT:
        raise error(span, f"a loop's count must be between 0 and {limits.LOOP_COUNT:,}")
    return float(count)


def _axis(node: tree.Expression) -> int:
    if not (isinstance(node, tree.Literal) and node.value in (-1, -2)):
        raise error(node.span, "the axis must be -1 or -2", "a matrix routine sees one matrix, of rows and columns")
    return int(node.value)


def _elementwise(name: str, span: Span, *operands: Term) -> Apply:
    has_matrix = any(operand.sort is Sort.MATRIX for operand in operands)
    return Apply(name, operands, Sort.MATRIX if has_matrix else Sort.NUMBER, span)


def _fused(operator: str, left: Term, right: Term, span: Span) -> Apply | None:
    """A sum of a matrix and a product, either of them scaled, as the one operation that BLAS has for it."""
    if operator not in ("+", "-") or not (left.sort is right.sort is Sort.MATRIX):
        return None
    first, (factor, second) = _scaled(left), _scaled(right)
    if operator == "-":
        factor = Number(-factor.value) if isinstance(factor, Number) else _elementwise("neg", span, factor)
    for (beta, base), (alpha, product) in ((first, (factor, second)), ((factor, second), first)):
        if isinstance(product, Apply) and product.name == "matmul":
            return Apply("add_product", (beta, base, alpha, *product.operands), Sort.MATRIX, product.span)
    return None


def _scaled(term: Term) -> tuple[Term, Term]:
    match term:
        case Apply("mul", (factor, rest)) if factor.sort is Sort.NUMBER:
            return factor, rest
    return Number(1.0), term
