"""Finds when the update would do arithmetic on an option that holds None, so that the step can be refused."""

from collections.abc import Iterator
from dataclasses import replace

from optdsl.ir import (
    Expr,
    Formula,
    Level,
    Op,
    OptionIs,
    OptionValue,
    Select,
    Variant,
    children,
    needed,
    static_part,
    variables,
)
from optdsl.passes.logic import FALSE, all_of, any_of, as_condition, negation


def none_misuses(variant: Variant, optional: set[str]) -> dict[str, Formula]:
    """For each option in `optional` that the update computes with, whether it is both None and reached.

    `variant` is the checker's, in which group values still have their guards.
    """
    reached: dict[str, list[Expr]] = {}
    for statement in variant.body:
        for name, when in _uses(statement.value, as_condition(static_part(statement.guard))):
            if name in optional:
                reached.setdefault(name, []).append(when)
    misuses = {name: all_of(OptionIs(name, None), any_of(*whens)) for name, whens in reached.items()}
    # The host can't evaluate a condition on `step` or on data, and group values don't depend on one.
    body = [replace(statement, guard=static_part(statement.guard)) for statement in variant.body]
    return {name: Formula(needed(body, variables(test)), test) for name, test in misuses.items() if test != FALSE}


def _uses(expr: Expr, when: Expr) -> Iterator[tuple[str, Expr]]:
    """Each option that `expr` computes with, and the static condition under which Python would reach it."""
    match expr:
        case OptionValue(name):
            yield name, when
        case Select(test, then, otherwise) if test.level is Level.GROUP:
            yield from _uses(test, when)
            yield from _uses(then, all_of(when, test))
            yield from _uses(otherwise, all_of(when, negation(test)))
        case Op("and" | "or" as name, (left, right)) if left.level is Level.GROUP:
            yield from _uses(left, when)
            yield from _uses(right, all_of(when, left if name == "and" else negation(left)))
        case _:
            for child in children(expr):
                yield from _uses(child, when)
