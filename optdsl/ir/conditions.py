"""Decides whether some conditions imply another, by a truth table over what they compare."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod

from optdsl.diagnostics import limits
from optdsl.ir.expressions import Const, Expr, Loop, Op, OptionIs, Select, Var, children
from optdsl.ir.operators import Type
from optdsl.ir.program import Field

# An expression that is true (or false, if the flag is False).
Claim = tuple[Expr, bool]

# Two numbers stand in exactly one of four relations. They are unordered if either is NaN.
_RELATIONS = "<=>?"
_HOLDS_IN = {"lt": "<", "le": "<=", "gt": ">", "ge": "=>", "eq": "=", "ne": "<>?"}
_MIRRORED = str.maketrans("<>", "><")


class Conditions:
    """Numbers every expression, so that equal ones have equal numbers whatever names they go by."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._settings = {field.name: _settings(field) for field in fields}
        self._numbers: dict[object, int] = {}
        self._variables: dict[Var, int] = {}
        self._connectives: dict[int, tuple[str, tuple[int, ...]]] = {}
        # For each atom: the question that decides it, the possible answers, and those that make it true.
        self._atoms: dict[int, tuple[Hashable, Sequence[object], Sequence[object]]] = {}
        self._verdicts: dict[Hashable, bool | None] = {}

    def define(self, var: Var, value: Expr) -> None:
        self._variables[var] = self._number(value)

    def implies(self, premises: Iterable[Claim], goals: Iterable[Claim]) -> bool | None:
        """None if the table would be too large."""
        known = frozenset((self._number(expr), holds) for expr, holds in premises)
        wanted = frozenset((self._number(expr), holds) for expr, holds in goals) - known
        if wanted and (known, wanted) not in self._verdicts:
            self._verdicts[known, wanted] = self._tabulate(known, wanted)
        return self._verdicts[known, wanted] if wanted else True

    def _number(self, expr: Expr) -> int:
        if isinstance(expr, Var) and expr in self._variables:
            return self._variables[expr]
        operands = tuple(map(self._number, children(expr)))
        kind = type(expr), getattr(expr, "name", ""), getattr(expr, "number", None), expr.level
        key = (kind, operands) if operands and not isinstance(expr, Loop) else expr
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            if expr.type is Type.BOOL:
                self._classify(self._numbers[key], expr, operands)
        return self._numbers[key]

    def _classify(self, number: int, expr: Expr, operands: tuple[int, ...]) -> None:
        match expr:
            case Op(name="and" | "or" | "not"):
                self._connectives[number] = (expr.name, operands)
            case Select():
                self._connectives[number] = ("select", operands)
            case Op():
                relations = _HOLDS_IN[expr.name]
                relations = relations if operands[0] <= operands[1] else relations.translate(_MIRRORED)
                self._atoms[number] = (frozenset(operands), _RELATIONS, relations)
            case OptionIs():
                self._atoms[number] = (expr.name, self._settings[expr.name], [expr.value])
            case Const():
                self._atoms[number] = (None, [True], [expr.value])
            case _:
                self._atoms[number] = (number, [False, True], [True])

    def _parts(self, roots: Iterable[int]) -> list[int]:
        """The connectives and atoms under `roots`, each after its operands."""
        found, pending = set(), list(roots)
        while pending:
            number = pending.pop()
            if number not in found:
                found.add(number)
                pending += self._connectives[number][1] if number in self._connectives else ()
        return sorted(found)

    def _questions(self, roots: Iterable[int]) -> dict[Hashable, Sequence[object]]:
        return dict(self._atoms[number][:2] for number in self._parts(roots) if number in self._atoms)

    def _tabulate(self, known: frozenset[tuple[int, bool]], wanted: frozenset[tuple[int, bool]]) -> bool | None:
        # A premise that shares no question with the goals, even through others, would only widen the table.
        questions = self._questions(number for number, _ in wanted)
        unused = {claim: self._questions([claim[0]]) for claim in known}
        while linked := [claim for claim, asked in unused.items() if asked.keys() & questions.keys()]:
            for claim in linked:
                questions |= unused.pop(claim)
        if prod(map(len, questions.values())) > limits.TRUTH_TABLE_ROWS:
            return None
        premises = known - unused.keys()
        truth, every_row = self._columns(self._parts(number for number, _ in premises | wanted), questions)

        def rows_where(claims: Iterable[tuple[int, bool]]) -> int:
            rows = every_row
            for number, holds in claims:
                rows &= truth[number] if holds else ~truth[number]
            return rows

        return not rows_where(premises) & ~rows_where(wanted)

    def _columns(self, parts: list[int], questions: dict[Hashable, Sequence[object]]) -> tuple[dict[int, int], int]:
        """Each part's column of the table, as an integer with a bit for each row, and a column of ones."""
        rows = 1
        answers: dict[tuple[Hashable, object], int] = {}
        for question, possible in questions.items():
            repeat = sum(1 << (rows * index) for index in range(len(possible)))
            answers = {key: column * repeat for key, column in answers.items()}
            for index, answer in enumerate(possible):
                answers[question, answer] = ((1 << rows) - 1) << (rows * index)
            rows *= len(possible)
        truth: dict[int, int] = {}
        for number in parts:
            if number in self._atoms:
                question, _, true_for = self._atoms[number]
                truth[number] = sum(answers.get((question, answer), 0) for answer in true_for)
            else:
                name, operands = self._connectives[number]
                truth[number] = _connect(name, *(truth[operand] for operand in operands))
        return truth, (1 << rows) - 1


def _connect(name: str, a: int, b: int = 0, c: int = 0) -> int:
    return {"not": ~a, "and": a & b, "or": a | b, "select": (a & b) | (~a & c)}[name]


def _settings(field: Field) -> list[object]:
    """What `OptionIs` can tell apart. `...` stands for any number, truth value or table."""
    values: list[object] = [*field.choices, *[...] * (field.kind != "choice")]
    return [*values, None] if field.optional else values
