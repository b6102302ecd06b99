"""Works out when a sparse gradient lets the update skip the rows that it does not name.

That is so when a zero gradient leaves the parameter and all of its full-size state as they were. A zero
factor counts as making a zero product here, as it does in all sparse arithmetic.
"""

from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Formula,
    Level,
    Load,
    Op,
    Select,
    Var,
    Variant,
    needed,
    variables,
)
from optdsl.passes.fresh import Fresh
from optdsl.passes.logic import FALSE, TRUE, all_of, any_of, as_condition, negation

_KEEP_ZERO = {"neg", "abs", "sign", "square", "sqrt", "tanh", "sin", "floor"}


def only_named_rows_change(variant: Variant) -> Formula:
    """The static condition under which the other rows may be skipped. `variant` is the checker's."""
    facts = _Facts(variant)
    unchanged = [
        any_of(negation(as_condition(store.guard)), facts.equals(store.var, store.slot))
        for store in variant.stores
        if store.var.level is Level.ELEMENT
    ]
    result = all_of(*unchanged)
    return Formula(needed(facts.body, variables(result)), result)


class _Facts:
    """For each variable, when it equals a slot's old value where the gradient is zero.

    To equal `grad` there is to be zero. Each fact is bound to a variable, so their size stays in proportion.
    """

    def __init__(self, variant: Variant) -> None:
        self.body = list(variant.body)
        self._known: dict[tuple[Var, str], Expr] = {}
        fresh = Fresh(variant.body)
        slots = ["grad", *(store.slot for store in variant.stores)]
        for statement in variant.body:
            for slot in slots:
                fact = self.equals(statement.value, slot)
                if not isinstance(fact, Const | Var):
                    name = f"{statement.var.name}_is_{'zero' if slot == 'grad' else 'unchanged'}"
                    self.body.append(Assign(fresh(name, fact), fact))
                    fact = self.body[-1].var
                self._known[statement.var, slot] = fact

    def equals(self, expr: Expr, slot: str) -> Expr:
        match expr:
            case Var():
                return self._known[expr, slot]
            case Load():
                return TRUE if expr.slot == slot else FALSE
            case Broadcast(operand):
                return self.equals(operand, slot)
            case Select(test, then, otherwise):
                sides = self.equals(then, slot), self.equals(otherwise, slot)
                if test.level is not Level.GROUP or sides[0] == sides[1]:
                    return all_of(*sides)
                return any_of(all_of(test, sides[0]), all_of(negation(test), sides[1]))
            case Op("add" | "sub", (left, right)):
                return all_of(self.equals(left, slot), self.equals(right, "grad"))
        return self._is_zero(expr) if slot == "grad" else FALSE

    def _is_zero(self, expr: Expr) -> Expr:
        match expr:
            case Const(value):
                return Const(value == 0)
            case Op("mul", operands):
                return any_of(*(self.equals(operand, "grad") for operand in operands))
            case Op("div", (operand, _)):
                return self.equals(operand, "grad")
            case Op("pow", (operand, Const(exponent))) if exponent > 0:
                return self.equals(operand, "grad")
            case Op(name, (operand,)) if name in _KEEP_ZERO:
                return self.equals(operand, "grad")
        return FALSE
