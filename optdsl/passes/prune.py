"""Drops the statements that nothing stored depends on."""

from dataclasses import replace

from optdsl.ir import Var, Variant, needed


def prune(variant: Variant) -> Variant:
    wanted = [var for store in variant.stores for var in store.reads]
    wanted += [state.first for state in variant.states if isinstance(state.first, Var)]
    return replace(variant, body=needed(variant.body, wanted))
