"""Shows that a routine's shapes fit for every matrix, by following it for one of each kind.

It can tell matrices apart only by comparing rows, columns and 1, so these kinds are all that there are.
"""

from dataclasses import dataclass

from optdsl.check.values import COMPARISONS
from optdsl.diagnostics import error
from optdsl.diagnostics.source import Span
from optdsl.ir.routines import Apply, Let, Local, Number, Repeat, Routine, Size, Sort, Steps, Term, Total, When

Shape = tuple[int, int]
# A matrix is known by its shape, and a condition by its value. None is a number, or a condition on options.
Known = Shape | bool | None

_CASES = {"a wide": (2, 3), "a tall": (3, 2), "a square": (2, 2)}
_CASES |= {"a one-row": (1, 3), "a one-column": (3, 1), "a one-element": (1, 1)}
_COMPARISONS = dict(COMPARISONS.values())


@dataclass(frozen=True)
class _Unsettled:
    """A name that the two ways through the `if` or the loop at `span` leave differently."""

    span: Span


Scope = dict[str, Known | _Unsettled]


def check_shapes(routine: Routine, result: Span) -> None:
    for case, shape in _CASES.items():
        follower = _Follower(case, shape)
        scope: Scope = dict.fromkeys(parameter.name for parameter in routine.parameters)
        scope = follower.run(routine.body, scope | {routine.parameters[0].name: shape})
        if (found := follower.shape(routine.result, scope)) != shape:
            message = f"for {case} matrix of {follower.spell(shape)}, the result is {follower.spell(found)}"
            raise error(result, message, "a matrix routine returns the shape that it is given")


class _Follower:
    def __init__(self, case: str, shape: Shape) -> None:
        self._case = case
        self._letters = {shape[1]: "C", shape[0]: "R", 1: "1"}

    def spell(self, shape: Shape) -> str:
        return f"({self._letters[shape[0]]}, {self._letters[shape[1]]})"

    def run(self, steps: Steps, scope: Scope) -> Scope:
        for step in steps:
            match step:
                case Let():
                    scope = scope | {step.name: self._known(step.value, scope)}
                case When() if (test := self._known(step.test, scope)) is not None:
                    scope = self.run(step.then if test else step.otherwise, scope)
                case When():
                    scope = _merged(self.run(step.then, scope), self.run(step.otherwise, scope), step.span)
                case Repeat():
                    # It may run any number of times, so what it changes is merged in until nothing more does.
                    while (wider := _merged(scope, self.run(step.body, scope), step.span)) != scope:
                        scope = wider
        return scope

    def shape(self, term: Term, scope: Scope) -> Shape:
        known = self._known(term, scope)
        return known if isinstance(known, tuple) else (1, 1)

    def _known(self, term: Term, scope: Scope) -> Known:
        match term:
            case Number() | Size():
                return None
            case Local():
                return self._read(term, scope)
            case Total(_, operand, axis):
                rows, columns = self.shape(operand, scope)
                return rows if axis == -1 else 1, columns if axis == -2 else 1
            case Apply("select", (test, then, otherwise)):
                if (holds := self._known(test, scope)) is not None:
                    return self._known(then if holds else otherwise, scope)
                a, b = self._known(then, scope), self._known(otherwise, scope)
                if isinstance(a, tuple) and isinstance(b, tuple) and a != b:
                    raise self._misfit("choose between", a, b, term.span)
                return a if a == b else None
            case Apply(name, (Size() as a, Size() as b)) if name in _COMPARISONS:
                return _COMPARISONS[name](*(self.shape(size.operand, scope)[size.axis] for size in (a, b)))
        operands = [self._known(operand, scope) for operand in term.operands]
        if term.sort is Sort.TRUTH:
            return _connected(term.name, operands)
        shapes = [operand for operand in operands if isinstance(operand, tuple)]
        return self._applied(term, shapes) if shapes else None

    def _read(self, local: Local, scope: Scope) -> Known:
        known = scope.get(local.name, _Unsettled(local.span))
        if not isinstance(known, _Unsettled):
            return known
        if local.name not in scope:
            raise error(local.span, f"for {self._case} matrix, '{local.name}' has no value here", "assign it earlier")
        message = f"line {known.span.line} can leave '{local.name}' with another shape, or with no value"
        raise error(local.span, message, "assign it before that line, and keep its shape")

    def _applied(self, term: Apply, shapes: list[Shape]) -> Shape:
        if term.name == "transpose":
            return shapes[0][1], shapes[0][0]
        if term.name in ("matmul", "add_product"):
            *others, left, right = shapes
            if left[1] != right[0]:
                raise self._misfit("multiply", left, right, term.span)
            shapes = [*others, (left[0], right[1])]
        result = shapes[0]
        for shape in shapes[1:]:
            if any(a != b and 1 not in (a, b) for a, b in zip(result, shape, strict=True)):
                raise self._misfit("combine", result, shape, term.span)
            result = max(result[0], shape[0]), max(result[1], shape[1])
        return result

    def _misfit(self, verb: str, a: Shape, b: Shape, span: Span) -> Exception:
        message = f"this can't {verb} the shapes {self.spell(a)} and {self.spell(b)}"
        return error(span, message, f"the argument is {self._case} matrix of R rows and C columns; is a '.T' missing?")


def _connected(name: str, operands: list[Known]) -> bool | None:
    if name == "not":
        return None if operands[0] is None else not operands[0]
    decisive = name == "or"
    return decisive if decisive in operands else None if None in operands else not decisive


def _merged(first: Scope, second: Scope, span: Span) -> Scope:
    merged: Scope = {}
    for name in first | second:
        a, b = first.get(name, _Unsettled(span)), second.get(name, _Unsettled(span))
        is_plain = not (isinstance(a, tuple | _Unsettled) or isinstance(b, tuple | _Unsettled))
        merged[name] = a if a == b or isinstance(a, _Unsettled) else None if is_plain else _Unsettled(span)
    return merged
