"""Finds when a method would leave a parameter and its state as they are. Trainers call `train()` in every step."""

from dataclasses import replace

from optdsl.ir import (
    Assign,
    Const,
    Expr,
    Formula,
    IsNew,
    Level,
    Load,
    Op,
    Select,
    Type,
    Var,
    Variant,
    assigned,
    needed,
    variables,
)
from optdsl.passes.fresh import Fresh
from optdsl.passes.logic import FALSE, all_of, any_of, negation

# What a value may be known to equal: a slot's old value, or a constant.
Wanted = str | Const


def changes_nothing(variant: Variant, has_state: bool) -> Formula:
    """A condition on options and modes. `variant` is the checker's."""
    facts = _Facts(variant, has_state)
    result = all_of(*(facts.equals(store.var, store.slot) for store in variant.stores if store.slot in facts.slots))
    return Formula(needed(facts.body, variables(result)), result)


class _Facts:
    """Each is bound to a variable, so their size stays in proportion."""

    def __init__(self, variant: Variant, has_state: bool) -> None:
        self.slots, self._has_state = assigned(variant), has_state
        self.body = [replace(each, guard=(), comment="") for each in variant.body if each.var.level is Level.GROUP]
        self._firsts = {} if has_state else {state.name: state.first for state in variant.states}
        self._known: dict[tuple[Var, Wanted], Expr] = {}
        fresh = Fresh(variant.body)
        for statement in variant.body:
            is_test = statement.var.type is Type.BOOL
            wants: list[Wanted] = [Const(True), Const(False)] if is_test else [Const(0.0), *sorted(self.slots)]
            for wanted in wants:
                if not isinstance(fact := self.equals(statement.value, wanted), Const | Var):
                    self.body.append(Assign(fresh("is_known", fact), fact))
                    fact = self.body[-1].var
                self._known[statement.var, wanted] = fact

    def equals(self, expr: Expr, wanted: Wanted) -> Expr:
        """A static condition under which it surely does."""
        truth = wanted == Const(True)
        match expr:
            case Const():
                return Const(expr == wanted)
            case _ if expr.level is Level.GROUP and expr.type is Type.BOOL:
                return expr if truth else negation(expr)
            case Var():
                return self._known[expr, wanted]
            case Load(slot):
                return (
                    self.equals(self._firsts[slot], wanted)
                    if slot in self._firsts and slot != wanted
                    else Const(slot == wanted)
                )
            case IsNew():
                return Const(truth and not self._has_state)
            case Op("not", (operand,)):
                return self.equals(operand, Const(not truth))
            case Op("ne" | "gt", (operand, Const(0.0) as zero)) if not truth:
                return self.equals(operand, zero)
            case Op("and" | "or" as name, operands):
                return (any_of if truth == (name == "or") else all_of)(
                    *(self.equals(each, wanted) for each in operands)
                )
            case Op("lerp", (start, end, _)):
                return all_of(self.equals(start, wanted), self.equals(end, wanted))
            case Select(test, then, otherwise):
                sides = self.equals(then, wanted), self.equals(otherwise, wanted)
                taken = self.equals(test, Const(True)), self.equals(test, Const(False))
                return any_of(all_of(*sides), *map(all_of, taken, sides))
        return FALSE
