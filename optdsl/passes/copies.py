"""Finds which slots a block copies to which, with no arithmetic between the load and the store."""

from optdsl.ir import Expr, Load, Select, Var, Variant

COMPUTED = "<computed>"  # Stands among the slots for any value that is not a copy.


def copied_slots(variant: Variant) -> dict[str, frozenset[str]]:
    """For each slot that is stored: the slots whose old values it may get. `variant` is the checker's."""
    sources: dict[Var, frozenset[str]] = {}

    def sources_of(expr: Expr) -> frozenset[str]:
        match expr:
            case Load(slot):
                return frozenset([slot])
            case Var():
                return sources[expr]
            case Select(_, then, otherwise):
                return sources_of(then) | sources_of(otherwise)
        return frozenset([COMPUTED])

    for statement in variant.body:
        sources[statement.var] = sources_of(statement.value)
    return {store.slot: sources[store.var] for store in variant.stores}
