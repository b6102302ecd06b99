"""Works out when a sparse gradient lets the update skip the rows that it does not name.

No work may join rows. And unless the rule is lazy, a zero gradient must leave the parameter and all of its state that
is not a scalar as they were. A zero factor counts as making a zero product here, as it does in all sparse arithmetic.
"""

from dataclasses import replace

from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Formula,
    Given,
    Level,
    Load,
    Op,
    Program,
    Reduce,
    Select,
    State,
    Var,
    Variant,
    children,
    has_two_kinds_of_rows,
    needed,
    op,
    rows,
    static_part,
    variables,
    work_of,
)
from optdsl.passes.fresh import Fresh
from optdsl.passes.logic import FALSE, TRUE, all_of, any_of, as_condition, negation

_KEEP_ZERO = {"neg", "abs", "sign", "square", "sqrt", "tanh", "sin", "floor"}
# Two names that stand beside those of the slots, for the numbers 0 and 1.
_ZERO, _ONE = "grad", "<one>"


def only_named_rows_change(program: Program, variant: Variant) -> Formula:
    """The static condition under which the other rows may be skipped. `variant` is the checker's."""
    if program.method or has_two_kinds_of_rows(replace(variant, body=work_of(variant))):
        return Formula((), FALSE)
    needs, body = [_keeps_rows_apart(variant, bool(program.views))], variant.body
    late = (state for state in variant.states if not rows.starts_without_update(variant, state))
    needs += (negation(as_condition(state.guard)) for state in late)
    if not program.is_lazy:
        facts = _Facts(variant)
        arrays = (store for store in variant.stores if not store.var.level.is_scalar)
        needs += (any_of(negation(as_condition(each.guard)), facts.equals(each.var, each.slot)) for each in arrays)
        body = tuple(facts.body)
    result = all_of(*needs)
    return Formula(needed(body, variables(result)), result)


def first_values(variant: Variant) -> dict[str, Formula | None]:
    """The states whose skipped rows need a first value that allocation doesn't give: from options, or else `param`."""
    found: dict[str, Formula | None] = {}
    for state in (each for each in variant.states if not each.level.is_scalar):
        if isinstance(first := state.first, Var) and rows.starts_without_update(variant, state):
            found[state.name] = Formula(needed(variant.body, [first]), first) if first.level is Level.GROUP else None
    return found


def _keeps_rows_apart(variant: Variant, has_views: bool) -> Expr:
    def has_rank_for(work: Expr | State) -> Expr:
        least = rows.least_rank(work)
        if least is None or (least and has_views) or not (variant.and_above or least <= max(variant.ranks)):
            return FALSE
        return TRUE if least <= min(variant.ranks) else op("ge", Given("ndim"), Const(float(least)))

    def stays_within(expr: Expr) -> Expr:
        if isinstance(expr, Select) and expr.test.level is Level.GROUP:
            return _either(expr.test, stays_within(expr.then), stays_within(expr.otherwise))
        return all_of(has_rank_for(expr), *map(stays_within, children(expr)))

    needs = [(each.guard, has_rank_for(each)) for each in variant.states]
    needs += ((static_part(each.guard), stays_within(each.value)) for each in work_of(variant))
    return all_of(*(any_of(negation(as_condition(guard)), need) for guard, need in needs))


def _either(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    return then if then == otherwise else any_of(all_of(test, then), all_of(negation(test), otherwise))


class _Facts:
    """For each variable, when it equals a slot's old value, or 0 or 1, in a row that the gradient lacks.

    Each fact is bound to a variable, so their size stays in proportion.
    """

    def __init__(self, variant: Variant) -> None:
        self.body = list(variant.body)
        self._known: dict[tuple[Var, str], Expr] = {}
        fresh = Fresh(variant.body)
        slots = [_ZERO, _ONE, *(store.slot for store in variant.stores)]
        for statement in variant.body:
            for slot in slots:
                fact = self.equals(statement.value, slot)
                if not isinstance(fact, Const | Var):
                    name = f"{statement.var.name}_is_{({_ZERO: 'zero', _ONE: 'one'}).get(slot, 'unchanged')}"
                    self.body.append(Assign(fresh(name, fact), fact))
                    fact = self.body[-1].var
                self._known[statement.var, slot] = fact

    def equals(self, expr: Expr, slot: str) -> Expr:
        match expr:
            case Var():
                return self._known[expr, slot]
            case Const(value):
                return Const(slot in (_ZERO, _ONE) and value == (slot == _ONE))
            case Load():
                return TRUE if expr.slot == slot else FALSE
            case Broadcast(operand):
                return self.equals(operand, slot)
            case Select(test, then, otherwise):
                sides = self.equals(then, slot), self.equals(otherwise, slot)
                if test.level is Level.GROUP:
                    return _either(test, *sides)
                return all_of(any_of(sides[0], self.equals(test, _ZERO)), sides[1])
            case Op("lerp", (start, end, _)):
                return all_of(self.equals(start, slot), self.equals(end, slot))
            case Op("add" | "sub", (left, right)):
                return all_of(self.equals(left, slot), self.equals(right, _ZERO))
            case Op("mul", (left, right)) if slot != _ZERO:
                return all_of(self.equals(left, slot), self.equals(right, _ONE))
        return self._is_zero(expr) if slot == _ZERO else FALSE

    def _is_zero(self, expr: Expr) -> Expr:
        match expr:
            case rows.NAMED:
                return TRUE
            case Op("mul", operands):
                return any_of(*(self.equals(operand, _ZERO) for operand in operands))
            case Op("div", (operand, _)) | Op("ne", (operand, Const(0.0))) | Reduce(_, operand, -1 | 0):
                return self.equals(operand, _ZERO)
            case Op("pow", (operand, Const(exponent))) if exponent > 0:
                return self.equals(operand, _ZERO)
            case Op(name, (operand,)) if name in _KEEP_ZERO:
                return self.equals(operand, _ZERO)
        return FALSE
