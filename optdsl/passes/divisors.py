"""Finds when the options alone would have the update divide by zero, so that the step can be refused.

A division counts only if its result reaches the parameter through plain arithmetic. A rule may well take the minimum
of an infinity, compare it, or select something else in its place.
"""

from collections import defaultdict
from dataclasses import replace

from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Formula,
    Given,
    Indexed,
    IsNew,
    Load,
    Loop,
    Matrix,
    Op,
    OptionValue,
    Reduce,
    Select,
    Shared,
    Var,
    Variant,
    needed,
    op,
    variables,
    walk,
)
from optdsl.passes.fresh import Fresh
from optdsl.passes.logic import FALSE, TRUE, all_of, any_of, negation

_PASS_ON = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "rsqrt", "lerp"}
_DIVISORS = {"div": 1, "rsqrt": 0}


def zero_divisors(variant: Variant) -> dict[tuple[str, ...], Formula]:
    """By the options that they are made of: whether some divisor is zero, given the options and `step`.

    `variant` is the checker's.
    """
    search = _Search(variant)
    search.reach(next(store.var for store in variant.stores if store.slot == "param"), TRUE)
    for statement in reversed(variant.body):
        if (when := search.bound(any_of(*search.reached[statement.var]))) != FALSE:
            search.reach(statement.value, when)
    return {names: Formula(needed(search.body, variables(test)), test) for names, test in search.zeros.items()}


class _Search:
    """Goes backwards from the parameter, with the condition under which each value gets there."""

    def __init__(self, variant: Variant) -> None:
        self.reached: dict[Var, list[Expr]] = defaultdict(list)
        self.zeros: dict[tuple[str, ...], Expr] = {}
        self.body: list[Assign] = []
        self._fresh = Fresh(variant.body)
        self._options: dict[Var, set[str]] = {}
        for statement in variant.body:
            if (names := self._options_in(statement.value)) is not None:
                self._options[statement.var] = names
                self.body.append(replace(statement, guard=(), comment=""))

    def bound(self, test: Expr) -> Expr:
        """A name for it keeps the conditions' size in proportion to the spec's."""
        if isinstance(test, Var | Const):
            return test
        self.body.append(Assign(self._fresh("matters", test), test))
        return self.body[-1].var

    def reach(self, expr: Expr, when: Expr) -> None:
        match expr:
            case Var():
                self.reached[expr].append(when)
            case Select(test, then, otherwise) if self._options_in(test) is not None:
                self.reach(then, all_of(when, test))
                self.reach(otherwise, all_of(when, negation(test)))
            case Op(name, operands) if name in _PASS_ON:
                if name in _DIVISORS and (names := self._options_in(divisor := operands[_DIVISORS[name]])):
                    key = tuple(sorted(names))
                    is_zero = all_of(when, op("eq", divisor, Const(0.0)))
                    self.zeros[key] = self.bound(any_of(self.zeros.get(key, FALSE), is_zero))
                for operand in operands:
                    self.reach(operand, when)
            case Broadcast(operand) | Reduce("sum" | "mean" | "rms" | "norm", operand):
                self.reach(operand, when)

    def _options_in(self, expr: Expr) -> set[str] | None:
        """None if the host can't compute it."""
        names: set[str] = set()
        for node in walk(expr):
            is_fact = isinstance(node, Given) and node.is_size
            if is_fact or isinstance(node, Load | IsNew | Shared | Indexed | Broadcast | Reduce | Matrix | Loop):
                return None
            if isinstance(node, Var):
                if node not in self._options:
                    return None
                names |= self._options[node]
            elif isinstance(node, OptionValue):
                names.add(node.name)
        return names
