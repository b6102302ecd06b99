"""Builds conditions, folding what is already known."""

from functools import reduce

from optdsl.ir import Const, Expr, Guard, Op, op

TRUE, FALSE = Const(True), Const(False)


def negation(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return Const(not value)
        case Op("not", (operand,)):
            return operand
    return op("not", condition)


def all_of(*conditions: Expr) -> Expr:
    return _combined("and", conditions, neutral=TRUE)


def any_of(*conditions: Expr) -> Expr:
    return _combined("or", conditions, neutral=FALSE)


def as_condition(guard: Guard) -> Expr:
    return all_of(*(test.var if test.holds else negation(test.var) for test in guard))


def _combined(name: str, conditions: tuple[Expr, ...], neutral: Const) -> Expr:
    parts = list(dict.fromkeys(condition for condition in conditions if condition != neutral))
    if negation(neutral) in parts or any(negation(part) in parts for part in parts):
        return negation(neutral)
    return reduce(lambda left, right: op(name, left, right), parts) if parts else neutral
